"""Whether a step could be captured: it must do the same whatever its values, and never wait for the device."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from instrumented_engine.errors import Unavailable

Work = Callable[[], object]

aten = torch.ops.aten

_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}
_GROUPED_MM_GENERATIONS = (9, 10)
_WAIT_WARNING = "called a synchronizing CUDA operation"


def require_repeatable(work: Work) -> None:
    """Runs `work`, and raises `Unavailable` at the first operator that a replay would get wrong."""
    # Dynamo skips for good whatever code it first meets under a dispatch mode.
    with torch.compiler.set_stance("force_eager"), _Guard():
        work()


def require_no_wait(work: Work) -> None:
    """Catches what no list of operators can: a kernel, compiled or not, that waits for the GPU inside itself."""
    thread, waits, mode = threading.get_ident(), [], torch.cuda.get_sync_debug_mode()
    # The mode holds for every thread, so it must not be "error", which would stop another engine.
    with warnings.catch_warnings():
        warnings.filterwarnings("always", _WAIT_WARNING)
        warnings.showwarning = lambda message, *_: waits.append((threading.get_ident(), _WAIT_WARNING in str(message)))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if (thread, True) in waits:
        raise Unavailable("the model waits for the GPU during a step")


def check_call(operator: Any, args: Any, result: Any) -> None:
    outputs = outputs_of(result)
    devices = {item.device for item in (*args, *outputs) if isinstance(item, Tensor) and item.dim()}
    gives_tensors = all(isinstance(output, Tensor) or output is None for output in outputs)
    if len(devices) > 1 or not gives_tensors or not _is_repeatable(operator, args):
        raise Unavailable(f"the model calls {operator} during a step")


def outputs_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (list, tuple)) else [result]


def groups_on_device(capability: tuple[int, int] | None, dtype: torch.dtype) -> bool:
    """Whether a mixture's experts are one kernel. Otherwise torch copies their offsets to the host, and loops."""
    return capability is not None and capability[0] in _GROUPED_MM_GENERATIONS and dtype == torch.bfloat16


class _Guard(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Judged by its parts: dropout, for one, is marked as random, and outside training does nothing.
        with self:
            result = operator.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = operator(*args, **kwargs or {})
            check_call(operator, args, result)
        return result


def _is_repeatable(operator: Any, args: Any) -> bool:
    if operator.overloadpacket in _INDEXING:  # A mask is first counted, on the host.
        return all(index is None or index.dtype in (torch.int64, torch.int32) for index in args[1])
    if operator.overloadpacket is aten._grouped_mm:
        return groups_on_device(_capability(args[0].device), args[0].dtype)
    if operator.overloadpacket is aten.lift_fresh:  # `torch.tensor(...)`, which copies from the host unseen.
        return bool(args[0].device.type == "cpu")
    return not _UNREPEATABLE & set(operator.tags)


def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
