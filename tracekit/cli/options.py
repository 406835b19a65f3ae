"""Arguments that several commands share."""

from contextlib import suppress
from typing import Annotated, Any

import typer

import tracekit
from tracekit.sources.runs import SeveralRuns

TARGETS = "Targets"
SELECTION = "Selection"

# Not a `Path`, which would spoil a URL.
TracePath = Annotated[
    str,
    typer.Argument(
        metavar="TRACE",
        help="Spans, metrics or a log: a file, folder or pattern; -; a store; a lake; or a server's URL.",
    ),
]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="For a lake: do the work on this Dask scheduler's workers.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Run = Annotated[
    list[str] | None,
    typer.Option(help="The run, if the trace holds several. Repeat it to read them as one.", rich_help_panel=SELECTION),
]
AllRuns = Annotated[bool, typer.Option("--all-runs", help="Read every run, as one service.", rich_help_panel=SELECTION)]
TtftTarget = Annotated[float | None, typer.Option(help="For each request's first token.", rich_help_panel=TARGETS)]
TpotTarget = Annotated[float | None, typer.Option(help="For each request's mean gap.", rich_help_panel=TARGETS)]
ItlTarget = Annotated[float | None, typer.Option(help="For every gap between tokens.", rich_help_panel=TARGETS)]
Baseline = Annotated[str | None, typer.Option(metavar="TRACE", help="A quiet run to set this one against.")]
BaselineRun = Annotated[str | None, typer.Option(help="The baseline's run; by default, in the same trace.")]
TestAdvice = Annotated[
    bool | None, typer.Option(help="Replay ten times as much of a long trace to try the advice, or none of it.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="token_budget, chunked_prefill, policy, max_seqs, num_blocks, block_size, prefix_caching, rate (a "
        "multiple), repeat, replicas, disaggregate or link_gbit_per_s. Repeatable.",
    ),
]
Recorded = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="A setting that the engine ran with, if its spans lack it. Repeatable."),
]
Host = Annotated[str, typer.Option(help="The address to listen on.", rich_help_panel="Server")]
Headers = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Sent with each request. Repeatable.")]
Top = Annotated[int, typer.Option(min=1, help="Rows in the table. JSON always has them all.")]


def open_baseline(trace: str, baseline: str | None, run: str | None) -> tracekit.Trace | None:
    return open_other(baseline or trace, run, "--baseline-run") if baseline or run else None


def open_other(path: str, run: str | None, flag: str, cluster: str | None = None) -> tracekit.Trace:
    """For a trace whose run is chosen by `flag`, not by --run."""
    try:
        return tracekit.open(path, run=run, cluster=cluster)
    except SeveralRuns as error:
        raise tracekit.TracekitError(error.asking_for(flag)) from None


def parse_settings(pairs: list[str] | None, flag: str) -> dict[str, Any]:
    """From NAME=VALUE. A name may be spelled as its flag is."""
    return {name: parse_value(text) for name, text in split_pairs(pairs, flag).items()}


def split_pairs(pairs: list[str] | None, flag: str) -> dict[str, str]:
    found = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        name = name.strip().lstrip("-").replace("-", "_").replace(".", "_")
        if not (name and equals and text.strip()):
            raise tracekit.TracekitError(f"{flag} takes NAME=VALUE, not {pair!r}")
        if name in found:
            raise tracekit.TracekitError(f"{flag} names {name} twice")
        found[name] = text.strip()
    return found


def parse_value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "on": True, "false": False, "off": False}.get(text.lower(), text)
