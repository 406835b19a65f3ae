"""Which causes cost enough to report. Every loss is judged as a share, or in the run's own steps."""

from collections.abc import Sequence
from dataclasses import replace

from tracekit.diagnosis.cause import Cause
from tracekit.store.database import Connection, row, rows, value

# The lower bar is for a loss that at least a few requests noticed.
TIME_SHARE, _NOTICED_TIME_SHARE = 0.15, 0.10
TTFT_SHARE = 0.50
# A few long waits can outweigh, in a total, what nearly every request pays.
_USUAL_TTFT_SHARE, _MOST_SHARE, _MIN_USUAL = 0.25, 0.5, 20
_OVERSHOOT_SHARE = 0.20
# Targets are set at a percentile, so a few requests miss them on any day.
MISSED_SHARE = 0.02
# Many requests hurt, or a few hurt badly. Any busy engine makes the odd request wait.
HURT_STEPS, _HURT_SHARE, _MIN_HURT = 10, 0.05, 3
_MUCH_HURT_STEPS, _MUCH_HURT_SHARE = 20, 0.025
BADLY_HURT_STEPS, _FEW_SHARE, _CROWD = 50, 0.01, 50
# Bursts and the odd long prompt make this many wait a little for their first token, and cost this much of all TTFT.
_BURST_SHARE, _BURST_TTFT_SHARE = 0.15, 1 / 3
# A cause this much cheaper than the first is most often its echo, unless it hit other requests.
ECHO_SHARE = 0.05

_TOTALS = """
    SELECT
        cause,
        sum(cost_ns)::BIGINT AS all_ns,
        coalesce(sum(cost_ns) FILTER (is_largest), 0) / sum(cost_ns) AS own_share,
        sum(time_share) AS time_share,
        sum(ttft_share) AS ttft_share,
        coalesce(sum(overshoot_share) FILTER (stage = 'ttft'), 0) AS ttft_overshoot_share,
        coalesce(sum(overshoot_share) FILTER (stage = 'stream'), 0) AS stream_overshoot_share,
        count(DISTINCT request_no) FILTER (felt_steps >= $1) AS hurt,
        count(*) FILTER (felt_steps >= $1 AND stage = 'stream') AS hurt_streams,
        count(DISTINCT request_no) FILTER (felt_steps >= $2) AS badly_hurt,
        count(DISTINCT request_no) FILTER (felt_steps >= $4) AS much_hurt,
        count(*) FILTER (stage = 'ttft' AND stage_share >= $3) AS later_starts,
        count(DISTINCT request_no) FILTER (lost_steps >= $1) AS slowed
    FROM _harms GROUP BY cause ORDER BY 2 DESC, cause
"""
# In hours of traffic, a real incident hurts far less than 1% of requests.
_CROWDED_IN_A_MINUTE = """
    SELECT DISTINCT cause
    FROM (SELECT DISTINCT cause, request_no FROM _harms WHERE felt_steps >= $1) JOIN _requests USING (request_no)
    QUALIFY count(*) OVER (PARTITION BY cause, instance ORDER BY start_ns RANGE 60000000000 PRECEDING) >= $2
"""
# A sample gives no reason for a wait, and a healthy engine's are no worse for that.
_IS_UNKNOWN_A_QUEUE = """
    SELECT _is_most_of(sum(ns) FILTER (delay = 'unrecorded_queue'), sum(ns)) FROM _charges
    WHERE cause = 'unknown' AND EXISTS (FROM _sampled_instances)
"""
_REQUESTS = """
    SELECT
        count(*) AS all,
        count(*) FILTER (seen_ttft_over_ns > 0) AS ttft,
        count(*) FILTER (tpot_over_ns + itl_over_ns > 0) AS stream
    FROM _overshoots
"""


def significant_costs(db: Connection, causes: Sequence[Cause]) -> dict[str, int]:
    """Cause to cost, costliest first."""
    named = {cause.name: cause for cause in causes}
    if value(db, _IS_UNKNOWN_A_QUEUE):
        named["unknown"] = replace(named["unknown"], comes_with_bursts=True)
    totals = rows(db, _TOTALS, HURT_STEPS, BADLY_HURT_STEPS, _USUAL_TTFT_SHARE, _MUCH_HURT_STEPS)
    requests = row(db, _REQUESTS)
    missed = [stage for stage in ("ttft", "stream") if requests[stage] > MISSED_SHARE * requests["all"]]
    crowded = {found["cause"] for found in rows(db, _CROWDED_IN_A_MINUTE, BADLY_HURT_STEPS, _CROWD)}

    def is_significant(cause: Cause, total: dict[str, float]) -> bool:
        is_echo = total["all_ns"] < ECHO_SHARE * totals[0]["all_ns"] and total["own_share"] < _MOST_SHARE
        is_clear = cause.name in crowded or (cause.is_a_comparison and total["slowed"] >= _MIN_HURT)
        return (
            _is_much_of_the_time(total, requests["all"])
            or any(total[f"{stage}_overshoot_share"] >= _OVERSHOOT_SHARE for stage in missed)
            or (not is_echo and (is_clear or _hurts(cause, total, requests["all"])))
        )

    return {total["cause"]: total["all_ns"] for total in totals if is_significant(named[total["cause"]], total)}


def _is_much_of_the_time(total: dict[str, float], num_requests: int) -> bool:
    return (
        total["time_share"] >= (_NOTICED_TIME_SHARE if total["hurt"] >= _FEW_SHARE * num_requests else TIME_SHARE)
        or total["ttft_share"] >= TTFT_SHARE
        or total["later_starts"] >= max(_MIN_USUAL, _MOST_SHARE * num_requests)
    )


def _hurts(cause: Cause, total: dict[str, float], num_requests: int) -> bool:
    if not cause.comes_with_bursts and total["much_hurt"] >= max(_MIN_HURT, _MUCH_HURT_SHARE * num_requests):
        return True
    is_ordinary_wait = total["ttft_share"] < _BURST_TTFT_SHARE and total["hurt"] < _BURST_SHARE * num_requests
    hurt = total["hurt_streams" if cause.comes_with_bursts and is_ordinary_wait else "hurt"]
    return hurt >= max(_MIN_HURT, _HURT_SHARE * num_requests) or total["badly_hurt"] >= _FEW_SHARE * num_requests
