"""What the engine notes down as it runs. Every span is derived from these, off the engine thread.

Token ids travel here so that cache misses can be explained; they never reach a span.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

Kind = Literal["prefill", "decode", "recompute"]
WaitReason = Literal["none", "max_seqs", "token_budget", "kv_blocks", "policy"]
Status = Literal["ok", "aborted", "failed", "refused"]


class Arrival(NamedTuple):
    key: int
    request_id: str
    arrival_ns: int
    tokenize_start_ns: int
    queued_ns: int
    prompt: list[int]
    cache_salt: str | None = None
    traceparent: str | None = None


class Preemption(NamedTuple):
    key: int
    by_key: int
    discarded_tokens: int


class Step(NamedTuple):
    """One iteration. The five lists from `keys` to `output_tokens` run in parallel over its members."""

    step_id: int
    start_ns: int
    end_ns: int
    keys: list[int]
    kinds: list[Kind]
    new_tokens: list[int]
    context_tokens: list[int]
    output_tokens: list[int]
    preemptions: list[Preemption]
    num_waiting: int
    wait_reason: WaitReason
    kv_blocks_used: int
    schedule_ns: int


class Departure(NamedTuple):
    key: int
    end_ns: int
    status: Status
    finish_reason: str | None
    output: list[int]
    error: str | None = None


class Pause(NamedTuple):
    start_ns: int
    end_ns: int
    reason: Literal["gc", "compile", "other"]


Record = Arrival | Step | Departure | Pause
Recorder = Callable[[Record], None]
