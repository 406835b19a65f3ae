"""One module per cause: the time that it claims, what it needs, its evidence, and the moves worth trying."""

from tracekit.diagnosis.causes import (
    frontend,
    host_stall,
    kv_pressure,
    kv_transfer,
    long_prompts,
    outside_engine,
    prefill_interference,
    prefix_cache_miss,
    queueing,
    slow_decode,
    small_token_budget,
    unknown,
)

# `unknown` stays last, since it takes whatever the others do not claim.
CAUSES = (
    queueing.CAUSE,
    kv_pressure.CAUSE,
    prefix_cache_miss.CAUSE,
    host_stall.CAUSE,
    prefill_interference.CAUSE,
    small_token_budget.CAUSE,
    long_prompts.CAUSE,
    slow_decode.CAUSE,
    frontend.CAUSE,
    outside_engine.CAUSE,
    kv_transfer.CAUSE,
    unknown.CAUSE,
)
