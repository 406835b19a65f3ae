"""From series to a report like that of spans."""

from dataclasses import replace

from tracekit.diagnosis.facts import Fact, FoundCause, Period, Report, first_few, paragraph
from tracekit.diagnosis.scene import when_in_words
from tracekit.diagnosis.series import figures
from tracekit.diagnosis.series.charges import Charged, charge, periods, whole_period
from tracekit.diagnosis.series.checks import caching_off, checks
from tracekit.diagnosis.series.fleet import Fleet
from tracekit.diagnosis.series.limits import cannot_tell
from tracekit.model.series import Count

_ORIGINS = {"metrics": "From metrics, so times are estimates.", "log": "From a log, so times are estimates."}


def diagnose_series(fleet: Fleet, problems: list[Fact]) -> Report:
    found = charge(fleet)
    causes, met, metrics = [_finding(one) for one in found], figures.attainment(fleet), figures.metrics(fleet)
    names = {one.cause for one in causes}
    lost = [
        Fact("{n:,} {status}", n=n, status=status)
        for status, n in metrics["statuses"].items()
        if status in ("failed", "refused")
    ]
    return Report(
        verdict=paragraph(
            Fact("Some requests were never served: {lost}.", lost=lost) if lost else None,
            None if "prefix_cache_miss" in names else caching_off(fleet),
            causes[0].explanation.summary if causes else _without_a_cause(fleet, met),
            Fact(_ORIGINS[fleet.origin]) if causes else None,
        ),
        causes=causes,
        checks=checks(fleet, names, problems),
        metrics=metrics,
        instances=figures.instance_table(fleet, found),
        attainment=met,
        problems=problems,
        cannot_tell=cannot_tell(fleet, names),
    )


def _finding(charged: Charged) -> FoundCause:
    cause, case = charged
    explanation, episodes, whole = cause.explain(case), periods(case), whole_period(case.fleet)
    names = [account.series.name for account in case.accounts]
    where = Fact("on {names}", names=first_few(names)) if len(case.fleet.everyone) > 1 else None
    placing = where and Fact("That was {where}.", where=where)
    if episodes and whole and case.worst.books.is_sampled:
        placing = Fact("{when}, {where}." if where else "{when}.", when=when_in_words(episodes, whole), where=where)
    return FoundCause(
        cause.name,
        case.cost_ns,
        replace(explanation, summary=paragraph(explanation.summary, placing)),
        [account.series.instance for account in case.accounts],
        Period(episodes[0].start_ns, episodes[-1].end_ns) if episodes else None,
    )


def _without_a_cause(fleet: Fleet, met: dict[str, int] | None) -> Fact:
    what = "these metrics" if fleet.origin == "metrics" else "this log"
    if not (fleet.total(lambda account: account.books.request_s) > 0 or fleet.total(Count.OUTPUT_TOKENS) > 0):
        return Fact("No request shows in {what}, so there is nothing to judge.", what=what)
    if met and met["violated"]:
        return Fact(
            "No cause shows in {what}, though at least {missed:request} missed a target.",
            what=what,
            missed=met["violated"],
        )
    return Fact("No cause shows in {what}, which cannot rule them all out.", what=what)
