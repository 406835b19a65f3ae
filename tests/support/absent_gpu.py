"""Run as a program: Triton's real compiler behind a driver with no device. Prints what it compiled, as JSON.

Kernels are specialised on the arguments that the engine really passes, and built to machine code. None is launched.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton

import instrumented_engine as ie
from benchmarks.inductor_for_cuda import pretend_driver
from instrumented_engine.attention import triton_kernels
from instrumented_engine.attention.batch import Members, Segment
from instrumented_engine.attention.encoder import BatchEncoder
from instrumented_engine.attention.interface import LayerOptions
from instrumented_engine.attention.kv_cache import KVCache, LayerShape
from instrumented_engine.attention.triton_attention import TritonAttention
from instrumented_engine.model import self_checks

KERNELS = (triton_kernels.store_kv, triton_kernels.attend_piece, triton_kernels.merge_splits)
# Each rule for the size of a tile, at its largest head.
VARIANTS = [
    (torch.bfloat16, LayerShape(32, 8, 128), LayerOptions(0.1)),
    (torch.bfloat16, LayerShape(9, 3, 64), LayerOptions(0.1)),
    (torch.bfloat16, LayerShape(28, 4, 128), LayerOptions(0.1, window=100, softcap=30.0)),
    (torch.float16, LayerShape(16, 8, 256), LayerOptions(0.1, window=100, softcap=30.0)),
    (torch.float32, LayerShape(9, 3, 64), LayerOptions(0.1)),
    (torch.float32, LayerShape(8, 1, 256), LayerOptions(0.1, softcap=30.0)),
]

compiled = []


def launch_nothing():
    for kernel in KERNELS:

        def compile_only(output, *arguments, warmup, run=kernel.run, **options):
            compiled.append(run(output, *arguments, warmup=True, **options))
            output.zero_()

        kernel.run = compile_only


def resources(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    usage = {name: int(number) for name, number in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", report)}
    return {"registers": usage["REG"], "spilled_bytes": usage["STACK"] + usage["LOCAL"]}


def every_variant(variants=VARIANTS):
    for dtype, layer, options in variants:
        compiled.clear()
        encoder = BatchEncoder(KVCache([layer], 2, 16, dtype, torch.device("cpu")), TritonAttention, 40, 2)
        for lengths in ([20, 1], [1], [1] * 40, [3]):
            heads = torch.zeros(sum(lengths), layer.num_heads + 2 * layer.num_kv_heads, layer.head_dim, dtype=dtype)
            batch = encoder.build(Members.of(*(Segment(0, [0] * length, [0, 1]) for length in lengths)))
            encoder.attention(batch)(0, *heads.split([layer.num_heads, *[layer.num_kv_heads] * 2], 1), options)
        for kernel in dict.fromkeys(compiled):
            yield {
                "name": kernel.name,
                "dtype": str(dtype),
                "layer": layer,
                "architecture": kernel.metadata.target.arch,
                "shared_bytes": kernel.metadata.shared,
                "tensor_cores": "mma" in kernel.asm["ptx"],
                **resources(kernel.asm["cubin"]),
            }


def serve_twice(path):
    """As it is, and then having forgotten its warm-up."""
    self_checks.require_agreement = lambda *_: None  # Kernels that never run cannot agree.
    model = ie.load_model("tiny-random", device="cpu", dtype="float16", fast_paths=False)
    model = dataclasses.replace(model, attention=TritonAttention)
    with ie.Engine(model, ie.EngineConfig(num_blocks=200, token_budget=33), trace=ie.TraceConfig(path)) as engine:
        engine.generate([[1] * length for length in range(1, 40, 2)], ie.SamplingParams(max_tokens=20))
        forgot_ns = engine.now_ns()
        triton_kernels.attend_piece.device_caches.clear()
        engine.submit([1, 2]).result()
    return {"forgot_ns": forgot_ns}


if __name__ == "__main__":
    trace_path, *architectures = sys.argv[1:]
    launch_nothing()
    pretend_driver(int(architectures[0]))
    results = serve_twice(trace_path)
    for architecture in architectures:
        pretend_driver(int(architecture))
        results[architecture] = list(every_variant())
    print(json.dumps(results))
