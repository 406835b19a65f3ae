"""A report, as the diagnosis that users see."""

from typing import Any

from tracekit.diagnosis.facts import CheckId, FoundCause, Recommendation, Report, paragraph
from tracekit.prediction.headlines import HEADLINES
from tracekit.present.numbers import amount, percent
from tracekit.present.results import Check, Diagnosis, Evidence, Finding
from tracekit.present.sentences import word, word_each

_VIEWPOINTS = {
    "engine": "as the engine saw them",
    "client": "as the client saw them",
    "metrics": "by the engine's metrics",
    "log": "by the engine's log",
}
OUTCOME_WORDS = {"found": "✗ problem", "clear": "✓ ok", "cannot_tell": "? cannot tell"}

_BEYOND_THE_ENGINE = frozenset({"replicas", "link_gbit_per_s"})
_ALWAYS_SHOWN, _MOST_GAINS_SHOWN = ("ttft_p50_ms", "ttft_p99_ms", "e2e_p50_ms"), 4
_CHECK_TITLES = {
    CheckId.WHOLE_TRACE: "Whole trace",
    CheckId.INSIDE_ENGINE: "Inside the engine",
    CheckId.DEVICE: "Device",
    CheckId.ONE_REQUEST: "One request",
    CheckId.COHORTS: "Cohorts",
    CheckId.LOAD: "Quiet against loaded",
    CheckId.STREAMS: "Uneven streams",
    CheckId.KV: "KV pressure",
    CheckId.POOLS: "Separate pools?",
}


def worded(report: Report) -> Diagnosis:
    return Diagnosis(
        verdict=word(report.verdict),
        findings=[_finding(found) for found in report.causes],
        checks=[worded_check(report, check) for check in CheckId],
        metrics=report.metrics,
        instances=report.instances,
        targets=report.attainment,
        problems=word_each(report.problems),
        cannot_tell=word_each(report.cannot_tell),
    )


def worded_check(report: Report, check: CheckId) -> Check:
    return Check(_CHECK_TITLES[check], report.checks[check].outcome, word(report.checks[check].summary))


def attainment_in_words(attainment: dict[str, Any]) -> str:
    """A range, if some requests are undecided."""
    met, violated, undecided = (attainment[name] for name in ("met", "violated", "undecided"))
    total = met + violated + undecided
    if undecided == total:
        return "unknown"
    least, most = percent(met / total), percent(1 - violated / total)
    return f"{least} to {most}" if undecided else least


def viewpoint_in_words(metrics: dict[str, Any]) -> str:
    return "as predicted" if metrics["predicted"] else _VIEWPOINTS[metrics["source"]]


def before_and_after(advised: Recommendation) -> tuple[list[str], list[list[str]]]:
    """A small table's headers and rows: the figures that move, and the medians and tails that people ask about."""
    shown = {*_ALWAYS_SHOWN, *advised.better[:_MOST_GAINS_SHOWN], *advised.worse}
    body = [
        [
            HEADLINES[name],
            amount(name, effect["before"]),
            f"~{amount(name, effect['after'])}",
            f"{amount(name, effect['low'])} to {amount(name, effect['high'])}",
            "better" if name in advised.better else "worse" if name in advised.worse else "",
        ]
        for name, effect in advised.effects.items()
        if name in shown
    ]
    if shares := advised.within_target:
        body.insert(0, ["within target", percent(shares["before"]), f"~{shares['after']:.0%}", "", ""])
    return ["", "measured", "predicted", "range", ""], body


def _finding(found: FoundCause) -> Finding:
    explanation, advised = found.explanation, found.recommendation
    return Finding(
        cause=found.cause,
        summary=word(explanation.summary),
        cost_ns=found.cost_ns,
        evidence=[Evidence(word(seen.fact), seen.span_ids, seen.basis) for seen in explanation.evidence],
        culprits=explanation.culprits,
        advice=word(paragraph(explanation.advice.move, found.other_move)),
        trade_off=word(explanation.advice.price),
        recommendation=advised,
        settings=advised.settings if advised and _BEYOND_THE_ENGINE.isdisjoint(advised.settings) else None,
        instances=found.instances,
        start_ns=found.period.start_ns if found.period else None,
        end_ns=found.period.end_ns if found.period else None,
        culprit_groups=found.culprit_groups,
        victim_groups=found.victim_groups,
    )
