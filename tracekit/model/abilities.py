"""What a trace can show of an instance. A source declares these, and a cause says which it needs."""

from enum import StrEnum


class Ability(StrEnum):
    STEPS = "steps"
    """Every step, with its members and their token counts."""
    STAGES = "stages"
    """When each request was queued and scheduled, and got its first and last token."""
    TOKEN_TIMES = "token_times"
    PREEMPTIONS = "preemptions"
    KV_USE = "kv_use"
    """How full the KV pool was, and whether the queue waited for it."""
    CACHE_HITS = "cache_hits"
    MISS_REASONS = "miss_reasons"
    PAUSES = "pauses"
