"""Whether a percentile moved by more than it moves by itself.

Each side is cut into a few consecutive sections. Neighbouring requests share a queue, a batch and the machine's
mood, so only the spread between whole sections shows how far a figure wanders. Changes are taken as ratios.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PERCENTILES = (50, 90, 99)
FALSE_ALARM_SHARE = 0.01
"""In each direction, for all of a comparison's metrics together."""
GROSS_RATIO = 3
"""A change this large need only stand out from the better side's noise."""

# More sections would be shorter than a burst's backlog, and would then understate the noise.
_SECTIONS = 5
# A short run meets just one level of load, so its sections agree whatever that was. The level's luck falls as 1/√n.
_LOAD_LUCK = 2.5
_LEAST_MS = 1e-3


class Latencies(NamedTuple):
    values_ms: NDArray[np.float64]
    owners: NDArray[np.int64]
    """For each value, the place of its request in the order of arrival."""


class Shift(NamedTuple):
    ratio: float
    """After over before."""
    noise_ratio: float
    """The most that chance explains, either way. At least 1."""

    def direction(self, tolerance: float) -> int:
        """1 if it rose by more than both noise and `tolerance`, -1 if it fell so, and else 0."""
        if abs(self.ratio - 1) < tolerance or max(self.ratio, 1 / self.ratio) <= self.noise_ratio:
            return 0
        return 1 if self.ratio > 1 else -1


def shifts(before: Latencies, after: Latencies, *, is_paired: bool, num_metrics: int) -> list[Shift | None]:
    """One for each percentile. None if a side has too few requests to cut up."""
    from scipy.special import stdtrit  # It is slow to import.

    numbers = np.array([len(np.unique(side.owners)) for side in (before, after)])
    if numbers.min() < _SECTIONS:
        return [None] * len(PERCENTILES)
    old, new = _log_sections(before), _log_sections(after)
    change = _log_percentiles(after.values_ms) - _log_percentiles(before.values_ms)
    old_variance, new_variance = (side.var(axis=0, ddof=1) / _SECTIONS + 1e-18 for side in (old, new))
    level = 1 - FALSE_ALARM_SHARE / num_metrics
    if is_paired:
        noise = stdtrit(_SECTIONS - 1, level) * (new - old).std(axis=0, ddof=1) / np.sqrt(_SECTIONS)
    else:
        freedom = (_SECTIONS - 1) * (old_variance + new_variance) ** 2 / (old_variance**2 + new_variance**2)
        noise = stdtrit(freedom, level) * np.sqrt(old_variance + new_variance)
        noise = np.maximum(noise, _LOAD_LUCK * np.sqrt((1 / numbers).sum()))
    # An incident makes its own side look noisy, and would hide behind that.
    calm_noise = stdtrit(_SECTIONS - 1, level) * np.sqrt(2 * np.where(change > 0, old_variance, new_variance))
    noise = np.minimum(noise, np.maximum(calm_noise, np.log(GROSS_RATIO)))
    return [Shift(*pair) for pair in zip(np.exp(change).tolist(), np.exp(noise).tolist(), strict=True)]


def _log_sections(side: Latencies) -> NDArray[np.float64]:
    """[sections, percentiles]"""
    requests, ranks = np.unique(side.owners, return_inverse=True)
    sections = ranks * _SECTIONS // len(requests)
    return np.array([_log_percentiles(side.values_ms[sections == number]) for number in range(_SECTIONS)])


def _log_percentiles(values_ms: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.log(np.maximum(np.percentile(values_ms, PERCENTILES), _LEAST_MS))
