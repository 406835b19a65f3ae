"""One module per cause. The cost is already settled in SQL; each puts it into words, evidence and advice."""

from collections.abc import Callable

from tracekit.diagnosis.case import Case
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
from tracekit.diagnosis.results import Finding

EXPLAINERS: dict[str, Callable[[Case], Finding]] = {
    "frontend": frontend.explain,
    "host_stall": host_stall.explain,
    "kv_pressure": kv_pressure.explain,
    "kv_transfer": kv_transfer.explain,
    "long_prompts": long_prompts.explain,
    "outside_engine": outside_engine.explain,
    "prefill_interference": prefill_interference.explain,
    "prefix_cache_miss": prefix_cache_miss.explain,
    "queueing": queueing.explain,
    "slow_decode": slow_decode.explain,
    "small_token_budget": small_token_budget.explain,
    "unknown": unknown.explain,
}
