"""Long gaps between tokens, from their histogram, and whether prompts were large enough to make them."""

import numpy as np

from tracekit.diagnosis.checks.inquiry import NOTABLE_STEPS
from tracekit.diagnosis.series.fleet import Account
from tracekit.model.series import Buckets, Count, Spread, ratio, total
from tracekit.model.step_cost import Floats

# Steps with prompts run in the busier moments, so each holds up more streams than the mean step has.
_BUSIER = 2


def long_gaps(account: Account) -> Buckets:
    """Those that were surely longer than a stream tolerates."""
    return account.series.buckets(Spread.ITL).above(NOTABLE_STEPS * account.books.step_s)


def gaps_behind_prompts(account: Account) -> Buckets:
    return long_gaps(account).where(long_gaps(account).low <= _longest_prompt_step_s(account))


def other_gaps(account: Account) -> Buckets:
    return long_gaps(account).where(long_gaps(account).low > _longest_prompt_step_s(account))


def stalls_s(account: Account, gaps: Buckets) -> Floats:
    """In each interval: their time beyond what a stream tolerates."""
    beyond_s = gaps.middles - NOTABLE_STEPS * account.books.step_s
    return np.bincount(gaps.interval, gaps.number * beyond_s, len(account.series)).astype(float)


def _longest_prompt_step_s(account: Account) -> float:
    """A gap is as long as its step. So prompts explain gaps of some length only if enough steps were large enough."""
    series, gaps, step_s = account.series, long_gaps(account), account.books.step_s
    if not (steps := series.buckets(Spread.STEP_TOKENS)).total:
        return 0
    # A prompt's time covers whole steps, which others share, so this is the most that a token can cost.
    token_s = ratio(
        total(series[Count.PREFILL_S]) - total(series[Count.REQUESTS]) * step_s, total(series.computed_tokens)
    )
    batch, longest_s = ratio(total(series[Count.GAPS]), steps.total), 0.0
    for least_s in np.unique(gaps.low):
        large = steps.number[(step_s + steps.middles * token_s >= least_s) | np.isinf(steps.high)].sum()
        longest_s = least_s if large * batch * _BUSIER >= gaps.above(least_s).total else longest_s
    return longest_s
