"""Which of a store's runs are read together."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tracekit.errors import TracekitError
from tracekit.sources import SOURCES
from tracekit.store.database import Connection, rows, value

Run = dict[str, Any]
"""A row of `_runs` in catalog.sql."""

_MOST_NAMED = 3


class SeveralRuns(TracekitError):
    def __init__(self, trace_name: str, names: list[str]) -> None:
        self.trace_name, self.names = trace_name, names
        hint = "To read several as one service, repeat --run, or give --all-runs"
        super().__init__(f"{self.asking_for('--run')}. {hint}")

    def asking_for(self, flag: str) -> str:
        listing = ", ".join(map(repr, self.names))
        return f"{self.trace_name} holds {len(self.names)} runs; choose one with {flag}: {listing}"


@dataclass(frozen=True)
class RunChoice:
    names: tuple[str, ...] = ()
    takes_all: bool = False
    takes_fleet: bool = False
    """Also any runs that nobody named, from servers of the same model as these."""
    skips_absent: bool = False
    """For a part of a trace, which need hold only one of those named."""


def choose_runs(held: Iterable[Run], trace_name: str, choice: RunChoice) -> list[str]:
    """`trace_name` names the trace in errors."""
    runs = {found["run"]: found for found in sorted(held, key=lambda found: found["run"])}
    listing = ", ".join(map(repr, runs))
    if choice.skips_absent and (present := tuple(name for name in choice.names if name in runs)):
        choice = replace(choice, names=present)
    if unknown := [name for name in choice.names if name not in runs]:
        raise TracekitError(f"{trace_name} has no run named {unknown[0]!r}; it has {listing}")
    if choice.takes_all:
        chosen = list(runs)
    elif choice.names:
        fleets = {runs[name]["fleet"] for name in choice.names} - {None} if choice.takes_fleet else set()
        chosen = [name for name, run in runs.items() if name in choice.names or run["fleet"] in fleets]
    else:
        chosen = [name for name, run in runs.items() if not run["is_warm_up"]] or list(runs)
        if len({runs[name]["fleet"] or name for name in chosen}) > 1:
            raise SeveralRuns(trace_name, list(runs))
    _require_alike(trace_name, [runs[name] for name in chosen])
    return chosen


def title_of(names: list[str]) -> str:
    return " + ".join(names) if len(names) <= _MOST_NAMED else f"{names[0]} + {len(names) - 1} more"


def _require_alike(trace_name: str, runs: list[Run]) -> None:
    def kind(run: Run) -> str:
        recorder = "a client" if run["sources"] == ["client"] else "an engine"
        return "a prediction" if run["is_predicted"] else f"recorded by {recorder}"

    if other := next((run for run in runs if kind(run) != kind(runs[0])), None):
        raise TracekitError(
            f"in {trace_name}, {runs[0]['run']!r} is {kind(runs[0])} and {other['run']!r} is {kind(other)}, so "
            "they cannot be read as one; choose runs of one kind with --run"
        )


def no_requests(db: Connection, trace_name: str) -> TracekitError:
    held = rows(db, "SELECT name, count(*) AS n FROM store.spans GROUP BY name ORDER BY n DESC, name LIMIT 5")
    listing = ", ".join(f"{span['n']} named {span['name']!r}" for span in held)
    damage = value(db, "SELECT split_part(problem, chr(10), 1) FROM store.file_problems ORDER BY path")
    *others, last = (known.engine.title for known in SOURCES if known.engine)
    return TracekitError(
        f"{trace_name} holds no LLM requests of {', '.join(others)} or {last}; its spans include {listing}"
        + (f". Also, {damage}" if damage else "")
    )
