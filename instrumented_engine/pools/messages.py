"""What the coordinator and the workers say to each other. KV itself goes straight from worker to worker."""

from typing import Any, NamedTuple

from instrumented_engine.config import EngineConfig, Role
from instrumented_engine.records import Record
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.updates import Update


class Start(NamedTuple):
    role: Role
    model: str
    load_options: dict[str, Any]
    config: EngineConfig
    cores: list[int] | None
    link_gbit_per_s: float | None
    rendezvous: str
    clock_anchor_ns: int
    is_traced: bool


class Loaded(NamedTuple):
    limits: Limits
    vocab_size: int
    eos_token_ids: frozenset[int]
    facts: dict[str, Any]


class Connect(NamedTuple):
    """To a worker once both have loaded, and back when its link is up."""


class Offer(NamedTuple):
    """A request has its first token, and its KV waits on the prefill worker."""

    seq: Sequence
    since_ns: int


class Abort(NamedTuple):
    key: int


class Release(NamedTuple):
    """Its KV will not be asked for."""

    key: int


class Report(NamedTuple):
    update: Update
    records: list[Record]
    offers: list[Offer]
