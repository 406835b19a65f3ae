"""A diagnosis as terminal text. A ~ marks an estimate."""

from typing import Any

from tracekit.cli.reports import show_latencies, show_ranges
from tracekit.cli.terminal import heading, plain, say, show_command, show_list, show_table
from tracekit.present.clock import clock_range
from tracekit.present.diagnosis import OUTCOME_WORDS, attainment_in_words, before_and_after, viewpoint_in_words
from tracekit.present.fleet import MOST_INSTANCES_SHOWN, PACE_EXPLAINED, instance_rows
from tracekit.present.numbers import count, duration, percent, period
from tracekit.present.results import Diagnosis, Finding

_STYLES = {"found": "yellow", "clear": "green", "cannot_tell": "dim"}
_LARGEST_PHASES = 3


def show_diagnosis(diagnosis: Diagnosis) -> None:
    say(diagnosis.verdict, "bold")
    show_list("Problems with the trace", diagnosis.problems)
    for rank, finding in enumerate(diagnosis.findings, start=1):
        heading(f"{rank}. {finding.cause}: ~{duration(finding.cost_ns)} of request time")
        is_new = all(finding.recommendation != earlier.recommendation for earlier in diagnosis.findings[: rank - 1])
        show_finding(finding, with_summary=finding.summary not in diagnosis.verdict, with_table=is_new)
    _show_metrics(diagnosis.metrics, diagnosis.instances)
    if len(diagnosis.instances) > 1:
        _show_instances(diagnosis.instances)
    if diagnosis.targets:
        _show_targets(diagnosis.targets)
    heading("What was checked")
    checks = ((c.name, plain(OUTCOME_WORDS[c.outcome], _STYLES[c.outcome]), c.summary) for c in diagnosis.checks)
    show_table(["", "", ""], checks, left=(0, 1, 2))
    show_list("This trace cannot tell", diagnosis.cannot_tell)


def show_finding(finding: Finding, *, with_summary: bool, with_table: bool = True) -> None:
    body = [("What", finding.summary)] if with_summary else []
    for evidence in finding.evidence:
        spans = f" [span {evidence.span_ids[0]}]" if evidence.span_ids else ""
        body.append((evidence.basis.capitalize(), evidence.text + spans))
    if finding.culprits:
        body.append(("Culprits", ", ".join(finding.culprits)))
    body += [("Next move", finding.advice), ("Its price", finding.trade_off)]
    if finding.recommendation and with_table:
        body += [("Caveat", warning) for warning in finding.recommendation.warnings]
    show_table(["", ""], ((plain(label, "dim"), text) for label, text in body), left=(0, 1))
    if finding.recommendation and with_table:
        say()
        show_command(finding.recommendation.flags)
        show_table(*before_and_after(finding.recommendation), left=(0, 4))


def _show_metrics(metrics: dict[str, Any], instances: list[dict[str, Any]]) -> None:
    statuses = ", ".join(f"{number:,} {status}" for status, number in metrics["statuses"].items())
    parts = ["Uncounted requests" if metrics["requests"] is None else count(metrics["requests"], "request")]
    parts[0] += f" ({statuses})" if statuses else ""
    if (rate := metrics["output_tokens_per_s"]) is not None:
        parts.append(f"{rate:,.1f} output tokens/s {period(metrics['period_s'], metrics['idle_s'])}")
    heading(", ".join([*parts, viewpoint_in_words(metrics)]))
    if served := [one for one in instances if one["requests"] != 0 and one["start_ns"] is not None]:
        first_ns, last_ns = min(one["start_ns"] for one in served), max(one["end_ns"] for one in served)
        say(clock_range(first_ns, last_ns, with_date=True), "dim")
    if "ranges" not in metrics:
        show_latencies(metrics)
    elif any(metrics["ranges"].values()):
        show_ranges(metrics["ranges"])


def _show_instances(instances: list[dict[str, Any]]) -> None:
    heading(count(len(instances), "instance"))
    headers, body = instance_rows(instances[:MOST_INSTANCES_SHOWN])
    show_table(headers, body, left=(0, len(headers) - 1))
    rest = f"The other {len(instances) - MOST_INSTANCES_SHOWN:,} lost no more; --json has all. " * (
        len(instances) > MOST_INSTANCES_SHOWN
    )
    say(rest + PACE_EXPLAINED * ("pace" in headers), "dim")


def _show_targets(report: dict[str, Any]) -> None:
    rate = report["requests_per_s_within_target"]
    others = f" of which {report['unserved']:,} unserved" if report["unserved"] else ""
    others += f", {report['undecided']:,} undecided" if report["undecided"] else ""
    heading(
        f"Within target: {attainment_in_words(report)} "
        f"({report['met']:,} met, {report['violated']:,} missed{others})"
        + ("" if rate is None else f", {rate:,.2f} requests/s")
    )
    body = (
        (name.upper(), duration(one["target_ms"] * 1e6), f"{one['violated']:,}", _shares(one["violators_phases_ns"]))
        for name in ("ttft", "tpot", "itl")
        if (one := report.get(name))
    )
    show_table(["", "target", "missed", "where their time went"], body, left=(0, 3))


def _shares(phases_ns: dict[str, int]) -> str:
    largest = sorted(phases_ns.items(), key=lambda phase: -phase[1])[:_LARGEST_PHASES]
    return ", ".join(f"{phase} {percent(ns / sum(phases_ns.values()))}" for phase, ns in largest) or "unknown"
