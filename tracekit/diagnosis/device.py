"""Whether decode steps kept the device busy, or left it waiting for the host."""

from dataclasses import dataclass

from tracekit.database import Connection, row, rows
from tracekit.diagnosis.results import Check
from tracekit.wording import count, duration, percent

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
        FROM steps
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
    summary: str
    starved_advice: str | None
    """None if the device was busy."""


def device_use(db: Connection) -> DeviceUse | None:
    """None if the trace has no device times."""
    use = row(db, _DECODE_STEPS)
    if not use["steps"]:
        return None
    parts = (("scheduling", use["schedule_ns"]), ("sampling", use["sample_ns"]))
    host = "".join(f", {name} {duration(ns)}" for name, ns in parts if ns is not None)
    figures = (
        f"In the median of {count(use['steps'], 'decode-only step')}, a token took {duration(use['round_ns'])}: "
        f"the device {duration(use['device_ns'])} ({percent(use['share'])}){host}."
    )
    if use["replayed_share"] is not None:
        figures += f" {percent(use['replayed_share'])} were replayed from a graph."
    for fallback in filter(None, (found["fallback"] for found in rows(db, _FALLBACKS))):
        figures += f" The engine ran without its fast path {fallback.rstrip('.')}."
    if use["is_launch_bound"]:
        return DeviceUse(
            f"Starved: the device finished as soon as the host had launched its work. {figures}",
            "Launch less from Python: turn on CUDA graphs. The engine warns at start-up if it cannot use them.",
        )
    if use["share"] < _BUSY_SHARE:
        return DeviceUse(
            f"Starved: the device sat idle while the host worked. {figures}",
            "Give the engine's thread a faster core of its own, and move other Python threads to another process.",
        )
    return DeviceUse(f"Busy. {figures}", None)


def check(db: Connection) -> Check:
    name, use = "Device", device_use(db)
    if use is None:
        return Check(name, "cannot_tell", "No decode-only step records its time on the device.")
    if use.starved_advice:
        return Check(name, "found", f"{use.summary} {use.starved_advice}")
    return Check(name, "clear", use.summary)
