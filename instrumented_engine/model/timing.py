"""Where a step's time went: on the host, or on the device."""

from typing import Protocol

import torch
from torch import Tensor

from instrumented_engine.clock import now_ns
from instrumented_engine.records import StepTimes


class StepTimer(Protocol):
    """Call these in order, once a step."""

    def start(self) -> None: ...

    def forward_issued(self) -> None: ...

    def finish(self, token_ids: Tensor) -> tuple[list[int], StepTimes]:
        """Waits for the tokens. It is the only time in a step that the host waits for the device."""
        ...


class CpuTimer:
    def start(self) -> None:
        self._start_ns = now_ns()

    def forward_issued(self) -> None:
        self._issued_ns = now_ns()

    def finish(self, token_ids: Tensor) -> tuple[list[int], StepTimes]:
        times = StepTimes(device_ns=self._issued_ns - self._start_ns, sample_ns=now_ns() - self._issued_ns)
        return token_ids.tolist(), times


class CudaTimer:
    """The events' interval includes any time that the device spent waiting for launches; `launch_ns` shows that."""

    def __init__(self) -> None:
        self._began, self._ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def start(self) -> None:
        self._began.record()
        self._start_ns = now_ns()

    def forward_issued(self) -> None:
        self._issued_ns = now_ns()

    def finish(self, token_ids: Tensor) -> tuple[list[int], StepTimes]:
        self._ended.record()
        sample_ns = now_ns() - self._issued_ns
        if not len(token_ids):
            self._ended.synchronize()  # Or a chunk's work would be timed in the next step.
        tokens = token_ids.tolist()
        device_ns = round(self._began.elapsed_time(self._ended) * 1e6)
        return tokens, StepTimes(device_ns, sample_ns, launch_ns=self._issued_ns - self._start_ns)
