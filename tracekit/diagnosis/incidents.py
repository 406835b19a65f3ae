"""The periods in which service was worse than usual or than its targets, each with its cause."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.diagnosis.causes import CAUSES, cause_named
from tracekit.diagnosis.charges import charge
from tracekit.diagnosis.facts import Period
from tracekit.diagnosis.scene import find_period, find_scene
from tracekit.diagnosis.significance import BADLY_HURT_STEPS, HURT_STEPS, significant_costs
from tracekit.diagnosis.targets import Targets
from tracekit.ledger.build import require_delays
from tracekit.store.database import Connection, explaining_shortage, row, rows, value
from tracekit.store.progress import working

# Among the arrivals of an incident, at least this share were hurt. It ends when this many in a row were not.
_HURT_SHARE, _CALM_REQUESTS = 0.25, 30
# Fewer than this are an incident only if their cause is a finding of the whole selection.
_MIN_BADLY_HURT, _MIN_HURT = 10, 3
_SLOWED_SHARE = 0.15

# A request is hurt if it noticed a loss, was much slowed by a steady one, missed a target or was not served.
_REQUESTS = f"""
    CREATE OR REPLACE TEMP TABLE _hurt_requests AS
    WITH harms AS (
        SELECT
            request_no,
            max(felt_steps) AS felt_steps,
            bool_or(lost_steps >= {HURT_STEPS} AND stage_share >= {_SLOWED_SHARE} AND list_contains(?::VARCHAR[], cause)) AS is_slowed
        FROM _harms GROUP BY request_no
    )
    SELECT
        row_number() OVER (ORDER BY instance, request_no) - 1 AS position,
        request_no, instance, start_ns, end_ns, ttft_ns, tpot_ns, violates,
        violates OR felt_steps >= {BADLY_HURT_STEPS} IS TRUE AS is_badly_hurt,
        violates OR felt_steps >= {HURT_STEPS} IS TRUE OR is_slowed IS TRUE AS is_hurt
    FROM requests JOIN _overshoots USING (request_no) LEFT JOIN harms USING (request_no)
"""
_RUNS = """
    WITH
        runs AS (SELECT unnest($1::BIGINT[]) AS first, unnest($2::BIGINT[]) AS last),
        hurt AS (FROM _hurt_requests ASOF JOIN runs ON position >= first WHERE position <= last AND is_hurt),
        costs AS (SELECT first, cause, sum(ns) AS ns FROM hurt JOIN _charges USING (request_no) GROUP BY ALL),
        causes AS (SELECT first, arg_max(cause, (ns, cause)) AS cause FROM costs GROUP BY first)
    SELECT
        coalesce(cause, 'unknown') AS cause, min(start_ns) AS start_ns, max(end_ns) AS end_ns,
        list(request_no) AS request_nos, count(*) FILTER (is_badly_hurt) AS badly_hurt
    FROM hurt LEFT JOIN causes USING (first) GROUP BY first, cause ORDER BY ALL
"""
_TOLL = """
    WITH
        hurt AS (FROM _hurt_requests WHERE request_no IN (SELECT unnest($2::BIGINT[]))),
        costs AS (
            SELECT instance, sum(ns) AS ns FROM _placed_charges SEMI JOIN hurt USING (request_no) WHERE cause = $1 GROUP BY ALL
        ),
        places AS (FROM costs UNION ALL SELECT DISTINCT instance, 0 FROM hurt WHERE NOT EXISTS (FROM costs))
    FROM
        (SELECT
            list(instance ORDER BY ns DESC, instance) AS instances, list(name ORDER BY ns DESC, instance) AS instance_names,
            sum(ns)::BIGINT AS cost_ns
         FROM places JOIN _instance_names USING (instance)),
        (SELECT
            count(*) AS requests, min(start_ns) AS first_arrival_ns, count(*) FILTER (violates) AS missed,
            _percentiles(ttft_ns / 1e6) AS ttft_ms, _percentiles(tpot_ns / 1e6) AS tpot_ms
         FROM hurt)
