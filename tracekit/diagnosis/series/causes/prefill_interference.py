"""Long gaps between tokens, as many and as long as the steps with large prompts would make."""

import numpy as np

from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.diagnosis.series.stalls import long_gaps, share_of_prompts, stalls_s
from tracekit.model.series import Count, Spread
from tracekit.model.step_cost import Floats

_LONG_STEPS, _NOTICED_SHARE, _LEAST_NOTICED = 20, 0.1, 3


def _claim(account: Account, _: Fleet) -> Floats:
    return stalls_s(account) if share_of_prompts(account) == 1 else np.zeros(len(account.series))


def freezes_many(case: SeriesCase) -> bool:
    """A gap of many steps is noticed, however little of all time it is."""
    gaps = long_gaps(case.worst).within(case.costs[case.worst] > 0)
    freezes = gaps.above(_LONG_STEPS * case.worst.books.step_s).total
    return bool(freezes >= np.fmax(_LEAST_NOTICED, _NOTICED_SHARE * case.fleet.total(Count.REQUESTS)))


def gap_evidence(case: SeriesCase) -> list[Observation]:
    account = case.worst
    gaps, all_gaps = (one.within(account.selected) for one in (long_gaps(account), account.series.buckets(Spread.ITL)))
    if not gaps.total:
        return []
    seen = Fact(
        "{number:,.0f} gaps between tokens ({share}) took over {least_ns}, and some over {most_ns}. A typical one "
        "took at most {step_ns}.",
        number=gaps.total,
        share=gaps.total / all_gaps.total,
        least_ns=1e9 * gaps.low.min(),
        most_ns=1e9 * gaps.low.max(),
        step_ns=1e9 * account.books.step_s,
    )
    return case.seen(seen)


def _explain(case: SeriesCase) -> Explanation:
    summary = Fact("Streams stalled for {cost_ns} in all, most likely behind other requests' prompts.", cost_ns=case.cost_ns)
    steps = case.worst.series.buckets(Spread.STEP_TOKENS)
    fits = Fact(
        "Steps of over {tokens:,.0f} tokens were run, and enough large ones to make those gaps. A pause would look alike.",
        tokens=steps.low.max(),
    )
    advice = Advice(
        Fact("Lower {budget}, with chunked prefill on.", budget=case.flag("token_budget")),
        Fact("Long prompts take more steps, so their TTFT grows."),
    )
    return Explanation(summary, gap_evidence(case) + case.worked_out(fits), [], advice)


CAUSE = SeriesCause(name="prefill_interference", claim=_claim, explain=_explain, is_plain=freezes_many)
