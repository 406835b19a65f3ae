"""Long gaps between tokens, from their histogram, and whether prompts were large enough to make them."""

import numpy as np

from tracekit.diagnosis.checks.inquiry import NOTABLE_STEPS
from tracekit.diagnosis.series.fleet import Account
from tracekit.model.series import Buckets, Count, Spread, ratio, total
from tracekit.model.step_cost import Floats


def long_gaps(account: Account) -> Buckets:
    """Those that were surely longer than a stream tolerates."""
    gaps = account.series.buckets(Spread.ITL)
    return gaps.above(NOTABLE_STEPS * account.books.step_s)


def stalls_s(account: Account) -> Floats:
    """In each interval: their time beyond that."""
    gaps = long_gaps(account)
    beyond_s = gaps.middles - NOTABLE_STEPS * account.books.step_s
    return np.bincount(gaps.interval, gaps.number * beyond_s, len(account.series)).astype(float)


def share_of_prompts(account: Account) -> float:
    """Of the long gaps: at most how many the steps with enough prompt tokens can have made. NaN if not known."""
    series, gaps = account.series, long_gaps(account)
    steps = series.buckets(Spread.STEP_TOKENS)
    if not (gaps.total and steps.total):
        return np.nan
    batch = ratio(total(series[Count.GAPS]), steps.total)
    # A gap is as long as its step, so if prompts made them, the largest steps are as many as the long gaps need.
    largest_first = np.argsort(-steps.high)
    needed = min(np.searchsorted(np.cumsum(steps.number[largest_first]), gaps.total / batch / 2), len(steps.high) - 1)
    tokens = steps.high[largest_first][needed]
    # Each prompt's time covers whole steps, which others share, so this is the most that a token can cost.
    token_s = ratio(total(series[Count.PREFILL_S]) - total(series[Count.REQUESTS]) * account.books.step_s, total(series.computed_tokens))
    return float(np.clip(tokens * token_s / (gaps.quantile(0.5).low - account.books.step_s), 0, 1))
