"""The causes that series can show, one file each."""

from tracekit.diagnosis.series.causes import (
    held_back,
    kv_pressure,
    missed_targets,
    prefill_interference,
    prefix_cache_miss,
    queueing,
    slow_steps,
    uneven_routing,
    unknown,
)

# Each takes the waiting that it explains, so roots come before their symptoms.
SERIES_CAUSES = (
    unknown.CAUSE,
    slow_steps.SLOW_INSTANCE,
    slow_steps.SLOW_PERIOD,
    held_back.CAUSE,
    uneven_routing.CAUSE,
    prefix_cache_miss.CAUSE,
    kv_pressure.CAUSE,
    queueing.CAUSE,
    prefill_interference.CAUSE,
    missed_targets.LONG_PROMPTS,
    missed_targets.SLOW_DECODE,
)
