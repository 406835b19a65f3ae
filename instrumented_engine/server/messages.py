"""What the HTTP process and the engine's process say to each other."""

from typing import Any, NamedTuple

from instrumented_engine.config import EngineConfig, Pools, SamplingParams, TraceConfig
from instrumented_engine.records import Arrival
from instrumented_engine.scheduling.limits import Limits


class Start(NamedTuple):
    model: str
    load_options: dict[str, Any]
    config: EngineConfig
    trace: TraceConfig | None
    pools: Pools | None
    clock_anchor_ns: int


class Ready(NamedTuple):
    limits: Limits
    vocab_size: int
    resource: dict[str, Any]


class Submit(NamedTuple):
    arrival: Arrival
    params: SamplingParams


class Refuse(NamedTuple):
    arrival: Arrival
    reason: str
