"""The commands that read traces."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import tracekit
from tracekit.analysis import listing
from tracekit.analysis.selecting import INSTANCE
from tracekit.cli import options, reports
from tracekit.cli.diagnosis_report import show_diagnosis
from tracekit.cli.options import AsJson, Top, TracePath
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import say, show_json, warn
from tracekit.diagnosis.facts import GET_SERVER_SPANS, PREDICTED
from tracekit.diagnosis.problems import problems
from tracekit.diagnosis.story import tell
from tracekit.errors import TracekitError
from tracekit.lake.place import without_secrets
from tracekit.ledger.build import require_ledger
from tracekit.model.instances import is_predicted, viewpoint
from tracekit.present.numbers import count
from tracekit.present.sentences import word, word_each
from tracekit.store.database import Connection, rows
from tracekit.trace import ask, only_request

Rows = list[dict[str, Any]]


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
    within_target: Annotated[
        float | None,
        typer.Option(
            help="With --fail-on-violation: the share of requests that must meet them, such as 0.99. Default: all.",
            rich_help_panel=options.TARGETS,
        ),
    ] = None,
    baseline: options.Baseline = None,
    baseline_run: options.BaselineRun = None,
    test_advice: options.TestAdvice = None,
    as_json: AsJson = False,
) -> None:
    """Name the cause of a slow run, the requests behind it, and what to change."""
    if fail_on_violation and slo_ttft_ms is None and slo_tpot_ms is None and slo_itl_ms is None:
        raise TracekitError("--fail-on-violation needs a target: --slo-ttft-ms, --slo-tpot-ms or --slo-itl-ms")
    if within_target is not None and not fail_on_violation:
        raise TracekitError("--within-target sets the share for --fail-on-violation, so give that too")
    if within_target is not None and not 0 < within_target <= 1:
        raise TracekitError(f"the share of requests within target must be above 0 and at most 1, not {within_target}")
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
    if fail_on_violation and diagnosis.targets:
        _require_within_target(diagnosis.targets, within_target)


@with_selection
def requests(
    trace: TracePath,
    selection: Selection,
    request_id: Annotated[
        str | None, typer.Option("--id", help="Tell this request's story. A span id, trace id or traceparent will do.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="LABEL", help="A row for each value of this label, or for each instance.")
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="total, ttft, tpot, worst-gap, arrival, input, output, or a phase, as queue."),
    ] = None,
    top: Top = 20,
    as_json: AsJson = False,
) -> None:
    """Show where each request's time went, or the latencies of each tenant, instance or other label."""
    if by is not None and request_id is not None:
        raise TracekitError("give either --id, for one request, or --by, for groups of them")
    order = None if sort is None else listing.order_name(sort)
    selected = selection.open(trace)
    if by is not None:
        groups, names = _listed(selected, partial(listing.groups, label=by, sort=order))
        show_json(groups) if as_json else reports.show_groups(groups, by, names if by == INSTANCE else {}, top)
        return
    order = order or ("arrival" if as_json or request_id is not None else "total")
    if request_id is None:
        found, names = _listed(selected, partial(listing.request_reports, sort=order))
    else:
        found, names = _listed(only_request(selected, request_id), partial(_with_stories, order=order))
    if as_json:
        show_json(found)
    elif request_id is not None:
        reports.show_stories(found)
    else:
        reports.show_requests(found, order, top, has_instances=len(names) > 1)


@with_selection
def blame(
    trace: TracePath,
    selection: Selection,
    top: Top = 10,
    as_json: AsJson = False,
) -> None:
    """Rank requests by the time that their prompts cost the others."""
    culprits, names = _listed(selection.open(trace), _culprits)
    found = [culprit | {"instance_name": names[culprit["instance"]]} for culprit in culprits]
    if as_json:
        show_json(found)
    else:
        reports.show_blame(found, top, has_instances=len(names) > 1)


def ingest(
    traces: Annotated[list[str], typer.Argument(metavar="TRACE...", help="Span files, folders, stores or lakes.")],
    db: Annotated[Path | None, typer.Option(metavar="FILE", help="The DuckDB store to create or add to.")] = None,
    lake: Annotated[str | None, typer.Option(metavar="PLACE", help="Or the lake: a folder, or an fsspec URL.")] = None,
    cluster: options.Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Load spans into a store, all or nothing, or into a lake. Spans already there count once."""
    num_spans = tracekit.ingest(*traces, db=db, lake=lake, cluster=cluster)
    if as_json:
        show_json({"spans": num_spans})
    else:
        say(f"{db or without_secrets(lake or '')} holds {count(num_spans, 'span')}.")


def _require_within_target(attainment: dict[str, Any], share: float | None) -> None:
    met, violated, undecided = (attainment[name] for name in ("met", "violated", "undecided"))
    # A gate must not pass on a trace that cannot show a single request within target.
    has_passed = met > 0 and met / (met + violated) >= (share or 1)
    if share is not None:
        seen = f"{met:,} of {count(met + violated, 'request')} met the targets"
        others = f" The trace cannot judge {undecided:,} more." if undecided else ""
        warn(f"Gate {'passed' if has_passed else 'failed'}. {seen}, and {100 * share:g}% must.{others}")
    if not has_passed:
        raise typer.Exit(1)


def _listed(trace: tracekit.Trace, question: Callable[[Connection], Rows]) -> tuple[Rows, dict[str, str]]:
    """Its answer, and the names of the instances that took the selected requests, by id. Warns of any damage."""
    found, names, warnings = ask(trace, partial(_with_names_and_warnings, question))
    for problem in warnings:
        warn(f"warning: {problem}")
    return found, names


def _with_names_and_warnings(
    question: Callable[[Connection], Rows], db: Connection
) -> tuple[Rows, dict[str, str], list[str]]:
    found = question(require_ledger(db))
    names = db.execute("SELECT instance, name FROM _instance_names SEMI JOIN requests USING (instance)").fetchall()
    return found, dict(names), word_each([PREDICTED] * is_predicted(db) + problems(db))


def _with_stories(db: Connection, order: str) -> Rows:
    return [one | {"story": word_each(tell(db, one["request_no"]))} for one in listing.request_reports(db, order)]


def _culprits(db: Connection) -> Rows:
    if not (found := rows(db, "FROM blame")) and viewpoint(db) == "client":
        raise TracekitError(f"these client spans alone cannot show who is to blame. {word(GET_SERVER_SPANS)}")
    return found
