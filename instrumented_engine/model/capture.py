"""Captures a step's work once, to do it again without running the model's Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from instrumented_engine.cpu_kernels.build import observing_calls

Work = Callable[[], object]
Capture = Callable[[Work], Work]
"""Returns a function that does the same work again, on the same memory."""

_ALLOCATIONS = {torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty}
_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}


class CannotCapture(Exception):
    """What the model does depends on the values that it computes."""


def cuda_capture() -> Capture:
    """Captures into CUDA graphs that share one pool of memory."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(work: Work) -> Work:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # Compiles kernels and makes cuBLAS's workspace, neither of which can be captured.
            with _Repeatable():  # Finding out during the capture would leave CUDA unusable.
                work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            work()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay

    return capture


def cpu_capture(work: Work) -> Work:
    """The CPU's counterpart of a CUDA graph: a flat list of the kernels and operators that ran."""
    tape = _Tape()
    with tape, observing_calls(tape.calls.append):
        work()
    return tape.replay


class _Repeatable(TorchDispatchMode):
    """Raises `CannotCapture` at any operator on this thread that shows Python a value or changes its device."""

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        outputs = _outputs(result)
        devices = {item.device for item in (*args, *outputs) if isinstance(item, Tensor) and item.dim()}
        gives_tensors = all(isinstance(output, Tensor) or output is None for output in outputs)
        if len(devices) > 1 or not gives_tensors or not _is_repeatable(operator, args):
            raise CannotCapture(f"the model calls {operator} during a step")
        return result


class _Tape(_Repeatable):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Work] = []
        self._kept: list[object] = []  # The kernels' calls hold bare addresses into these.

    def replay(self) -> None:
        for call in self.calls:
            call()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(operator, _, args, kwargs)
        call = partial(operator, *args, **kwargs or {})
        outputs = _outputs(result)
        self._kept.append(result)
        is_view = bool(args) and isinstance(args[0], Tensor) and _address(args[0]) == _address(outputs[0])
        if operator._schema.is_mutable:
            self.calls.append(call)
        elif not is_view and operator.overloadpacket not in _ALLOCATIONS:
            self.calls.append(partial(_compute_into, outputs, call))
        return result


def _outputs(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def _is_repeatable(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:  # Its shape depends on values only under a mask.
        return all(index is None or index.dtype == torch.int64 for index in args[1])
    return not _UNREPEATABLE & set(operator.tags)


def _compute_into(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    for output, fresh in zip(outputs, _outputs(call()), strict=True):
        output.copy_(fresh)


def _address(tensor: Tensor) -> int | None:
    return None if tensor.is_mkldnn else tensor.untyped_storage().data_ptr()
