"""The flags that choose which requests a command is about, declared once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

import tracekit
from tracekit.cli.options import SELECTION, AllRuns, Cluster, Run


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=SELECTION)


Where = Annotated[
    list[str] | None,
    _flag("LABEL=VALUE", "Only requests with this label. Repeat it for another label too, or for either value."),
]
Instance = Annotated[list[str] | None, _flag("NAME", "Only this instance, by id, pod or host. Repeatable.")]


@dataclass(frozen=True)
class Selection:
    """Each field is a flag."""

    since: Annotated[
        str | None,
        _flag(
            "TIME",
            "Only arrivals from then: 14:02:10, ISO 8601, epoch seconds, 90 (seconds into the run), or 15m (before "
            "the trace's end).",
        ),
    ] = None
    until: Annotated[str | None, _flag("TIME", "Only arrivals before then.")] = None
    where: Where = None
    instance: Instance = None
    run: Run = None
    all_runs: AllRuns = False
    cluster: Cluster = None
    since_s: Annotated[float | None, typer.Option(hidden=True)] = None
    until_s: Annotated[float | None, typer.Option(hidden=True)] = None

    def open(self, path: str) -> tracekit.Trace:
        return self.of(tracekit.open(path, run=self.run, all_runs=self.all_runs, cluster=self.cluster))

    def of(self, trace: tracekit.Trace) -> tracekit.Trace:
        return trace.select(
            since=self.since,
            until=self.until,
            where=self.where,
            instance=self.instance,
            since_s=self.since_s,
            until_s=self.until_s,
        )

    @property
    def flags(self) -> list[str]:
        """Those that were given."""
        given = (field.name for field in fields(self) if getattr(self, field.name) is not field.default)
        return [f"--{name.replace('_', '-')}" for name in given]

    @property
    def narrowing_flags(self) -> list[str]:
        """Those that leave out part of a run."""
        return [flag for flag in self.flags if flag not in ("--run", "--all-runs", "--cluster")]


def with_selection(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the selection's flags, in place of its parameter `selection: Selection`."""
    flags = inspect.signature(Selection).parameters
    own = inspect.signature(command).parameters
    parameters = [one for name in own for one in (flags.values() if name == "selection" else [own[name]])]

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        command(selection=Selection(**{name: arguments.pop(name) for name in flags}), **arguments)

    # typer reads both of these.
    signature = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in parameters])
    vars(with_flags)["__signature__"] = signature
    with_flags.__annotations__ = {one.name: one.annotation for one in parameters}
    return with_flags
