"""Choosing the device, and measuring what it has and can do."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, ParamSpec, TypeVar

import torch

from instrumented_engine.cpu_kernels import ops
from instrumented_engine.cpu_kernels.build import library
from instrumented_engine.errors import EngineError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

P = ParamSpec("P")
T = TypeVar("T")


class Peaks(NamedTuple):
    name: str
    flops: float
    bytes_per_s: float

    def describe(self) -> dict[str, str | float]:
        return {
            "tracekit.device.name": self.name,
            "tracekit.device.peak_flops": self.flops,
            "tracekit.device.peak_bytes_per_s": self.bytes_per_s,
        }


def off_thread(work: Callable[P, T]) -> Callable[P, T]:
    """Run set-up work on a thread that then exits.

    OpenMP keeps a team for each thread that has used it, and with more team members than cores
    it stops spinning between operations, which slows every step of the engine thread.
    """

    @functools.wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with ThreadPoolExecutor(max_workers=1) as pool:
            return pool.submit(work, *args, **kwargs).result()

    return run


def using_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton, events and graphs all go by the thread's current device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def count_gpus() -> int:
    return torch.cuda.device_count()


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index or "0").isdecimal()):
        raise EngineError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise EngineError(f"device {name} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        if device.type == "cpu":
            return torch.bfloat16 if cpu_has_bf16() else torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if name not in _DTYPES:
        raise EngineError(f"dtype must be one of auto, {', '.join(_DTYPES)}, not {name!r}")
    return _DTYPES[name]


@functools.cache
def cpu_has_bf16() -> bool:
    """Whether it multiplies in bf16. oneDNN alone also says yes where it only emulates that."""
    try:
        return bool(torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    except (AttributeError, RuntimeError):
        return False


@functools.cache
@off_thread
def measure_peaks(device: torch.device, dtype: torch.dtype) -> Peaks:
    """The best of a few large matrix products, and of a few sums over more memory than any cache."""
    on_gpu = device.type == "cuda"
    # A GPU is done so soon that the wait for one result would hide a tenth of its speed.
    side, repeats = (8192, 10) if on_gpu else (1024, 1)
    # Without bf16 instructions, our kernels multiply in fp32.
    matrix = torch.randn(side, side, device=device).to(dtype if on_gpu or cpu_has_bf16() else torch.float32)
    memory = torch.ones(2**28 if on_gpu else 2**26, device=device)
    products: list[Callable[[], torch.Tensor]] = [lambda: matrix @ matrix]
    if not on_gpu and library(matrix.dtype):  # Ours can be the faster, and no step should seem to beat the peak.
        products.append(functools.partial(ops.linear, matrix, ops.pack_weights(matrix), side))
    return Peaks(
        name=torch.cuda.get_device_name(device) if on_gpu else f"cpu, {torch.get_num_threads()} threads",
        flops=2 * side**3 / min(_best_seconds(product, repeats) for product in products),
        bytes_per_s=memory.nbytes / _best_seconds(memory.sum, repeats),
    )


def _best_seconds(work: Callable[[], torch.Tensor], repeats: int) -> float:
    timings: list[float] = []
    while len(timings) < 2 or (len(timings) < 10 and sum(timings) < 0.2):
        start = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.flatten()[0].item()  # Reading a value waits for a GPU.
        timings.append(time.perf_counter() - start)
    return min(timings) / repeats
