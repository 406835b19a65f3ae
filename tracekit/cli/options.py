"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

import tracekit

_SELECTION = "Selection"

TracePath = Annotated[Path, typer.Argument(metavar="TRACE", help="A span file, a folder of them, or a .duckdb store.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Run = Annotated[str | None, typer.Option(help="The run, if the trace holds several.", rich_help_panel=_SELECTION)]
Instance = Annotated[str | None, typer.Option(help="Only this engine instance.", rich_help_panel=_SELECTION)]
Since = Annotated[
    float | None, typer.Option(help="Only arrivals from this many seconds into the run.", rich_help_panel=_SELECTION)
]
Until = Annotated[
    float | None, typer.Option(help="Only arrivals before this many seconds into the run.", rich_help_panel=_SELECTION)
]
Top = Annotated[int, typer.Option(min=1, help="Rows in the table. JSON always has them all.")]


def open_selection(
    path: Path, run: str | None, instance: str | None, since_s: float | None, until_s: float | None
) -> tracekit.Trace:
    return tracekit.open(path, run=run).select(instance=instance, since_s=since_s, until_s=until_s)
