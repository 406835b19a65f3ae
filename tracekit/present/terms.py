"""What phases and causes are called on screen, and what each means. JSON and SQL keep their identifiers."""

from typing import NamedTuple


class Term(NamedTuple):
    words: str
    meaning: str


PHASE_TERMS = {
    "frontend": Term("frontend", "Before it reached the queue: HTTP, the chat template and tokenizing."),
    "queue": Term("in the queue", "Handed to the engine, and not yet admitted."),
    "prefill": Term("its own prompt", "Prefill: the engine was computing this request's prompt."),
    "prefill_wait": Term("sharing prefill", "Admitted but with no token yet, while steps did others' work."),
    "decode": Term("decoding", "The engine was making this request's tokens."),
    "interference": Term("behind a prompt", "Its stream stood still while other requests' prompts were computed."),
    "preempted": Term("preempted", "Evicted from the KV cache, and waiting to be taken back."),
    "recompute": Term("recomputing", "Computing again what it lost when it was preempted."),
    "kv_transfer": Term("moving KV", "Its KV cache was on its way from the prefill worker to the decode worker."),
    "host": Term("engine paused", "Pauses of the engine's process, and gaps between its steps."),
    "delivery": Term("delivery", "After its last token, until the last byte was sent."),
    "unexplained": Term("unexplained", "Time that the spans cannot account for."),
}

CAUSE_TERMS = {
    "queueing": Term("Queueing", "More requests arrived than the engine could admit."),
    "kv_pressure": Term("KV cache full", "Requests waited for KV blocks, or were preempted."),
    "prefill_interference": Term("Held up by prompts", "Requests stood still while others' prompts were computed."),
    "small_token_budget": Term("Token budget too small", "Prompts were cut into too many chunks."),
    "prefix_cache_miss": Term("Prefix cache misses", "Prompt tokens were computed that a cache could have supplied."),
    "long_prompts": Term("Long prompts", "A request's own prefill was too long for the TTFT target."),
    "slow_decode": Term("Slow decoding", "Decoding alone was too slow for the target."),
    "host_stall": Term("Engine paused", "The engine stood still, as for garbage collection."),
    "frontend": Term("Slow frontend", "Tokenizing, or handing tokens out, was slow."),
    "outside_engine": Term("Outside the engine", "Clients saw tokens later than the engine sent them."),
    "kv_transfer": Term("Slow KV transfer", "Copying KV from the prefill worker to the decode worker was slow."),
    "slow_instance": Term("Slow instance", "The same work took longer on one instance than on its peers."),
    "slow_period": Term("Slow period", "The same work took longer than at another time."),
    "batch_size_cliff": Term("Batch size cliff", "Step time jumped above some batch size."),
    "uneven_routing": Term("Uneven routing", "Requests crowded on some instances while their peers had room."),
    "held_back": Term("Held back", "Requests waited though there was room, as for an adapter or a grammar."),
    "low_acceptance": Term("Drafts rejected", "Speculative decoding cost more than it gained."),
    "abandoned_work": Term("Abandoned work", "The engine worked for clients that had already gone."),
    "unknown": Term("Cause unknown", "Time was lost, and the trace does not show why."),
}

METRIC_TERMS = {
    "ttft": Term("First token", "TTFT: from a request's arrival to its first token."),
    "tpot": Term("Mean gap", "TPOT: a request's mean time between tokens."),
    "itl": Term("Single gaps", "ITL: each time between two tokens, of all requests."),
    "worst_gap": Term("Worst gap", "A request's longest time between two tokens."),
    "e2e": Term("End to end", "From a request's arrival to its last byte."),
}


def cause_term(name: str) -> Term:
    """A cause that has no entry is shown by its name."""
    return CAUSE_TERMS.get(name) or Term(name.replace("_", " ").capitalize(), "")
