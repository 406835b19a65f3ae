"""Whether decode steps kept the device busy, or left it waiting for the host."""

from dataclasses import dataclass

from tracekit.diagnosis.facts import Fact, paragraph
from tracekit.store.database import Connection, row, rows

_BUSY_SHARE = 0.7
# A device that is done almost as soon as its last work is issued was waiting for that work all along.
_LAUNCH_BOUND_SHARE = 0.9

_DECODE_STEPS = f"""
    WITH rounds AS (
        SELECT
            *,
            -- If the next step decodes too, streams were waiting in between.
            busy_ns + if(
                lead(step_id) OVER in_order = step_id + 1 AND lead(decode_seqs) OVER in_order > 0,
                lead(start_ns) OVER in_order - end_ns, 0
            ) AS round_ns
        FROM _met_steps
        WINDOW in_order AS (PARTITION BY instance ORDER BY step_id)
    )
    SELECT
        count(*) AS steps,
        avg(is_replayed::INT) AS replayed_share,
        median(round_ns) AS round_ns,
        median(device_ns) AS device_ns,
        median(schedule_ns) AS schedule_ns,
        median(sample_ns) AS sample_ns,
        median(least(device_ns / round_ns, 1)) AS share,
        median((launch_ns + coalesce(sample_ns, 0)) / device_ns) >= {_LAUNCH_BOUND_SHARE} AS is_launch_bound
    FROM rounds WHERE prompt_seqs = 0 AND device_ns > 0 AND round_ns > 0
"""
_FALLBACKS = (
    "SELECT DISTINCT unnest(fallbacks) AS fallback FROM _instances SEMI JOIN instances USING (instance) ORDER BY 1"
)


@dataclass(frozen=True)
class DeviceUse:
    summary: Fact
    starved_advice: Fact | None
    """None if the device was busy."""


def device_use(db: Connection) -> DeviceUse | None:
    """None if the trace has no device times."""
    use = row(db, _DECODE_STEPS)
    if not use["steps"]:
        return None
    template = "In the median of {steps:decode-only step}, a token took {round_ns}: the device {device_ns} ({share})"
    template += "" if use["schedule_ns"] is None else ", scheduling {schedule_ns}"
    template += "." if use["sample_ns"] is None else ", sampling {sample_ns}."
    template += "" if use["replayed_share"] is None else " {replayed_share} were replayed from a graph."
    fallbacks = (
        Fact("The engine ran without its fast path {fallback}.", fallback=found["fallback"].rstrip("."))
        for found in rows(db, _FALLBACKS)
        if found["fallback"]
    )
    state, advice = Fact("Busy."), None
    if use["is_launch_bound"]:
        state = Fact("Starved: the device finished as soon as the host had launched its work.")
        advice = Fact(
            "Launch less from Python: turn on CUDA graphs. The engine warns at start-up if it cannot use them."
        )
    elif use["share"] < _BUSY_SHARE:
        state = Fact("Starved: the device sat idle while the host worked.")
        advice = Fact(
            "Give the engine's thread a faster core of its own, and move other Python threads to another process."
        )
    return DeviceUse(paragraph(state, Fact(template, **use), *fallbacks), advice)
