"""What is done to a loaded network to make it fast on each kind of device. Each change is checked, or undone."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from instrumented_engine.attention.choice import c_kernel, triton_kernel
from instrumented_engine.attention.interface import Backend
from instrumented_engine.attention.kv_cache import LayerShape
from instrumented_engine.attention.sdpa import SdpaAttention
from instrumented_engine.cpu_kernels.build import build_once
from instrumented_engine.errors import Unavailable
from instrumented_engine.model.capture import CudaCapture, cpu_capture
from instrumented_engine.model.compilation import compile_layers
from instrumented_engine.model.fast_paths import FastPaths
from instrumented_engine.model.fusion import fuse_modules, is_wholly_fused
from instrumented_engine.model.graphs import GraphSizes
from instrumented_engine.model.merging import merge_projections
from instrumented_engine.model.packed_linear import pack_linear_layers
from instrumented_engine.model.self_checks import LayerCheck
from instrumented_engine.model.support import Anatomy

CUDA_GRAPHS = GraphSizes(
    CudaCapture,
    decode_tokens=(1, 2, 4, *range(8, 64, 8), *range(64, 513, 16)),
    # Past 256 tokens, padding is real work, so it is held to a sixteenth. Past 4,096, launching hides behind the work.
    prompt_tokens=(*range(16, 512, 16), *range(512, 1024, 32), *range(1024, 2048, 64), *range(2048, 4097, 128)),
)
# Here all padding is real work, and in a larger step Python's share is small.
_CPU_GRAPHS = GraphSizes(lambda: cpu_capture, decode_tokens=(*range(1, 8), *range(8, 17, 2)), prompt_tokens=())


class Tuning(NamedTuple):
    """What is left for each engine to check and set up, since it depends on the engine's settings."""

    attention: type[Backend] = SdpaAttention
    graphs: GraphSizes | None = None


Tune = Callable[[Any, Anatomy, FastPaths], Tuning]


def choose_tune(device: torch.device, *, fast_paths: bool, compile: bool) -> Tune:
    if not fast_paths:
        return _only_compile if compile else lambda *_: Tuning()
    return tune_for_cuda if device.type == "cuda" else partial(_tune_for_cpu, compile=compile)


def tune_for_cuda(network: Any, anatomy: Anatomy, paths: FastPaths) -> Tuning:
    plain = cache(lambda: LayerCheck(network, anatomy.max_context_tokens))
    with paths.trying("merged_projections"):
        merge_projections(network, plain())
    with paths.trying("compiled_layers"):
        compile_layers(network, plain(), partial(paths.give_up, "compiled_layers"))
    return Tuning(_attention(triton_kernel, anatomy.layers, network.device, paths), CUDA_GRAPHS)


def _tune_for_cpu(network: Any, anatomy: Anatomy, paths: FastPaths, *, compile: bool) -> Tuning:
    built = build_once(network.dtype)
    if isinstance(built, str):
        paths.give_up("cpu_kernels", Unavailable(built))
    elif not compile:  # The compiler fuses for itself.
        with paths.trying("fused_modules"):
            fuse_modules(network, network.dtype)
    with paths.trying("packed_weights"):
        pack_linear_layers(network)
    if compile:
        _only_compile(network, anatomy, paths)
    if isinstance(built, str):
        return Tuning()
    # The recorder cannot see into compiled code or a library's own kernels, so it is trusted only with our modules.
    graphs = _CPU_GRAPHS if is_wholly_fused(network) else None
    return Tuning(_attention(c_kernel, anatomy.layers, network.device, paths), graphs)


def _only_compile(network: Any, anatomy: Anatomy, paths: FastPaths) -> Tuning:
    with paths.trying("compiled_layers"):
        check = LayerCheck(network, anatomy.max_context_tokens)
        compile_layers(network, check, partial(paths.give_up, "compiled_layers"))
    return Tuning()


def _attention(
    choose: Callable[[list[LayerShape], torch.device], type[Backend]],
    layers: list[LayerShape],
    device: torch.device,
    paths: FastPaths,
) -> type[Backend]:
    with paths.trying("attention_kernel"):
        return choose(layers, device)
    return SdpaAttention
