"""Where a CPU step's time goes, beside the least that its arithmetic or its reading would take."""

import random
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import typer

import instrumented_engine as ie
from benchmarks.models import model_or_its_shape
from benchmarks.reporting import describe_machine, markdown_table
from instrumented_engine.clock import now_ns
from instrumented_engine.config import DEFAULT_MODEL
from instrumented_engine.cpu_kernels.build import library
from instrumented_engine.loop import EngineLoop
from instrumented_engine.model.device import measure_peaks
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence

_KERNELS = {"linear": "matrix products", "paged_attention": "attention"} | dict.fromkeys(
    ("rms_norm", "gated_silu", "rotate", "scatter"), "other kernels"
)
_PARTS = list(dict.fromkeys(_KERNELS.values()))
_DECODE_STEPS = 30


def main(model: str = DEFAULT_MODEL) -> None:
    loaded = ie.load_model(model_or_its_shape(model), device="cpu")
    peaks = measure_peaks(loaded.device, loaded.dtype)
    kernel_s = _time_kernels(library(loaded.dtype))
    limits = loaded.limits(ie.EngineConfig(num_blocks=1024))
    executor = ModelExecutor(loaded, limits)
    body = []

    def measure(name: str, loop: EngineLoop, num_steps: int, tokens: int, sampled: int, kv_tokens: int) -> None:
        kernel_s.clear()
        start_s = time.perf_counter()
        for _ in range(num_steps):
            loop.step()
        total_s = time.perf_counter() - start_s
        flop = 2 * (loaded.num_layer_parameters * tokens + loaded.num_head_parameters * sampled)
        read_bytes = loaded.weight_bytes + loaded.kv_bytes_per_token * kv_tokens
        floor_s = max(flop / peaks.flops, read_bytes / peaks.bytes_per_s)
        parts_s = [total_s, *(kernel_s[part] for part in _PARTS), total_s - sum(kernel_s.values())]
        ratio = f"{total_s / num_steps / floor_s:.2f}"
        body.append([name, *(f"{1e3 * s / num_steps:.1f}" for s in parts_s), f"{1e3 * floor_s:.1f}", ratio])

    for num_seqs, length in ((1, 512), (32, 256)):
        loop = EngineLoop(Scheduler(limits), executor, now_ns, None)
        for key in range(num_seqs):
            loop.scheduler.add(Sequence(key, random.choices(range(20_000), k=length), ie.SamplingParams()))
        if num_seqs == 1:
            measure(f"Prefill {length} tokens", loop, 1, length, 1, length)
        while loop.scheduler.waiting or loop.scheduler.running[-1].kind != "decode":
            loop.step()
        kv_tokens = sum(len(seq.token_ids) + _DECODE_STEPS // 2 for seq in loop.scheduler.running)
        measure(f"Decode {num_seqs} after {length}", loop, _DECODE_STEPS, num_seqs, num_seqs, kv_tokens)
    print(f"{describe_machine()}; peaks of {peaks.flops / 1e9:.0f} GFLOP/s and {peaks.bytes_per_s / 1e9:.0f} GB/s\n")
    print(markdown_table(["ms a step", "all", *_PARTS, "Python and torch", "floor", "all / floor"], body))


def _time_kernels(kernels: Any) -> dict[str, float]:
    seconds: Any = Counter()

    def timed(part: str, kernel: Callable[..., None]) -> Callable[..., None]:
        def run(*arguments: float) -> None:
            start_s = time.perf_counter()
            kernel(*arguments)
            seconds[part] += time.perf_counter() - start_s

        return run

    for name, part in _KERNELS.items() if kernels else ():
        setattr(kernels, name, timed(part, getattr(kernels, name)))
    return seconds  # type: ignore[no-any-return]


if __name__ == "__main__":
    typer.run(main)
