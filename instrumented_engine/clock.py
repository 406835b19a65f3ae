"""The one clock that every span is read from."""

import time
from collections.abc import Callable

Clock = Callable[[], int]

# Anchored once, so that a change to the wall clock cannot reorder spans.
_EPOCH_OFFSET_NS = time.time_ns() - time.perf_counter_ns()


def now_ns() -> int:
    """Monotonic nanoseconds, counted from the Unix epoch."""
    return _EPOCH_OFFSET_NS + time.perf_counter_ns()
