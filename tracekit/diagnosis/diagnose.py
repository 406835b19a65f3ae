"""The diagnosis order: is the trace whole, is it the engine, and then six steps."""

from dataclasses import replace
from typing import Any

from tracekit.database import Connection, row, rows, run_script
from tracekit.diagnosis import checks, client_only, device, integrity, load_contrast, pools
from tracekit.diagnosis.case import Case
from tracekit.diagnosis.causes import EXPLAINERS
from tracekit.diagnosis.outlines import causes as outline_causes
from tracekit.diagnosis.outlines import checks as outline_checks
from tracekit.diagnosis.results import Check, Diagnosis, Finding
from tracekit.diagnosis.significance import significant_costs
from tracekit.diagnosis.targets import Targets, attainment
from tracekit.sql.build import dialect
from tracekit.wording import count, percent, series

# With more than this unexplained, finding nothing rules nothing out.
_BLIND_SHARE = 0.05


def diagnose(db: Connection, targets: Targets, baseline: Connection | None = None) -> Diagnosis:
    """`db` must be a connection of its own: this leaves temporary tables in it."""
    for name, target_ms in targets.given.items():
        db.execute(f"SET VARIABLE slo_{name}_ns = ?", [target_ms * 1e6])
    run_script(db, "tracekit.sql", "charges")

    costs = significant_costs(db)
    is_client_only, has_steps = dialect(db) == "client", dialect(db) == "tracekit"
    explainers = client_only.EXPLAINERS if is_client_only else EXPLAINERS if has_steps else outline_causes.EXPLAINERS
    findings = [explainers[cause](Case(db, targets, cause, ns, frozenset(costs))) for cause, ns in costs.items()]
    contrast = load_contrast.against_baseline(db, baseline) if baseline else load_contrast.within_run(db)
    if baseline and (slowdown := load_contrast.slowdown_finding(db, contrast)):
        findings = sorted([*findings, slowdown], key=lambda finding: -finding.cost_ns)

    causes = {finding.cause for finding in findings}
    problems, report, figures = integrity.problems(db), attainment(db, targets), metrics(db)
    if is_client_only:
        steps, cannot_tell = client_only.all_checks(db, causes), client_only.cannot_tell(db)
        verdict = findings[0].summary if findings else client_only.NOTHING_FOUND
    else:
        unexplained_share = integrity.unexplained_share(db)
        six_steps = [checks.one_request(db, causes), checks.cohorts(db), load_contrast.check(db, contrast)]
        six_steps += _last_steps(db, targets, causes) if has_steps else outline_checks.last_steps(db, causes)
        steps = [checks.inside_engine(db, causes), device.check(db)]
        steps += map(_in_doubt, six_steps) if unexplained_share > _BLIND_SHARE else six_steps
        verdict = _verdict(findings, unexplained_share, report)
        cannot_tell = integrity.cannot_tell(db, targets) if has_steps else outline_checks.cannot_tell(db, targets)
    if figures["predicted"]:
        findings = [replace(f, evidence=[replace(e, basis="estimated") for e in f.evidence]) for f in findings]
    label = integrity.PREDICTED * figures["predicted"]
    return Diagnosis(
        verdict=" ".join(filter(None, (label, _unserved(figures), checks.outside_failures(db), verdict))),
        findings=findings,
        checks=[checks.whole_trace(problems, integrity.remarks(db), has_steps=has_steps), *steps],
        metrics=figures,
        targets=report,
        problems=problems,
        cannot_tell=cannot_tell,
    )


def metrics(db: Connection) -> dict[str, Any]:
    statuses = rows(db, "SELECT status, count(*) AS number FROM requests GROUP BY status ORDER BY 2 DESC, 1")
    return {
        "source": integrity.source(db),
        "predicted": integrity.is_predicted(db),
        "statuses": {found["status"]: found["number"] for found in statuses},
        **row(db, "FROM metrics"),
    }


def _last_steps(db: Connection, targets: Targets, causes: set[str]) -> list[Check]:
    return [checks.uneven_streams(db, causes), checks.kv_pressure(db, causes), pools.check(db, targets, causes)]


def _in_doubt(check: Check) -> Check:
    if check.outcome != "clear":
        return check
    return replace(check, outcome="cannot_tell", summary=f"In the part that is recorded: {check.summary}")


def _unserved(figures: dict[str, Any]) -> str:
    """They cost no time, so no cause would ever show them."""
    statuses = figures["statuses"]
    # An engine's abort is its caller's choice. A client's own is a timeout.
    kinds = ("refused", "failed", "aborted") if figures["source"] == "client" else ("refused", "failed")
    lost = [f"{statuses[status]:,} {status}" for status in kinds if status in statuses]
    return f"Of {count(figures['requests'], 'request')}, some were never served: {series(lost)}." if lost else ""


def _verdict(findings: list[Finding], unexplained_share: float, report: dict[str, Any] | None) -> str:
    blind = f"{percent(unexplained_share)} of request time is unexplained" if unexplained_share > _BLIND_SHARE else ""
    if findings:
        return findings[0].summary + (f" But {blind}, and may hide a larger cause." if blind else "")
    if blind:
        return f"No cause found, but {blind}, so none is ruled out."
    if report and (missed := report["violated"] - report["unserved"]):
        return f"No one cause stands out, though {count(missed, 'request')} missed a target."
    return "No findings: no cause that this trace can show cost requests much time."
