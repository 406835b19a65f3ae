"""torch.compile for a model's layers, and a watch on whatever compiles after the warm-up."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from instrumented_engine.clock import now_ns
from instrumented_engine.errors import EngineError
from instrumented_engine.records import Pause, Recorder


def compile_layers(network: Any) -> None:
    """Layer by layer: they share their code, so one compilation serves all, at every batch size."""
    layers = [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]
    if len(layers) != network.config.get_text_config().num_hidden_layers:
        raise EngineError(
            f"{type(network).__name__} cannot be compiled: its layers are not transformers' standard ones"
        )
    for layer in layers:
        layer.forward = torch.compile(layer.forward, dynamic=True)


@contextmanager
def watching_compilers(record: Recorder) -> Iterator[None]:
    """Records a pause whenever Triton or torch.compile compiles on this thread."""
    thread, starts_ns = threading.get_ident(), []

    def begin(*_: object, **__: object) -> None:
        if threading.get_ident() == thread:
            starts_ns.append(now_ns())

    def end(*_: object, **__: object) -> None:
        if threading.get_ident() == thread and starts_ns:
            record(Pause(starts_ns.pop(), now_ns(), "compile"))

    with _dynamo_hooks(begin, end), _triton_hooks(begin, end):
        yield


@contextmanager
def _dynamo_hooks(begin: Any, end: Any) -> Iterator[None]:
    callbacks = torch._dynamo.callback.callback_handler
    callbacks.register_start_callback(begin)
    callbacks.register_end_callback(end)
    try:
        yield
    finally:
        with suppress(ValueError):  # A reset of the compiler has removed them already.
            callbacks.remove_start_callback(begin)
            callbacks.remove_end_callback(end)


@contextmanager
def _triton_hooks(begin: Any, end: Any) -> Iterator[None]:
    """Triton has room for one pair of hooks. A host program's are left in place."""
    runtime = sys.modules["triton"].knobs.runtime if "triton" in sys.modules else None
    if runtime is None or runtime.jit_cache_hook or runtime.jit_post_compile_hook:
        yield
        return
    runtime.jit_cache_hook, runtime.jit_post_compile_hook = begin, end
    try:
        yield
    finally:
        runtime.jit_cache_hook = runtime.jit_post_compile_hook = None
