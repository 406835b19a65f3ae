"""Errors whose message is written for the user: one line that names the cause."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ENGINE_EXTRA = {
    "torch",
    "transformers",
    "tokenizers",
    "psutil",
    "prometheus_client",
    "opentelemetry.exporter.prometheus",
}


class EngineError(Exception):
    """A setting, model or request that the engine cannot work with."""


class ModelUnavailable(EngineError):
    """The model is neither on this machine nor to be had from the hub."""


class RequestRefused(EngineError):
    """The request could never be served with this model and these settings."""


class Unavailable(Exception):
    """A fast path cannot be used here. The engine catches this, and serves on the plain path."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def install_hint(extra: str) -> str:
    """By this Python's own pip, which finds the package installed and fetches only what the extra adds."""
    return f'run {shlex.quote(sys.executable)} -m pip install "tracekit-llm[{extra}]"'


@contextmanager
def explaining_missing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _ENGINE_EXTRA:
            raise
        raise EngineError(
            "running a model needs torch and transformers, which the base install leaves out: " + install_hint("engine")
        ) from error
