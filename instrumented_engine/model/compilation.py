"""torch.compile for a model's layers, and a watch on whatever compiles after the warm-up."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from instrumented_engine.clock import now_ns
from instrumented_engine.model.self_checks import decoder_layers
from instrumented_engine.records import Pause, Recorder

# Every model of a family shares its layers' code, and past the default of 8 versions Dynamo would give up on it.
_RECOMPILE_LIMIT = 128


def outlast_compiling_threads() -> None:
    """Call on a thread that will stay, before compiling on one that will not.

    Where a CUDA build of torch 2.11 has no GPU, the first thread to trace owns a stand-in for CUDA. Once that
    thread has gone, the next compilation crashes the process.
    """
    with FakeTensorMode():
        pass


def compile_layers(network: Any, check: Callable[[], None], report_failure: Callable[[Exception], None]) -> None:
    """Layer by layer: they share their code, so one compilation serves all, at every batch size.

    Changes nothing if `check` raises. If a later step cannot be compiled, the layers go back to how they were.
    """
    layers, is_serving = decoder_layers(network), False

    def undo() -> None:
        for layer in layers:
            vars(layer).pop("forward", None)

    def run(compiled: Callable[..., Any], stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Only the number of tokens varies. With every other size fixed, the compiler writes better kernels.
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and tensor.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, 1)
        try:
            with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
                return compiled(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:
            if not is_serving:
                raise
            undo()
            report_failure(error)
            return stock(*args, **kwargs)

    try:
        for layer in layers:
            layer.forward = partial(run, torch.compile(layer.forward, dynamic=False), layer.forward)
        check()
    except Exception:
        undo()
        raise
    is_serving = True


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