"""


COLUMNS = [
    "start_ns",
    "end_ns",
    "cause",
    "instances",
    "instance_names",
    "cost_ns",
    "requests",
    "first_arrival_ns",
    "missed",
    "ttft_ms",
    "tpot_ms",
]


class _Trouble(NamedTuple):
    cause: str
    start_ns: int
    end_ns: int
    request_nos: list[int]
    badly_hurt: int


@explaining_shortage()
@working("Looking for incidents")
def incidents(db: Connection, targets: Targets) -> list[dict[str, Any]]:
    """Worst first. docs/fleet.md gives the method and the columns."""
    charge(require_delays(db), CAUSES, targets)
    findings = list(significant_costs(db, CAUSES))
    db.execute(_REQUESTS, [findings])
    troubles = [
        trouble
        for trouble in _merged(_troubles(db))
        if trouble.badly_hurt >= _MIN_BADLY_HURT
        or (trouble.cause in findings and len(trouble.request_nos) >= _MIN_HURT)
    ]
    # A cause that hurts the odd request all the time has no worse stretch, and must not pass for none at all.
    if findings and all(trouble.cause != findings[0] for trouble in troubles):
        troubles.append(_chronic(db, findings[0]))
    found = [_described(db, trouble) for trouble in troubles]
    return sorted(found, key=lambda incident: (-incident["cost_ns"], -incident["requests"], incident["start_ns"]))


def _troubles(db: Connection) -> list[_Trouble]:
    columns = db.execute("SELECT instance, is_hurt FROM _hurt_requests ORDER BY position").fetchnumpy()
    instances, is_hurt = np.asarray(columns["instance"]), np.asarray(columns["is_hurt"])
    firsts = [0, *(np.flatnonzero(instances[1:] != instances[:-1]) + 1).tolist()]
    runs = [
        (offset + first, offset + last)
        for offset, own in zip(firsts, np.split(is_hurt, firsts[1:]), strict=True)
        for first, last in dense_runs(own)
    ]
    return [_Trouble(**found) for found in rows(db, _RUNS, [run[0] for run in runs], [run[1] for run in runs])]


def dense_runs(is_hurt: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """The first and last index of each run of arrivals in which the hurt are many."""
    first, last, score, best = 0, -1, 0.0, 0.0
    for index, number in enumerate(hurt := np.flatnonzero(is_hurt).tolist()):
        score -= _HURT_SHARE * (number - hurt[index - 1] - 1) * (index > 0)
        if score <= max(best - _HURT_SHARE * _CALM_REQUESTS, 0):
            if last >= 0:
                yield first, last
            first, score, best = number, 0, 0
        score += 1 - _HURT_SHARE
        if score > best:
            last, best = number, score
    if last >= 0:
        yield first, last


def _merged(troubles: list[_Trouble]) -> list[_Trouble]:
    """One cause on several instances at once is one incident. `troubles` are in order of cause and then of time."""
    merged: list[_Trouble] = []
    for trouble in (one for one in troubles if len(one.request_nos) >= _MIN_HURT):
        if merged and (last := merged[-1]).cause == trouble.cause and trouble.start_ns <= last.end_ns:
            last.request_nos.extend(trouble.request_nos)
            merged[-1] = last._replace(
                end_ns=max(last.end_ns, trouble.end_ns), badly_hurt=last.badly_hurt + trouble.badly_hurt
            )
        else:
            merged.append(trouble)
    return merged


def _chronic(db: Connection, cause: str) -> _Trouble:
    period = find_scene(db, cause, builds_up=False).period
    request_nos = value(db, "SELECT list(DISTINCT request_no) FROM _charges WHERE cause = ?", cause)
    return _Trouble(cause, period.start_ns, period.end_ns, request_nos, 0)


def _described(db: Connection, trouble: _Trouble) -> dict[str, Any]:
    toll, period = row(db, _TOLL, trouble.cause, trouble.request_nos), Period(trouble.start_ns, trouble.end_ns)
    if toll["cost_ns"]:
        period = find_period(
            db, trouble.cause, toll["instances"], period, builds_up=cause_named(trouble.cause).builds_up
        )
    return {**vars(period), "cause": trouble.cause, **toll}
