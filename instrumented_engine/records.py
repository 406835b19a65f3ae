"""What the engine notes down as it runs. Every span is derived from these, off the engine thread.

Token ids travel here so that cache misses can be explained; they never reach a span.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from instrumented_engine.labels import Labels

Kind = Literal["prefill", "decode", "recompute"]
WaitReason = Literal["none", "max_seqs", "token_budget", "kv_blocks", "policy", "adapters", "grammar", "remote_kv"]
Status = Literal["ok", "aborted", "failed", "refused"]


class Arrival(NamedTuple):
    key: int
    request_id: str
    arrival_ns: int
    tokenize_start_ns: int | None
    queued_ns: int
    prompt: list[int]
    cache_salt: str | None = None
    traceparent: str | None = None
    awaits_delivery: bool = False
    """Whether its span ends with a `Delivery`, rather than when it leaves the engine."""
    explains_cache: bool = True
    """Whether its token ids alone decide what it could reuse."""
    labels: Labels = ()
    is_text: bool = True
    """False if token ids only stand in for some of the prompt, such as an image."""


class Fetch(NamedTuple):
    """So much of the context that a request starts with came from a KV connector, and not from the prefix cache."""

    key: int
    num_tokens: int


class Preemption(NamedTuple):
    key: int
    by_key: int
    discarded_tokens: int


class StepTimes(NamedTuple):
    """What the executor measured. Each is None where it cannot be known."""

    device_ns: int | None = None
    sample_ns: int | None = None
    launch_ns: int | None = None
    replayed: bool | None = None
    """Whether it ran from a captured graph."""


class Step(NamedTuple):
    """One iteration. The five fields from `keys` to `output_tokens` run in parallel over its members."""

    step_id: int
    start_ns: int
    end_ns: int
    keys: Sequence[int]
    kinds: Sequence[Kind]
    new_tokens: Sequence[int]
    context_tokens: Sequence[int]
    output_tokens: Sequence[int]
    preemptions: list[Preemption]
    num_waiting: int
    wait_reason: WaitReason | None
    kv_blocks_used: int
    schedule_ns: int
    times: StepTimes = StepTimes()


class Departure(NamedTuple):
    key: int
    end_ns: int
    status: Status
    finish_reason: str | None
    output: list[int]
    error: str | None = None


class Delivery(NamedTuple):
    """A server has sent a request's last byte, or lost its client. This may come before its `Departure`."""

    key: int
    end_ns: int
    status: Status
    finish_reason: str | None
    output_tokens: int | None
    """How many were sent, if it ended well. At a stop string, the engine may have made a few more."""


class Transfer(NamedTuple):
    """A request's KV went from the prefill worker to the decode worker, or ended on the way."""

    key: int
    start_ns: int
    room_ns: int
    """When the decode worker had room for it."""
    end_ns: int
    num_bytes: int
    wait_reason: WaitReason
    has_landed: bool = True


class Pause(NamedTuple):
    start_ns: int
    end_ns: int
    reason: Literal["gc", "compile", "other"]


class Loss(NamedTuple):
    """Stands where records were dropped."""

    time_ns: int
    num_records: int


class OnDecodeWorker(NamedTuple):
    """With separate pools, all other steps and pauses are the prefill worker's."""

    record: Step | Pause


Record = Arrival | Fetch | Step | Departure | Delivery | Transfer | Pause | OnDecodeWorker | Loss
Recorder = Callable[[Record], None]
