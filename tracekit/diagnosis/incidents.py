"""The periods in which service was worse than usual or than its targets, each with its cause."""

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from tracekit.diagnosis.causes import CAUSES, cause_named
from tracekit.diagnosis.charges import charge
from tracekit.diagnosis.facts import Period
from tracekit.diagnosis.scene import find_episodes
from tracekit.diagnosis.significance import BADLY_HURT_STEPS, HURT_STEPS, significant_costs
from tracekit.diagnosis.targets import Targets
from tracekit.ledger.build import require_delays
from tracekit.store.database import Connection, explaining_shortage, row
from tracekit.store.progress import working

# Among the arrivals of an incident, at least this share were hurt. It ends when this many in a row were not.
_HURT_SHARE, _CALM_REQUESTS = 0.25, 30
# Fewer than this are an incident only if their cause is a finding of the whole selection.
_MIN_BADLY_HURT, _MIN_HURT = 10, 3
_SLOWED_SHARE = 0.15
_HELD_SHARE, _TRIGGER_SHARE = 0.5, 0.05

# A request is hurt if it noticed a loss, was much slowed by a steady one, missed a target, failed or was given up.
_REQUESTS = f"""
    CREATE OR REPLACE TEMP TABLE _hurt_requests AS
    WITH harms AS (
        SELECT
            request_no,
            arg_max(cause, (cost_ns, cause)) AS cause,
            max(cost_ns) AS cost_ns,
            max(felt_steps) AS felt_steps,
            list(stage) FILTER (_harms.felt_steps >= {HURT_STEPS}) AS felt_stages,
            bool_or(lost_steps >= {HURT_STEPS} AND stage_share >= {_SLOWED_SHARE}
                AND list_contains(?::VARCHAR[], cause)) AS is_slowed
        FROM _harms GROUP BY request_no
    )
    SELECT
        row_number() OVER (ORDER BY instance, request_no) - 1 AS position,
        request_no, instance, start_ns, end_ns, coalesce(client_ttft_ns, ttft_ns) AS ttft_ns, tpot_ns,
        violates AND NOT is_unserved AS violates, is_unserved OR has_hung_up IS TRUE AS is_lost,
        coalesce(cause, 'unknown') AS cause, coalesce(cost_ns, 0) AS cost_ns, felt_stages, is_slowed,
        is_lost OR violates OR felt_steps >= {BADLY_HURT_STEPS} IS TRUE AS is_badly_hurt,
        is_lost OR violates OR felt_steps >= {HURT_STEPS} IS TRUE OR is_slowed IS TRUE AS is_hurt
    FROM requests JOIN _overshoots USING (request_no) LEFT JOIN harms USING (request_no)
    LEFT JOIN (SELECT request_no, status = 'aborted' AS has_hung_up, ttft_ns AS client_ttft_ns FROM clients)
        USING (request_no)
"""
# The hurt, by instance and by the cause that cost each most. A long silence parts them as calm arrivals do.
_HURT = """
    WITH arrivals AS (
        SELECT
            *,
            start_ns - max(end_ns) OVER (in_order ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS silence_ns,
            start_ns - lag(start_ns) OVER in_order AS gap_ns
        FROM _hurt_requests WINDOW in_order AS (PARTITION BY instance ORDER BY position)
    ),
    parted AS (
        SELECT *, silence_ns > _least_idle_ns(median(gap_ns) OVER (PARTITION BY instance)) IS TRUE AS follows_silence
        FROM arrivals
    ),
    numbered AS (SELECT *, sum(follows_silence::INT) OVER (ORDER BY position) AS part FROM parted)
    SELECT instance, cause, list((position, request_no, start_ns, end_ns, cost_ns, is_badly_hurt) ORDER BY position)
    FROM numbered WHERE is_hurt GROUP BY instance, cause, part
"""
_ALL_CHARGED = """
    SELECT position, request_no, start_ns, end_ns, cost_ns, is_badly_hurt FROM _hurt_requests
    WHERE request_no IN (SELECT request_no FROM _charges WHERE cause = ?) ORDER BY request_no
"""
_TOLL = """
    WITH
        hurt AS (FROM _hurt_requests WHERE request_no IN (SELECT unnest($2::VARCHAR::BIGINT[]))),
        costs AS (
            SELECT instance, sum(ns) AS ns FROM _placed_charges SEMI JOIN hurt USING (request_no) WHERE cause = $1
            GROUP BY ALL
        ),
        places AS (FROM costs UNION ALL SELECT DISTINCT instance, 0 FROM hurt WHERE NOT EXISTS (FROM costs))
    FROM
        (SELECT
            list(instance ORDER BY ns DESC, instance) AS instances,
            list(name ORDER BY ns DESC, instance) AS instance_names,
            sum(ns)::BIGINT AS cost_ns
         FROM places JOIN _instance_names USING (instance)),
        (SELECT
            count(*) AS requests, min(start_ns) AS first_arrival_ns, count(*) FILTER (violates) AS missed,
            count(*) FILTER (is_lost) AS unanswered,
            _percentiles(ttft_ns / 1e6) AS ttft_ms, _percentiles(tpot_ns / 1e6) AS tpot_ms
         FROM hurt)
"""


