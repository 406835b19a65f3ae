"""Whether an incident that a diagnosis found is worth an alert, allowing for what has yet to leave a span."""

from typing import Any, NamedTuple

from tracekit.diagnosis.causes import cause_named
from tracekit.ledger.delays import Delay
from tracekit.store.database import Connection, row, rows, value
from tracekit.transport.watch.state import SECOND_NS, TICK_NS

# An alert needs so many requests, and such a share of the arrivals, to be hurt in one of these ways.
_BARS = (("badly_hurt", 10, 0.25), ("badly_hurt", 30, 0.1), ("hurt", 40, 0.5))
# A slowdown is shown by its steps, however few requests met it.
_BAR_FOR_COMPARISONS = ("badly_hurt", 3, 0.5)
# A queue that does not drain is about to hurt more.
_BAR_FOR_A_QUEUE, _LEAST_QUEUED = ("hurt", 20, 0.5), 5
# One long prompt or one pause can do as much on a healthy replica. So it must also last, unless it hurt a crowd.
_LEAST_NS, _CROWD = 10 * SECOND_NS, 200

_MET = """
    FROM _hurt_requests
    WHERE start_ns BETWEEN $1 AND $2 AND request_no IN (SELECT request_no FROM _stays WHERE list_contains($3, instance))
"""
_LATEST_CAUSE = f"""
    WITH hurt AS (SELECT *, ntile(3) OVER (ORDER BY request_no DESC) AS third FROM ({_MET}) WHERE is_hurt)
    SELECT cause, sum(cost_ns)::BIGINT AS cost_ns FROM hurt
    GROUP BY cause ORDER BY sum(cost_ns) FILTER (third = 1) DESC NULLS LAST, cause LIMIT 1
"""
_SUFFERING = f"""
    WITH
        met AS ({_MET}),
        unseen AS (
            SELECT request_no FROM _charges GROUP BY request_no
            HAVING 2 * sum(ns) FILTER (delay IN ('{Delay.MISSING_SPANS}', '{Delay.UNRECORDED_QUEUE}')) > sum(ns)
        ),
        judged AS (
            SELECT *, cause = 'unknown' AND request_no IN (FROM unseen) AND NOT (violates OR is_lost) AS is_unseen
            FROM met
        )
    SELECT
        count(*) AS arrivals,
        count(*) FILTER (is_hurt AND NOT is_unseen) AS hurt,
        count(*) FILTER (is_badly_hurt AND NOT is_unseen) AS badly_hurt,
        count(*) FILTER (is_badly_hurt AND is_unseen) AS unseen
    FROM judged
"""
# The queue that stood all through the last tick, and the requests in it that a `request_arrived` span has shown.
_QUEUE = """
    WITH queues AS (
        SELECT min(num_waiting) AS waiting FROM _all_steps
        WHERE list_contains($1, instance) AND end_ns > $2 GROUP BY instance
    )
    SELECT (SELECT coalesce(sum(waiting), 0)::BIGINT FROM queues), count(*) FROM _requests
    WHERE status = 'unfinished' AND first_step_ns IS NULL AND list_contains($1, instance)
"""


class Toll(NamedTuple):
    """Numbers of requests, in an incident's place and time."""

    arrivals: int
    hurt: int
    badly_hurt: int
    unseen: int
    """Those that seem badly hurt only because spans are missing."""
    queued: int = 0
    """The least length of the queue in the last tick."""


def may_precede_a_queue(cause: str) -> bool:
    return cause_named(cause).comes_with_bursts and not cause_named(cause).builds_up


def _place_and_time(found: dict[str, Any]) -> list[Any]:
    return [found["first_arrival_ns"], found["end_ns"], found["instances"]]


def allowing_for_the_queue(db: Connection, found: dict[str, Any], as_of_ns: int) -> dict[str, Any]:
    """An overload first crowds the steps with prompts, and then fills the queue.

    While it goes on, most of the queue's cost is yet to be recorded. So the latest arrivals tell which it is.
    """
    if not may_precede_a_queue(found["cause"]) or found["end_ns"] < as_of_ns - TICK_NS:
        return found
    latest = rows(db, _LATEST_CAUSE, *_place_and_time(found))
    return found | latest[0] if latest and cause_named(latest[0]["cause"]).builds_up else found


def toll_of(db: Connection, found: dict[str, Any], as_of_ns: int) -> Toll:
    toll, queued, listed = Toll(**row(db, _SUFFERING, *_place_and_time(found))), 0, 0
    is_building = cause_named(found["cause"]).builds_up and found["end_ns"] > as_of_ns - _LEAST_NS
    # With `--where`, the queue may be other people's.
    if is_building and not value(db, "SELECT EXISTS (FROM _bystanders)"):
        ((queued, listed),) = db.execute(_QUEUE, [found["instances"], as_of_ns - TICK_NS]).fetchall()
    unlisted = max(queued - listed, 0)
    hurt, badly_hurt = (min(number, found["requests"]) for number in (toll.hurt, toll.badly_hurt))
    return Toll(toll.arrivals + unlisted, hurt + unlisted, badly_hurt, toll.unseen, queued)


def weight(found: dict[str, Any], toll: Toll) -> float:
    """From 1 it is worth an alert."""
    bars = [*_BARS, *[_BAR_FOR_COMPARISONS] * cause_named(found["cause"]).is_a_comparison]
    bars += [_BAR_FOR_A_QUEUE] * (toll.queued >= _LEAST_QUEUED)
    reach = max(getattr(toll, name) / max(least, share * toll.arrivals) for name, least, share in bars)
    return float(min(reach, max((found["end_ns"] - found["start_ns"]) / _LEAST_NS, toll.badly_hurt / _CROWD)))
