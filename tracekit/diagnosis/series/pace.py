"""Whether the same work took longer: an interval's mean gap, against what others of such batches would have taken."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracekit.diagnosis.series.fleet import Account
from tracekit.model.series import Count, Gauge, Mask, ratio
from tracekit.model.step_cost import Floats

_LEAST_REFERENCES, _LEAST_TOKENS, _LEAST_RUNNING = 6, 100, 8
# Batches of one size cannot tell a step's fixed cost from what each request adds.
_LEAST_SPREAD, _MOST_ERROR = 1.5, 0.1
# Step time is no straight line, so the fit holds only near the tokens a second and the contexts that it saw.
_MOST_BEYOND, _HEADROOM, _STEADY_OVER_S = 1.4, 1.15, 10
# Where tokens are counted only as requests end, a short interval's rates are chance.
_SMOOTHED_OVER_S = 30


class _Load(NamedTuple):
    gap_s: Floats
    prompt_per_s: Floats
    output_per_s: Floats
    kv_each: Floats

    @property
    def work(self) -> Floats:
        """Of a mean step: itself, its streams, and its prompt tokens."""
        return np.column_stack(
            [np.ones(len(self.gap_s)), self.output_per_s * self.gap_s, self.prompt_per_s * self.gap_s]
        )


def slowdowns(account: Account, references: Sequence[tuple[Account, Mask]]) -> Floats:
    """For each interval. NaN where the references do not say how long its work takes."""
    from scipy.optimize import nnls  # It is slow to import.

    own, unknown = _load(account), np.full(len(account.series), np.nan)
    table = np.hstack([np.empty((4, 0)), *(np.array(_load(other))[:, chosen] for other, chosen in references)])
    seen = _Load(*table[:, np.isfinite(table[:3]).all(axis=0)])
    if len(seen.gap_s) < _LEAST_REFERENCES or seen.work[:, 1].max() < _LEAST_SPREAD * seen.work[:, 1].min():
        return unknown
    shares = seen.work / seen.gap_s[:, None]
    costs_s, _ = nnls(shares, np.ones(len(shares)))
    if np.median(abs(shares @ costs_s - 1)) > _MOST_ERROR:
        return unknown
    is_beyond = (np.array(own[1:]) > _MOST_BEYOND * np.fmax.reduce(seen[1:], axis=1)[:, None]).any(axis=0)
    # Larger batches at no more tokens a second may be a full device, unless it has been seen to make more.
    may_be_full = _HEADROOM * _smoothed(own.output_per_s, account) > seen.output_per_s.max()
    is_beyond |= may_be_full & (own.work[:, 1] > seen.work[:, 1].max())
    return np.where(is_beyond, np.nan, ratio(own.gap_s, np.maximum(own.work @ costs_s, seen.gap_s.min())))


def _smoothed(values: Floats, account: Account, over_s: float = _STEADY_OVER_S) -> Floats:
    width = int(np.clip(np.nan_to_num(ratio(over_s, np.median(account.books.length_s)), nan=1), 1, len(values)))
    return ratio(*(np.convolve(part, np.ones(width), "same") for part in (np.nan_to_num(values), np.isfinite(values))))


def _load(account: Account) -> _Load:
    series, books = account.series, account.books
    output = series[Count.OUTPUT_TOKENS]
    counts = [series.computed_tokens, output, books.length_s]
    if not account.source.counts_tokens_live:
        counts = [_smoothed(values, account, _SMOOTHED_OVER_S) for values in counts]
    # Without a count of gaps, theirs is worked out from the number running, which in a small batch is mostly chance.
    is_told = (
        (output >= _LEAST_TOKENS)
        & (books.gap_s > 0)
        & (series.has(Count.GAP_S) | (series[Gauge.RUNNING] >= _LEAST_RUNNING))
    )
    is_told &= ~books.is_unwatched
    prompt_per_s, output_per_s = (ratio(tokens, counts[2]) for tokens in counts[:2])
    return _Load(
        np.where(is_told, books.gap_s, np.nan),
        prompt_per_s,
        output_per_s,
        ratio(series[Gauge.KV_SHARE], series[Gauge.RUNNING]),
    )
