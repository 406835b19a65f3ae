"""Whether the same work took longer: an interval's mean gap, against those of intervals that did at least as much."""

from collections.abc import Sequence

import numpy as np

from tracekit.diagnosis.series.fleet import Account
from tracekit.model.series import Count, Gauge, Mask, ratio
from tracekit.model.step_cost import Floats

_LEAST_REFERENCES, _MOST_REFERENCES = 3, 400
# Of a reference's tokens a second, and of the KV that each of its requests holds.
_AS_BUSY, _AS_LONG = 1.0, 0.67
_LEAST_TOKENS = 200
# Where tokens are counted only as requests end, a short interval's rates are chance.
_SMOOTHED_OVER_S = 30


def slowdowns(account: Account, references: Sequence[tuple[Account, Mask]]) -> Floats:
    """For each interval. NaN where too few of the references were as busy."""
    own, unknown = _loads(account), np.full(len(account.series), np.nan)
    others = np.vstack([np.empty((0, 4)), *(_loads(other)[chosen] for other, chosen in references)])
    others = others[np.isfinite(others[:, :3]).all(axis=1)]
    if len(others) < _LEAST_REFERENCES:
        return unknown
    others = others[np.linspace(0, len(others) - 1, min(len(others), _MOST_REFERENCES)).astype(int)]
    others = others[np.argsort(others[:, 0])]
    is_as_busy = (others[None, :, 1:3] >= _AS_BUSY * own[:, None, 1:3]).all(axis=2)
    so_far = (is_as_busy & ~(others[None, :, 3] < _AS_LONG * own[:, None, 3])).cumsum(axis=1)
    median_gap_s = others[(so_far > so_far[:, -1:] // 2).argmax(axis=1), 0]
    return np.where(so_far[:, -1] >= _LEAST_REFERENCES, own[:, 0] / median_gap_s, unknown)


def _loads(account: Account) -> Floats:
    """A row for each interval: its mean gap, its prompt and output tokens a second, and the KV of each request."""
    series, books = account.series, account.books
    output = series[Count.OUTPUT_TOKENS]
    counts = [series.computed_tokens, output, books.length_s]
    if not account.source.counts_tokens_live:
        width = int(np.clip(np.nan_to_num(ratio(_SMOOTHED_OVER_S, np.median(books.length_s)), nan=1), 1, len(series)))
        counts = [np.convolve(values, np.ones(width), "same") for values in counts]
    gap_s = np.where(output >= _LEAST_TOKENS, books.gap_s, np.nan)
    held = ratio(series[Gauge.KV_SHARE], series[Gauge.RUNNING])
    return np.column_stack([gap_s, ratio(counts[0], counts[2]), ratio(counts[1], counts[2]), held])
