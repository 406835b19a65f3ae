"""The CUDA path on a CPU: the same merging, compiling, padding and guard, with Triton's interpreter for the GPU."""

import dataclasses
import functools
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from instrumented_engine.model.capture import Capture
from instrumented_engine.model.compilation import outlast_compiling_threads
from instrumented_engine.model.graphs import GraphSizes
from instrumented_engine.model.loading import Model, prepare_model
from instrumented_engine.model.repeatable import Work, require_repeatable
from instrumented_engine.model.tuning import tune_for_cuda


def _new_capture() -> Capture:
    """A replay calls the model again on the very buffers that it was captured with, so stale ones would show."""

    def capture(work: Work) -> Work:
        require_repeatable(work)
        return work

    return capture


GRAPHS = GraphSizes(_new_capture, decode_tokens=(1, 4, 8), prompt_tokens=(8, 32))


def prepare_as_for_cuda(name: str, network: Any, tokenizer: Any, device: torch.device) -> Model:
    if device.type == "cuda":
        return prepare_model(name, network, tokenizer, device=device, tune=tune_for_cuda)
    mend_interpreter()
    outlast_compiling_threads()
    model = prepare_model(name, network, tokenizer, device=device, tune=tune_for_cuda)
    return dataclasses.replace(model, graphs=GRAPHS)


@functools.cache
def mend_interpreter() -> None:
    """Makes it more like a GPU, and twice as fast. `TRITON_INTERPRET=1` must be set before Triton is imported."""
    from triton.runtime import interpreter

    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched_modules: set[str] = set()

    def launch_unseen(*args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()
        with _disable_current_modes():  # Its copies of the arguments are not the model's doing.
            return launch(*args, **kwargs)

    def patch_once_a_launch(function: Any) -> Any:
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        scope = patch_language(function)
        # Triton 3.6 calls `int` on an array for a loop's bound, which NumPy 2.4 refuses.
        scope.set_attr(interpreter.tl.tensor, "__index__", lambda self: self.handle.data.item())
        return scope

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_unseen, patch_once_a_launch
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
