"""From a selection's delays to its report: charge the causes, let those that matter explain, then run the checks."""

from dataclasses import replace
from typing import Any

from tracekit.diagnosis import contrast
from tracekit.diagnosis.case import Case
from tracekit.diagnosis.causes import CAUSES
from tracekit.diagnosis.charges import charge
from tracekit.diagnosis.checks import PRELIMINARIES, SIX_STEPS
from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.facts import PREDICTED, Answer, Fact, FoundCause, Observation, Report, paragraph
from tracekit.diagnosis.limits import cannot_tell
from tracekit.diagnosis.problems import outside_failures, problems
from tracekit.diagnosis.significance import significant_costs
from tracekit.diagnosis.targets import Targets, attainment
from tracekit.ledger.build import require_delays
from tracekit.ledger.metrics import metrics
from tracekit.store.database import Connection, explaining_shortage, value
from tracekit.store.progress import working

# With more than this unexplained, finding nothing rules nothing out.
_BLIND_SHARE = 0.05
_METHODS = """
    SELECT method, list(instance ORDER BY instance) FROM _scoped_instances SEMI JOIN instances USING (instance)
    GROUP BY ALL
"""


@explaining_shortage()
@working("Weighing the causes")
def diagnose(db: Connection, targets: Targets, baseline: Connection | None = None) -> Report:
    charge(require_delays(db), CAUSES, targets)
    costs, figures = significant_costs(db), metrics(db)
    causes = [_explained(Case(db, targets, cause, cost_ns, frozenset(costs))) for cause, cost_ns in costs.items()]
    loads = contrast.against_baseline(db, baseline) if baseline else contrast.within_run(db)
    if baseline and (slowdown := contrast.slowdown(db, loads)):
        causes = sorted([*causes, slowdown], key=lambda found: -found.cost_ns)
    inquiry = Inquiry(
        db=db,
        targets=targets,
        causes=frozenset(found.cause for found in causes),
        problems=problems(db),
        contrast=loads,
        instances_by_method=dict(db.execute(_METHODS).fetchall()),
    )
    blind_share, met = _blind_share(inquiry), attainment(db, targets)
    checks = {name: check(inquiry) for name, check in PRELIMINARIES.items()}
    checks |= {name: _in_doubt(check(inquiry)) if blind_share else check(inquiry) for name, check in SIX_STEPS.items()}
    verdict = _verdict(inquiry, causes, blind_share, met)
    return Report(
        verdict=paragraph(
            PREDICTED if figures["predicted"] else None, _unserved(figures), outside_failures(db), verdict
        ),
        causes=list(map(_all_estimated, causes)) if figures["predicted"] else causes,
        checks=checks,
        metrics=figures,
        attainment=met,
        problems=inquiry.problems,
        cannot_tell=cannot_tell(db, targets),
    )


def _explained(case: Case) -> FoundCause:
    explanation = next(cause for cause in CAUSES if cause.name == case.cause).explain(case)
    worst = case.victims[0]
    worst_hit = Observation(
        Fact("Worst hit: {request_id} lost {lost_ns} to this.", **worst), [worst["span_id"]], "estimated"
    )
    return FoundCause(case.cause, case.cost_ns, replace(explanation, evidence=[*explanation.evidence, worst_hit]))


def _all_estimated(found: FoundCause) -> FoundCause:
    evidence = [replace(observation, basis="estimated") for observation in found.explanation.evidence]
    return replace(found, explanation=replace(found.explanation, evidence=evidence))


def _blind_share(inquiry: Inquiry) -> float | None:
    """The share of an engine's request time that is unexplained, if it is enough to hide a cause."""
    share = value(inquiry.db, "SELECT sum(ns) FILTER (phase = 'unexplained') / sum(ns) FROM ledger") or 0
    return share if share > _BLIND_SHARE and not inquiry.is_client_only else None


def _in_doubt(answer: Answer) -> Answer:
    if answer.outcome != "clear":
        return answer
    return Answer("cannot_tell", Fact("In the part that is recorded: {summary}", summary=answer.summary))


def _unserved(figures: dict[str, Any]) -> Fact | None:
    """They cost no time, so no cause would ever show them."""
    statuses = figures["statuses"]
    # An engine's abort is its caller's choice. A client's own is a timeout.
    kinds = ("refused", "failed", "aborted") if figures["source"] == "client" else ("refused", "failed")
    lost = [Fact("{number:,} {status}", number=statuses[kind], status=kind) for kind in kinds if kind in statuses]
    return (
        Fact("Of {total:request}, some were never served: {lost}.", total=figures["requests"], lost=lost)
        if lost
        else None
    )


def _verdict(inquiry: Inquiry, causes: list[FoundCause], blind_share: float | None, met: dict[str, Any] | None) -> Fact:
    if causes:
        caveat = Fact("But {share} of request time is unexplained, and may hide a larger cause.", share=blind_share)
        return paragraph(causes[0].explanation.summary, caveat if blind_share else None)
    if inquiry.is_client_only:
        return Fact("No cause found, but client spans cannot see inside the server, so none is ruled out.")
    if blind_share:
        return Fact(
            "No cause found, but {share} of request time is unexplained, so none is ruled out.", share=blind_share
        )
    if met and (missed := met["violated"] - met["unserved"]):
        return Fact("No one cause stands out, though {missed:request} missed a target.", missed=missed)
    return Fact("No findings: no cause that this trace can show cost requests much time.")
