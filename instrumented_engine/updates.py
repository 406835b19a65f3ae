"""What the engine thread tells its callers, whether they are in its process or another."""

from typing import NamedTuple

from instrumented_engine.records import Status


class Ending(NamedTuple):
    status: Status
    finish_reason: str
    input_tokens: int
    cached_tokens: int
    error: str | None


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    kv_blocks_used: int = 0
    preemptions: int = 0
    """Since the start."""


class Update(NamedTuple):
    tokens: list[tuple[int, int, int, str | None]]
    """A request's key, its new token, how much of its prompt was cached, and with its last token, why it ended."""
    endings: dict[int, Ending]
    load: Load
    failure: str | None
    """Why the engine can serve no more."""
