"""A small LLM serving engine that explains every step it takes in OpenTelemetry spans."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from instrumented_engine.config import EngineConfig, Pools, SamplingParams, TraceConfig
from instrumented_engine.errors import EngineError, RequestRefused, explaining_missing_extra
from instrumented_engine.stream import Completion, Stream, Token

if TYPE_CHECKING:
    from instrumented_engine.engine import Engine
    from instrumented_engine.model.loading import load_model

__all__ = [
    "Completion",
    "Engine",
    "EngineConfig",
    "EngineError",
    "Pools",
    "RequestRefused",
    "SamplingParams",
    "Stream",
    "Token",
    "TraceConfig",
    "load_model",
]

# These need torch. The scheduler, the loop and the telemetry must import without it.
_LAZY_MODULES = {"Engine": "engine", "load_model": "model.loading"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explaining_missing_extra():
        return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
