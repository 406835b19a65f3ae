"""From a selection's delays to its report: charge the causes, let those that matter explain, then run the checks."""

from dataclasses import replace

from tracekit.diagnosis import contrast
from tracekit.diagnosis.causes import CAUSES, cause_named
from tracekit.diagnosis.charges import charge
from tracekit.diagnosis.checks import PRELIMINARIES, SIX_STEPS
from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.facts import Answer, Fact, FoundCause, Report
from tracekit.diagnosis.findings import finding
from tracekit.diagnosis.instance_table import instance_table
from tracekit.diagnosis.limits import cannot_tell
from tracekit.diagnosis.problems import problems
from tracekit.diagnosis.series.beside import Beside
from tracekit.diagnosis.significance import significant_costs
from tracekit.diagnosis.targets import Targets, attainment
from tracekit.diagnosis.verdict import blind_share, verdict
from tracekit.ledger.build import require_delays
from tracekit.ledger.metrics import metrics
from tracekit.store.database import Connection, explaining_shortage
from tracekit.store.progress import working

_METHODS = """
    SELECT method, list(instance ORDER BY instance) FROM _scoped_instances SEMI JOIN instances USING (instance)
    GROUP BY ALL
"""


@explaining_shortage()
@working("Weighing the causes")
def diagnose(
    db: Connection, targets: Targets, baseline: Connection | None = None, beside: Beside | None = None
) -> Report:
    charge(require_delays(db), CAUSES, targets)
    costs, figures = significant_costs(db, CAUSES), metrics(db)
    causes = [finding(db, targets, cause_named(name), cost_ns, frozenset(costs)) for name, cost_ns in costs.items()]
    loads = contrast.against_baseline(db, baseline) if baseline else contrast.within_run(db)
    # A slowdown that shows within the trace is the same one that a baseline would show.
    is_known = any(cause_named(name).is_a_comparison for name in costs)
    if baseline and not is_known and (slowdown := contrast.slowdown(db, loads)):
        causes = sorted([*causes, slowdown], key=lambda found: -found.cost_ns)
    told = beside and beside.told(db, targets)
    causes = told.with_causes(db, causes) if told else causes
    inquiry = Inquiry(
        db=db,
        targets=targets,
        causes=frozenset(found.cause for found in causes),
        problems=problems(db) + (beside.problems if beside else []),
        contrast=loads,
        instances_by_method=dict(db.execute(_METHODS).fetchall()),
    )
    blind, met = blind_share(inquiry), attainment(db, targets)
    checks = {name: check(inquiry) for name, check in PRELIMINARIES.items()}
    checks |= {name: _in_doubt(check(inquiry)) if blind else check(inquiry) for name, check in SIX_STEPS.items()}
    limits = cannot_tell(db, targets)
    return Report(
        verdict=verdict(inquiry, causes, figures, met, blind),
        causes=list(map(_all_estimated, causes)) if figures["predicted"] else causes,
        checks=told.with_checks(checks, inquiry.causes) if told else checks,
        metrics=figures,
        instances=instance_table(db, targets, list(costs)),
        attainment=met,
        problems=inquiry.problems,
        cannot_tell=told.with_limits(db, limits) if told else limits,
    )


def _all_estimated(found: FoundCause) -> FoundCause:
    evidence = [replace(observation, basis="estimated") for observation in found.explanation.evidence]
    return replace(found, explanation=replace(found.explanation, evidence=evidence))


def _in_doubt(answer: Answer) -> Answer:
    if answer.outcome != "clear":
        return answer
    return Answer("cannot_tell", Fact("In the part that is recorded: {summary}", summary=answer.summary))
