"""One module per cause: the time that it claims, what it needs, its evidence, and the moves worth trying."""

from tracekit.diagnosis.cause import Cause
from tracekit.diagnosis.causes import (
    abandoned_work,
    batch_size_cliff,
    frontend,
    held_back,
    host_stall,
    kv_pressure,
    kv_transfer,
    long_prompts,
    low_acceptance,
    outside_engine,
    prefill_interference,
    prefix_cache_miss,
    queueing,
    slow_decode,
    slow_instance,
    slow_period,
    small_token_budget,
    uneven_routing,
    unknown,
)

# Roots take over symptoms in this order. `unknown` stays last, since it takes whatever the others do not claim.
CAUSES = (
    slow_instance.CAUSE,
    slow_period.CAUSE,
    batch_size_cliff.CAUSE,
    low_acceptance.CAUSE,
    abandoned_work.CAUSE,
    uneven_routing.CAUSE,
    held_back.CAUSE,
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


def cause_named(name: str) -> Cause:
    return next(cause for cause in CAUSES if cause.name == name)
