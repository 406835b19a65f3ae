"""`tracekit compare`: two traces, or two parts of one."""

from typing import Annotated, Any

import typer

import tracekit
from tracekit.analysis.differences import MIN_CHANGE
from tracekit.cli import options, reports
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import say, show_json, warn
from tracekit.errors import TracekitError

_GATE = {
    "pass": ("Gate passed", "green"),
    "worse": ("Gate failed", "red"),
    "cannot_tell": ("Gate failed, as it cannot tell", "red"),
}


def _side(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="The two sides")


@with_selection
def compare(
    before: Annotated[str, typer.Argument(metavar="BEFORE", help="A trace.")],
    after: Annotated[str | None, typer.Argument(metavar="AFTER", help="Another. Default: the same one.")] = None,
    *,
    at: Annotated[str | None, _side("TIME", "Set the arrivals before this time against those since.")] = None,
    before_where: Annotated[list[str] | None, _side("LABEL=VALUE", "As --where, for one side.")] = None,
    after_where: Annotated[list[str] | None, _side("LABEL=VALUE", "Likewise.")] = None,
    before_since: Annotated[str | None, _side("TIME", "As --since, for one side.")] = None,
    before_until: Annotated[str | None, _side("TIME", "As --until, for one side.")] = None,
    after_since: Annotated[str | None, _side("TIME", "Likewise.")] = None,
    after_until: Annotated[str | None, _side("TIME", "Likewise.")] = None,
    before_instance: Annotated[list[str] | None, _side("NAME", "As --instance, for one side.")] = None,
    after_instance: Annotated[list[str] | None, _side("NAME", "Likewise.")] = None,
    before_run: Annotated[str | None, _side("NAME", "As --run, for one side.")] = None,
    after_run: Annotated[str | None, _side("NAME", "Likewise.")] = None,
    selection: Selection,
    fail_if_worse: Annotated[
        bool, typer.Option("--fail-if-worse", help="Exit 1 if AFTER is worse beyond noise, or too small to tell.")
    ] = False,
    tolerance: Annotated[float, typer.Option(help="The least change that counts, as a share.")] = MIN_CHANGE,
    as_json: options.AsJson = False,
) -> None:
    """Set two runs, or two parts of one, side by side: what got better, what got worse, and how sure that is."""
    if at is not None and (before_until is not None or after_since is not None):
        raise TracekitError("--at stands for both --before-until and --after-since, so give it or them")
    old = {
        "since": before_since,
        "until": before_until if at is None else at,
        "where": before_where,
        "instance": before_instance,
    }
    new = {
        "since": after_since if at is None else at,
        "until": after_until,
        "where": after_where,
        "instance": after_instance,
    }
    is_one_run = after in (None, before) and before_run == after_run
    if after is None and is_one_run and not (any(old.values()) and any(new.values())):
        raise TracekitError(
            "give a second trace, or say what both sides of this one are: --at TIME, or a --before- and an --after- "
            "flag, as in --before-where service.version=1.4 --after-where service.version=1.5"
        )
    first = _open(before, before_run, "before", selection)
    second = first if is_one_run else _open(after or before, after_run, "after", selection)
    comparison = _narrowed(first, "before", old).compare(_narrowed(second, "after", new), tolerance=tolerance)
    if as_json:
        show_json(comparison.to_dict())
    else:
        reports.show_comparison(comparison)
    if fail_if_worse:
        title, colour = _GATE[comparison.gate["outcome"]]
        if as_json:
            warn(f"{title}. {comparison.gate['summary']}")
        else:
            say()
            say(f"{title}. {comparison.gate['summary']}", f"bold {colour}")
        if comparison.gate["outcome"] != "pass":
            raise typer.Exit(1)


def _open(path: str, run: str | None, side: str, selection: Selection) -> tracekit.Trace:
    if run is None and (selection.run or selection.all_runs):
        return selection.open(path)
    return selection.of(options.open_other(path, run, f"--{side}-run", selection.cluster))


def _narrowed(trace: tracekit.Trace, side: str, own: dict[str, Any]) -> tracekit.Trace:
    try:
        return trace.select(**own)
    except TracekitError as error:
        raise TracekitError(f"on the {side} side, {error}") from None