COLUMNS = (
    "start_ns", "end_ns", "cause", "instances", "instance_names", "cost_ns", "requests", "first_arrival_ns", "missed",
    "unanswered", "ttft_ms", "tpot_ms",
)  # fmt: skip


class Incident(NamedTuple):
    row: dict[str, Any]
    """With the fields in `COLUMNS`."""
    extent: Period
    """From the first arrival that its own cause hurt, to the last end."""
    request_nos: list[int]
    """In `_hurt_requests`."""


class _Hurt(NamedTuple):
    position: int
    """Among the arrivals of its instance."""
    request_no: int
    start_ns: int
    end_ns: int
    cost_ns: int
    is_badly_hurt: bool


class _Trouble:
    """Requests that one cause hurt at one time."""

    def __init__(self, cause: str, instance: str, hurt: list[_Hurt]) -> None:
        self.cause, self.instances, self.hurt = cause, {instance}, hurt
        self.start_ns, self.end_ns = hurt[0].start_ns, max(one.end_ns for one in hurt)
        self.cost_ns = sum(one.cost_ns for one in hurt)
        self.side_effects: list[_Trouble] = []

    @property
    def intensity(self) -> float:
        return self.cost_ns / max(self.end_ns - self.start_ns, 1)

    @property
    def is_grave(self) -> bool:
        return sum(one.is_badly_hurt for one in self.hurt) >= _MIN_BADLY_HURT

    def overlaps(self, other: "_Trouble") -> bool:
        return self.start_ns <= other.end_ns and other.start_ns <= self.end_ns

    def join(self, other: "_Trouble") -> None:
        self.instances |= other.instances
        self.hurt += other.hurt
        self.end_ns, self.cost_ns = max(self.end_ns, other.end_ns), self.cost_ns + other.cost_ns


def incidents(db: Connection, targets: Targets) -> list[dict[str, Any]]:
    """Worst first. docs/fleet.md gives the method and the columns."""
    return worst_first(incident.row for incident in find_incidents(db, targets))


