"""Run as a program: Triton's real compiler behind a driver with no device. Prints what it compiled, as JSON.

Kernels are specialised on the arguments that the engine really passes, and built to machine code. None is launched.
"""

import dataclasses
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import instrumented_engine as ie
from instrumented_engine.attention.batch import Batch, Segment
from instrumented_engine.attention.interface import LayerOptions
from instrumented_engine.attention.triton_kernel import TritonAttention, paged_attention

compiled = []


def use_architecture(architecture):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    run = paged_attention.run

    def compile_only(output, *arguments, warmup, **options):
        compiled.append(run(output, *arguments, warmup=True, **options))
        output.zero_()

    paged_attention.run = compile_only


def every_variant():
    cases = [
        (torch.bfloat16, 128, LayerOptions(0.1)),
        (torch.float16, 256, LayerOptions(0.1, window=100, softcap=30.0)),
        (torch.float32, 80, LayerOptions(0.1)),
    ]
    for dtype, dim, options in cases:
        cache = torch.zeros(2, 8, 16, dim, dtype=dtype)
        for lengths in ([20, 1], [1], [1] * 40):
            batch = Batch.build([Segment(0, [0] * n, [0, 1]) for n in lengths], 16, torch.device("cpu"))
            TritonAttention(batch, 16).attend(torch.zeros(sum(lengths), 24, dim, dtype=dtype), cache, cache, options)
    return [
        {"architecture": kernel.metadata.target.arch, "shared_bytes": kernel.metadata.shared}
        | {"cubin_bytes": len(kernel.asm["cubin"]), "tensor_cores": "mma" in kernel.asm["ptx"]}
        for kernel in set(compiled)
    ]


def serve_twice(path):
    """As it is, and then having forgotten its warm-up."""
    model = ie.load_model("tiny-random", device="cpu", dtype="float16", fast_paths=False)
    model = dataclasses.replace(model, attention=TritonAttention)
    with ie.Engine(model, ie.EngineConfig(num_blocks=200, token_budget=33), trace=ie.TraceConfig(path)) as engine:
        engine.generate([[1] * length for length in range(1, 40, 2)], ie.SamplingParams(max_tokens=20))
        forgot_ns = engine.now_ns()
        paged_attention.device_caches.clear()
        engine.submit([1, 2]).result()
    return {"forgot_ns": forgot_ns}


if __name__ == "__main__":
    use_architecture(int(sys.argv[1]))
    print(json.dumps(serve_twice(sys.argv[2]) if sys.argv[2:] else every_variant()))
