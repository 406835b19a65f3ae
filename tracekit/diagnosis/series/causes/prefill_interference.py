"""Long gaps between tokens, as many and as long as the steps with large prompts would make."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation, paragraph
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.causes.queueing import use_the_cache
from tracekit.diagnosis.series.fleet import Account
from tracekit.diagnosis.series.stalls import gaps_behind_prompts, stalls_s
from tracekit.model.series import Buckets, Count, Spread

_LONG_STEPS, _NOTICED_SHARE, _LEAST_NOTICED = 20, 0.1, 3

Gaps = Callable[[Account], Buckets]


def freezes_many(gaps_of: Gaps, case: SeriesCase) -> bool:
    """A gap of many steps is noticed, however little of all time it is."""
    freezes = gaps_of(case.worst).within(case.costs[case.worst] > 0).above(_LONG_STEPS * case.worst.books.step_s)
    return bool(freezes.total >= np.fmax(_LEAST_NOTICED, _NOTICED_SHARE * case.fleet.total(Count.REQUESTS)))


def gap_evidence(gaps_of: Gaps, case: SeriesCase) -> list[Observation]:
    account = case.worst
    if not (gaps := gaps_of(account).within(account.selected)).total:
        return []
    longest = ", and some over {most_ns}" * bool(gaps.low.max() > gaps.low.min())
    seen = Fact(
        "{number:,.0f} gaps between tokens ({share}) took over {least_ns}" + longest + ". Most took {step_ns} or less.",
        number=gaps.total,
        share=gaps.total / account.series.buckets(Spread.ITL).within(account.selected).total,
        least_ns=1e9 * gaps.low.min(),
        most_ns=1e9 * gaps.low.max(),
        step_ns=1e9 * account.books.step_s,
    )
    return case.seen(seen)


def _explain(case: SeriesCase) -> Explanation:
    summary = "Streams stalled for {cost_ns} in all, most likely behind other requests' prompts."
    fits = Fact(
        "Enough steps were large enough to make those gaps, some of over {tokens:,.0f} tokens. But pauses look alike.",
        tokens=case.worst.series.buckets(Spread.STEP_TOKENS).low.max(),
    )
    move = Fact("Lower {budget}, with chunked prefill on.", budget=case.flag("token_budget"))
    advice = Advice(paragraph(use_the_cache(case), move), Fact("Long prompts take more steps, so their TTFT grows."))
    evidence = gap_evidence(gaps_behind_prompts, case) + case.worked_out(fits)
    return Explanation(Fact(summary, cost_ns=case.cost_ns), evidence, [], advice)


CAUSE = SeriesCause(
    name="prefill_interference",
    claim=lambda account, _: stalls_s(account, gaps_behind_prompts(account)),
    explain=_explain,
    is_plain=partial(freezes_many, gaps_behind_prompts),
)
