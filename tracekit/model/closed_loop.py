"""Whether a load came from a fixed number of clients, each of which sent its next request when its last one ended."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MIN_FOLLOW_UPS = 5
# A client's turn-around, as a share of a request's time.
_MOST_LAG_SHARE = 0.05


class ClosedLoop(NamedTuple):
    clients: int
    lag_ns: int
    """From one request's end to the next one's start."""


def find_closed_loop(starts_ns: Sequence[int], ends_ns: Sequence[int]) -> ClosedLoop | None:
    """With C clients, the k-th end is followed at once by arrival number k + C."""
    origin_ns = min(starts_ns)
    starts, ends = (np.array([ns - origin_ns for ns in times], dtype=np.float64) for times in (starts_ns, ends_ns))
    lifetime_ns = np.median(ends - starts)
    starts.sort()
    ends.sort()
    clients = int((np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right")).max())
    if clients < 1 or len(starts) - clients < max(_MIN_FOLLOW_UPS, clients / 2):
        return None
    low_ns, lag_ns, high_ns = np.quantile(starts[clients:] - ends[:-clients], [0.1, 0.5, 0.9])
    gaps_ns = np.diff(starts[clients:])
    # Evenly timed arrivals at a steady engine also fall just after ends, but they keep their own rhythm.
    follows_ends = high_ns < 0.1 * gaps_ns.mean() or high_ns - low_ns < 3 * gaps_ns.std()
    return ClosedLoop(clients, round(lag_ns)) if high_ns <= _MOST_LAG_SHARE * lifetime_ns and follows_ends else None
