"""Compiles the C files beside this one for the processor at hand, and loads them."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from instrumented_engine.errors import first_line

_FLAGS = ("-O2", "-ftree-vectorize", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")
_DEFINES = {torch.float32: (), torch.bfloat16: ("-DBF16",)}
# A letter an argument: pointer, integer or float.
_SIGNATURES = {
    "linear": "pppiii",
    "rms_norm": "pppiif",
    "gated_silu": "ppii",
    "rotate": "pppiiii",
    "scatter": "pppppiiiii",
    "paged_attention": "ppppiiiiiiffppppi",
}
_C_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}

Observer = Callable[[Callable[[], object]], None]

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """None if the kernels are not written for this type, or cannot be built here."""
    built = build_once(dtype)
    return None if isinstance(built, str) else built


@functools.cache
def build_once(dtype: torch.dtype) -> ctypes.CDLL | str:
    """The library, or why there is none."""
    if dtype not in _DEFINES:
        return f"they are not written for {dtype}"
    try:
        return compile_library(*_DEFINES[dtype])
    except OSError as error:
        return f"they need gcc with OpenMP ({first_line(error)})"


def kernels(dtype: torch.dtype) -> Any:
    """For code that is only reached once `library` is known to be there."""
    observe = _observer.get()
    return library(dtype) if observe is None else _Observed(library(dtype), observe)


@contextmanager
def observing_calls(observe: Observer) -> Iterator[None]:
    """Hands over each call of a kernel on this thread, ready to be made again."""
    before = _observer.set(observe)
    try:
        yield
    finally:
        _observer.reset(before)


class _Observed:
    def __init__(self, loaded: Any, observe: Observer) -> None:
        self._loaded, self._observe = loaded, observe

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*arguments: float) -> None:
            bound = functools.partial(getattr(self._loaded, name), *arguments)
            self._observe(bound)
            bound()

        return call


def compile_library(*extra_flags: str) -> ctypes.CDLL:
    """Afresh each time: it is quick, and a cached build may be for another processor."""
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    sources = sorted(Path(__file__).parent.glob("*.c"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "kernels.so"
        command = [*compiler, *_FLAGS, *extra_flags, *map(str, sources), "-o", str(path), "-lm"]
        built = subprocess.run(command, capture_output=True, text=True, check=False)
        if built.returncode:
            raise OSError(built.stderr or f"{compiler[0]} ended with status {built.returncode}")
        # torch has loaded libgomp by now, so both use one team of threads.
        loaded = ctypes.CDLL(str(path))
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.restype = [_C_TYPES[letter] for letter in signature], None
    return loaded
