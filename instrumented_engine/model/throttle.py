"""Holds the forward pass to a share of a core, to stand for a slower device in a drill."""

import math
import os
import time

from instrumented_engine.errors import EngineError
from instrumented_engine.model.timing import CpuTimer

SHARE_VARIABLE = "TRACEKIT_CPU_SHARE"
_LEAST_SHARE = 0.01


class ThrottledTimer(CpuTimer):
    """It goes by CPU time, so that waiting for a core comes out of the sleep, and busy neighbours change nothing."""

    def __init__(self, share: float) -> None:
        self._share = share

    def start(self) -> None:
        super().start()
        self._began_s, self._began_cpu_s = time.perf_counter(), time.thread_time()

    def forward_issued(self) -> None:
        due_s = self._began_s + (time.thread_time() - self._began_cpu_s) / self._share
        time.sleep(max(due_s - time.perf_counter(), 0))
        super().forward_issued()


def cpu_timer() -> CpuTimer:
    text = os.environ.get(SHARE_VARIABLE)
    if not text:
        return CpuTimer()
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not _LEAST_SHARE <= share <= 1:
        raise EngineError(f"{SHARE_VARIABLE} must be a number from {_LEAST_SHARE} to 1, not {text!r}")
    return ThrottledTimer(share)
