"""Captures a step's work once, to do it again without running the model's Python."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from instrumented_engine.cpu_kernels.build import observing_calls
from instrumented_engine.model.repeatable import Work, check_call, outputs_of, require_no_wait, require_repeatable

Capture = Callable[[Work], Work]
"""Returns a function that does the same work again, on the same memory."""

_ALLOCATIONS = {torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty}


class CudaCapture:
    """Captures one model's steps into CUDA graphs that share a pool of memory."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._is_vetted = False

    def __call__(self, work: Work) -> Work:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                work()  # Compiles kernels and makes cuBLAS's workspace, neither of which can be captured.
                if not self._is_vetted:  # A capture that fails is much harder to recover from.
                    require_repeatable(work)
                    require_no_wait(work)
                    self._is_vetted = True
                self._stream.synchronize()
                return self._capture(work).replay
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, work: Work) -> torch.cuda.CUDAGraph:
        """Not through `torch.cuda.graph`, which empties the allocator's cache each time and does not unwind."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
            graph.capture_end()
        except Exception:
            self._unwind(graph)
            raise
        return graph

    def _unwind(self, graph: torch.cuda.CUDAGraph) -> None:
        """Once CUDA has refused a capture, torch's allocator and random generator both believe that it goes on."""
        with suppress(RuntimeError):
            graph.capture_end()
            return
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), self._pool)
        with suppress(RuntimeError):  # Only a capture that ends well sets the generator right.
            trivial, number = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
            trivial.capture_begin(capture_error_mode="thread_local")
            number.add_(1)
            trivial.capture_end()


def cpu_capture(work: Work) -> Work:
    """The CPU's counterpart of a CUDA graph: a flat list of the kernels and operators that ran."""
    tape = _Tape()
    with tape, observing_calls(tape.calls.append):
        work()
    return tape.replay


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Work] = []
        self._kept: list[object] = []  # The kernels' calls hold bare addresses into these.

    def replay(self) -> None:
        for call in self.calls:
            call()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(operator, *args, **kwargs or {})
        result = call()
        check_call(operator, args, result)
        outputs = outputs_of(result)
        self._kept.append(result)
        is_view = bool(args) and isinstance(args[0], Tensor) and _address(args[0]) == _address(outputs[0])
        if operator._schema.is_mutable:
            self.calls.append(call)
        elif not is_view and operator.overloadpacket not in _ALLOCATIONS:
            self.calls.append(partial(_compute_into, outputs, call))
        return result


def _compute_into(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    for output, fresh in zip(outputs, outputs_of(call()), strict=True):
        output.copy_(fresh)


def _address(tensor: Tensor) -> int | None:
    return None if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()
