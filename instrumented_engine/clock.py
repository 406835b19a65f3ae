"""The one clock that every span is read from."""

import time
from collections.abc import Callable

Clock = Callable[[], int]

# Anchored once, so that a change to the wall clock cannot reorder spans.
_anchor_ns = time.time_ns() - time.perf_counter_ns()


def now_ns() -> int:
    """Monotonic nanoseconds, counted from the Unix epoch."""
    return _anchor_ns + time.perf_counter_ns()


def anchor_ns() -> int:
    return _anchor_ns


def use_anchor(other_ns: int) -> None:
    """Makes this clock agree exactly with that of another process on the same machine."""
    global _anchor_ns
    _anchor_ns = other_ns