def worst_first(found: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(
        found, key=lambda incident: (-incident["cost_ns"], -(incident["requests"] or 0), incident["start_ns"])
    )


@explaining_shortage()
@working("Looking for incidents")
def find_incidents(db: Connection, targets: Targets) -> list[Incident]:
    charge(require_delays(db), CAUSES, targets)
    return incidents_as_charged(db)


def incidents_as_charged(db: Connection) -> list[Incident]:
    """For the targets of the diagnosis that has just been made."""
    costs = significant_costs(db, CAUSES)
    db.execute(_REQUESTS, [list(costs)])
    troubles = _across_instances(_troubles(db))
    troubles = _without_side_effects([one for one in troubles if one.cause in costs or one.is_grave])
    # A cause that hurts the odd request all the time has no worse stretch, and must not pass for little or none.
    for cause, cost_ns in list(costs.items())[:1]:
        own = [one for one in troubles if one.cause == cause]
        if sum(one.cost_ns for one in own) < _HELD_SHARE * cost_ns and not any(one.is_grave for one in own):
            hurt = [_Hurt(*entry) for entry in db.execute(_ALL_CHARGED, [cause]).fetchall()]
            troubles = [*(one for one in troubles if one.cause != cause), _Trouble(cause, "", hurt)]
    return [_described(db, trouble) for trouble in troubles]


def _troubles(db: Connection) -> Iterator[_Trouble]:
    for instance, cause, entries in db.execute(_HURT).fetchall():
        hurt = [_Hurt(*entry) for entry in entries]
        for first, last in dense_runs([one.position for one in hurt]):
            if last - first + 1 >= _MIN_HURT:
                yield _Trouble(cause, instance, hurt[first : last + 1])


def dense_runs(positions: list[int]) -> Iterator[tuple[int, int]]:
    """Of rising positions among some arrivals: the first and last index of each run in which they lie thick."""
    first, last, score, best = 0, 0, 0.0, 0.0
    for index, (before, position) in enumerate(pairwise([positions[0] - 1, *positions])):
        score -= _HURT_SHARE * (position - before - 1)
        if index and score <= max(best - _HURT_SHARE * _CALM_REQUESTS, 0):
            yield first, last
            first, score, best = index, 0, 0
        score += 1 - _HURT_SHARE
        if score > best:
            last, best = index, score
    yield first, last


def _across_instances(troubles: Iterable[_Trouble]) -> list[_Trouble]:
    """One cause on several instances at once is one incident."""
    joined: list[_Trouble] = []
    for trouble in sorted(troubles, key=lambda one: (one.cause, one.start_ns, one.hurt[0].request_no)):
        if joined and joined[-1].cause == trouble.cause and joined[-1].overlaps(trouble):
            joined[-1].join(trouble)
        else:
            joined.append(trouble)
    return joined


def _without_side_effects(troubles: list[_Trouble]) -> list[_Trouble]:
    """A milder and cheaper trouble in the same place and time is part of the other."""
    kept: list[_Trouble] = []
    for trouble in sorted(troubles, key=lambda one: -one.cost_ns):
        hosts = (one for one in kept if one.overlaps(trouble) and one.instances & trouble.instances)
        if host := next((one for one in hosts if one.intensity >= trouble.intensity), None):
            host.side_effects.append(trouble)
        else:
            kept.append(trouble)
    return kept


def _described(db: Connection, trouble: _Trouble) -> Incident:
    request_nos = [hurt.request_no for one in (trouble, *trouble.side_effects) for hurt in one.hurt]
    toll = row(db, _TOLL, trouble.cause, json.dumps(request_nos))  # As text: DuckDB takes a list one object at a time.
    period = _period(db, trouble, toll["instances"])
    # What came first may have set it off, as a stall does a storm of retries.
    triggers = (one for one in trouble.side_effects if one.cost_ns >= _TRIGGER_SHARE * trouble.cost_ns > 0)
    onsets_ns = [_period(db, one, list(one.instances)).start_ns for one in triggers if one.start_ns < trouble.start_ns]
    when = {"start_ns": min([period.start_ns, *onsets_ns]), "end_ns": period.end_ns}
    return Incident({**when, "cause": trouble.cause, **toll}, Period(trouble.start_ns, trouble.end_ns), request_nos)


def _period(db: Connection, trouble: _Trouble, instances: list[str]) -> Period:
    extent, builds_up = Period(trouble.start_ns, trouble.end_ns), cause_named(trouble.cause).builds_up
    periods = find_episodes(db, trouble.cause, instances, extent, builds_up=builds_up) if trouble.cost_ns else [extent]
    return Period(periods[0].start_ns, periods[-1].end_ns)
