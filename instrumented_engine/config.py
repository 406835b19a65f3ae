"""What a caller chooses: how to schedule, how to sample and what to trace."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, get_args

from instrumented_engine.errors import EngineError
from instrumented_engine.rotation import Rotation

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_MODEL = "tiny-random"

Policy = Literal["decode_first", "prefill_first", "static"]
Detail = Literal["full", "steps", "changes"]
Role = Literal["colocated", "prefill", "decode"]

LOAD_OPTIONS = ("device", "dtype", "trust_remote_code", "compile", "fast_paths")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The scheduler's settings. Each is recorded on the trace as `tracekit.engine.<name>`."""

    policy: Policy = "decode_first"
    token_budget: int | None = None
    """Tokens per step. None means 512, or with chunking off, enough for the longest prompt."""
    max_seqs: int = 64
    block_size: int = 16
    num_blocks: int | None = None
    """None sizes the pool from the device's memory."""
    chunked_prefill: bool = True
    prefix_caching: bool = True

    def __post_init__(self) -> None:
        _require_choice("policy", self.policy, get_args(Policy))
        for name in ("token_budget", "max_seqs", "block_size", "num_blocks"):
            if getattr(self, name) is not None:
                _require_count(name, getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class Pools:
    """Runs prefill and decode in a process each, and moves every request's KV from the one to the other."""

    prefill: Mapping[str, Any] = field(default_factory=dict)
    """What is this worker's own: fields of `EngineConfig`, options of `load_model`, and `cores`, a list of them."""
    decode: Mapping[str, Any] = field(default_factory=dict)
    link_gbit_per_s: float | None = None
    """Holds the link to this rate, to stand for a slower network."""

    def __post_init__(self) -> None:
        if self.link_gbit_per_s is not None and not 0 < self.link_gbit_per_s < math.inf:
            raise EngineError(f"link_gbit_per_s must be above 0, not {self.link_gbit_per_s}")
        known = (*(setting.name for setting in fields(EngineConfig)), *LOAD_OPTIONS, "cores")
        for role in ("prefill", "decode"):
            for name in getattr(self, role):
                _require_choice(f"a setting of the {role} worker", name, known)
            worker_config(EngineConfig(), role, getattr(self, role))


def worker_config(shared: EngineConfig, role: str, own: Mapping[str, Any]) -> EngineConfig:
    config = replace(shared, **{name: setting for name, setting in own.items() if hasattr(shared, name)})
    return replace(config, prefix_caching=False) if role == "decode" else config  # It looks up no prompts.


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request picks its tokens and when it stops. Temperature 0 is greedy."""

    max_tokens: int = 64
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        _require_count("max_tokens", self.max_tokens)
        if not 0 <= self.temperature < math.inf:
            raise EngineError(f"temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise EngineError(f"top_p must be above 0 and at most 1, not {self.top_p}")


@dataclass(frozen=True)
class TraceConfig:
    """Where the spans go, besides any backend that the `OTEL_EXPORTER_OTLP_*` variables name."""

    path: str | os.PathLike[str] | None = None
    """OTLP JSON lines, gzipped if the name ends in `.gz`."""
    run_name: str | None = None
    """None names the run after the file, or else after the time."""
    detail: Detail = "full"
    tracer_provider: Any = field(default=None, kw_only=True)
    """A host program's OpenTelemetry `TracerProvider`, to use in place of those variables."""

    def __post_init__(self) -> None:
        _require_choice("detail", self.detail, get_args(Detail))
        if self.path is not None and not os.fspath(self.path).endswith((".jsonl", ".jsonl.gz")):
            raise EngineError(f"cannot write spans to {self.path}: the name must end in .jsonl or .jsonl.gz")
        if self.tracer_provider is not None and not hasattr(self.tracer_provider, "get_tracer"):
            raise EngineError(f"tracer_provider must be a TracerProvider, not a {type(self.tracer_provider).__name__}")


@dataclass(frozen=True)
class ServerTrace(TraceConfig):
    """A server's. A supervisor may restart it at any time, and other servers may be its replicas.

    So what was at its path is always kept, and unless its run is named, it is read together with theirs.
    """

    rotation: Rotation | None = field(default=None, kw_only=True)
    """With one, `path` only names a series of files."""


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise EngineError(f"{name} must be a whole number of at least 1, not {value!r}")


def _require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise EngineError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
