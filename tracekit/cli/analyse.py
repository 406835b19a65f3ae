"""The commands that read traces."""

from pathlib import Path
from typing import Annotated

import typer

import tracekit
from tracekit.cli import options, reports
from tracekit.cli.diagnosis_report import show_diagnosis
from tracekit.cli.options import AsJson, Top, TracePath
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import say, show_json, warn
from tracekit.diagnosis.facts import GET_SERVER_SPANS, PREDICTED
from tracekit.diagnosis.problems import problems
from tracekit.diagnosis.story import tell
from tracekit.errors import TracekitError
from tracekit.model.instances import is_predicted, viewpoint
from tracekit.present.numbers import count
from tracekit.present.sentences import word, word_each
from tracekit.store.database import Connection, rows
from tracekit.trace import connection, only_request


@with_selection
def diagnose(
    trace: TracePath,
    selection: Selection,
    slo_ttft_ms: options.TtftTarget = None,
    slo_tpot_ms: options.TpotTarget = None,
    slo_itl_ms: options.ItlTarget = None,
    fail_on_violation: Annotated[
        bool,
        typer.Option(
            "--fail-on-violation", help="Exit 1 if a request missed a target.", rich_help_panel=options.TARGETS
        ),
    ] = False,
    baseline: options.Baseline = None,
    baseline_run: options.BaselineRun = None,
    test_advice: Annotated[
        bool | None, typer.Option(help="Replay ten times as much of a long trace to try the advice, or none of it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Name the cause of a slow run, the requests behind it, and what to change."""
    if fail_on_violation and slo_ttft_ms is None and slo_tpot_ms is None and slo_itl_ms is None:
        raise TracekitError("--fail-on-violation needs a target: --slo-ttft-ms, --slo-tpot-ms or --slo-itl-ms")
    diagnosis = selection.open(trace).diagnose(
        slo_ttft_ms=slo_ttft_ms,
        slo_tpot_ms=slo_tpot_ms,
        slo_itl_ms=slo_itl_ms,
        baseline=options.open_baseline(trace, baseline, baseline_run),
        test_advice=test_advice,
    )
    if as_json:
        show_json(diagnosis.to_dict())
    else:
        show_diagnosis(diagnosis)
    # A gate must not pass on a trace that cannot show a single request within target.
    if fail_on_violation and diagnosis.targets and (diagnosis.targets["violated"] or not diagnosis.targets["met"]):
        raise typer.Exit(1)


@with_selection
def requests(
    trace: TracePath,
    selection: Selection,
    request_id: Annotated[str | None, typer.Option("--id", help="Tell this request's story.")] = None,
    top: Top = 20,
    as_json: AsJson = False,
) -> None:
    """Show where each request's time went."""
    selected = selection.open(trace)
    db = _warned(selected if request_id is None else only_request(selected, request_id))
    found = rows(db, "FROM _request_reports ORDER BY request_no")
    for request in () if request_id is None else found:
        request["story"] = word_each(tell(db, request["request_no"]))
    if as_json:
        show_json(found)
    elif request_id is not None:
        reports.show_stories(found)
    else:
        reports.show_requests(found, top)


@with_selection
def blame(
    trace: TracePath,
    selection: Selection,
    top: Top = 10,
    as_json: AsJson = False,
) -> None:
    """Rank requests by the time that their prompts cost the others."""
    db = _warned(selection.open(trace))
    if viewpoint(db) == "client":
        raise TracekitError(f"client spans alone cannot show who is to blame. {word(GET_SERVER_SPANS)}")
    found = rows(db, "FROM blame")
    if as_json:
        show_json(found)
    else:
        reports.show_blame(found, top)


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help="A trace.")],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="Another, or the same one with --after-run.")],
    before_run: Annotated[str | None, typer.Option(help="The run in BEFORE, if it holds several.")] = None,
    after_run: Annotated[str | None, typer.Option(help="The run in AFTER, if it holds several.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set two runs side by side: what got better, what got worse, and how sure that is."""
    comparison = options.open_other(before, before_run, "--before-run").compare(
        options.open_other(after, after_run, "--after-run")
    )
    if as_json:
        show_json(comparison.to_dict())
    else:
        reports.show_comparison(comparison)


def ingest(
    traces: Annotated[list[Path], typer.Argument(metavar="TRACE...", help="Span files, folders of them, or stores.")],
    db: Annotated[Path, typer.Option(metavar="FILE", help="The store to create or add to.")],
    as_json: AsJson = False,
) -> None:
    """Load spans into a DuckDB store, all or nothing. Spans already there count once."""
    num_spans = tracekit.ingest(*traces, db=db)
    if as_json:
        show_json({"spans": num_spans})
    else:
        say(f"{db} holds {count(num_spans, 'span')}.")


def _warned(trace: tracekit.Trace) -> Connection:
    db = connection(trace)
    for problem in word_each([PREDICTED] * is_predicted(db) + problems(db)):
        warn(f"warning: {problem}")
    return db
