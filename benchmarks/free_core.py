"""Waits until nobody else is using the core. On a shared host, a neighbour's thread can halve its arithmetic."""

import os
import statistics
import time
from itertools import cycle

import torch

_SIDE = 128  # Small enough for the core's own cache, so that only arithmetic is timed.
_PRODUCTS = 31
_SURVEY_S = 10
_MOST_SLOWNESS = 1.15
_PATIENCE_S = 60


class FreeCore:
    """Judges by a fixed probe, and never by the work that is to be measured."""

    def __init__(self) -> None:
        self._matrix = torch.ones(_SIDE, _SIDE)
        self._cores = cycle(sorted(os.sched_getaffinity(0)))
        probes_ns, end_s = [], time.monotonic() + _SURVEY_S
        while time.monotonic() < end_s:
            self._move()
            probes_ns.append(self._probe_ns())
        self._limit_ns = _MOST_SLOWNESS * statistics.quantiles(probes_ns, n=100)[0]

    def wait(self) -> None:
        """Tries each core in turn. It gives up after a while, in case the survey met a pace that never comes back."""
        start_s = time.monotonic()
        while (probe_ns := self._probe_ns()) > self._limit_ns:
            if time.monotonic() - start_s > _PATIENCE_S:
                self._limit_ns = probe_ns
            self._move()

    def _move(self) -> None:
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {next(self._cores)})
        os.sched_setaffinity(0, allowed)  # It stays there, and later threads and workers inherit no pin.

    def _probe_ns(self) -> float:
        times_ns = []
        for _ in range(_PRODUCTS):
            start_ns = time.perf_counter_ns()
            self._matrix @ self._matrix
            times_ns.append(time.perf_counter_ns() - start_ns)
        return statistics.quantiles(times_ns, n=4)[-1]
