"""Which causes cost enough to report. Every bar is a share or a number of the run's own steps."""

from collections.abc import Collection

from tracekit.store.database import Connection, row, rows

_TIME_SHARE = 0.10
_TTFT_SHARE = 0.50
_OVERSHOOT_SHARE = 0.20
# Targets are set at a percentile, so a few requests miss them on any day.
_MISSED_SHARE = 0.02
# Many requests hurt, or a few hurt badly. Any busy engine makes the odd request wait.
HURT_STEPS, _HURT_SHARE, _MIN_HURT = 10, 0.05, 3
_BADLY_HURT_STEPS, _BADLY_HURT_SHARE = 50, 0.01
# A cause this much cheaper than the first is most often its echo.
_ECHO_SHARE = 0.05

_TOTALS = """
    SELECT
        cause,
        sum(cost_ns)::BIGINT AS cost_ns,
        sum(time_share) AS time_share,
        sum(ttft_share) AS ttft_share,
        coalesce(sum(overshoot_share) FILTER (stage = 'ttft'), 0) AS ttft_overshoot_share,
        coalesce(sum(overshoot_share) FILTER (stage = 'stream'), 0) AS stream_overshoot_share,
        count(DISTINCT request_no) FILTER (felt_steps >= $1) AS hurt,
        count(DISTINCT request_no) FILTER (felt_steps >= $2) AS badly_hurt,
        count(DISTINCT request_no) FILTER (lost_steps >= $1) AS slowed
    FROM _harms GROUP BY cause ORDER BY 2 DESC, cause
"""
_REQUESTS = """
    SELECT
        count(*) AS all,
        count(*) FILTER (seen_ttft_over_ns > 0) AS ttft,
        count(*) FILTER (tpot_over_ns + itl_over_ns > 0) AS stream
    FROM _overshoots
"""


def significant_costs(db: Connection, comparisons: Collection[str]) -> dict[str, int]:
    """Cause to cost, costliest first. The causes in `comparisons` need only have slowed a few requests."""
    totals, requests = rows(db, _TOTALS, HURT_STEPS, _BADLY_HURT_STEPS), row(db, _REQUESTS)
    missed = [stage for stage in ("ttft", "stream") if requests[stage] > _MISSED_SHARE * requests["all"]]
    costs = {}
    for total in totals:
        hurts = (
            total["hurt"] >= max(_MIN_HURT, _HURT_SHARE * requests["all"])
            or total["badly_hurt"] >= _BADLY_HURT_SHARE * requests["all"]
            or (total["cause"] in comparisons and total["slowed"] >= _MIN_HURT)
        )
        if (
            any(total[f"{stage}_overshoot_share"] >= _OVERSHOOT_SHARE for stage in missed)
            or total["time_share"] >= _TIME_SHARE
            or total["ttft_share"] >= _TTFT_SHARE
            or (hurts and total["cost_ns"] >= _ECHO_SHARE * totals[0]["cost_ns"])
        ):
            costs[total["cause"]] = total["cost_ns"]
    return costs
