"""A report, as the diagnosis that users see."""

from typing import Any

from tracekit.diagnosis.facts import CheckId, FoundCause, Report
from tracekit.present.numbers import percent
from tracekit.present.results import Check, Diagnosis, Evidence, Finding
from tracekit.present.sentences import word, word_each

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
    least, most = percent(met / total), percent(1 - violated / total)
    return "unknown" if undecided == total else f"{least} to {most}" if undecided else least


def _finding(found: FoundCause) -> Finding:
    explanation = found.explanation
    return Finding(
        cause=found.cause,
        summary=word(explanation.summary),
        cost_ns=found.cost_ns,
        evidence=[Evidence(word(seen.fact), seen.span_ids, seen.basis) for seen in explanation.evidence],
        culprits=explanation.culprits,
        advice=word(explanation.advice.move),
        trade_off=word(explanation.advice.price),
        recommendation=found.recommendation,
    )
