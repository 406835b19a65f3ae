"""Which causes cost enough to report. Every bar is a share or a number of the run's own steps."""

from tracekit.store.database import Connection, rows, value

_TIME_SHARE = 0.10
_TTFT_SHARE = 0.50
_OVERSHOOT_SHARE = 0.20
# Many requests hurt, or a few hurt badly. Any busy engine makes the odd request wait.
_HURT_STEPS, _HURT_SHARE, _MIN_HURT = 10, 0.05, 3
_BADLY_HURT_STEPS, _BADLY_HURT_SHARE = 50, 0.01
# A cause this much cheaper than the first is most often its echo.
_ECHO_SHARE = 0.05

_TOTALS = """
    SELECT
        cause,
        sum(cost_ns)::BIGINT AS cost_ns,
        sum(time_share) AS time_share,
        sum(ttft_share) AS ttft_share,
        greatest(sum(overshoot_share) FILTER (stage = 'ttft'), sum(overshoot_share) FILTER (stage = 'stream'), 0)
            AS overshoot_share,
        count(DISTINCT request_no) FILTER (felt_steps >= ?) AS hurt,
        count(DISTINCT request_no) FILTER (felt_steps >= ?) AS badly_hurt
    FROM _harms GROUP BY cause ORDER BY 2 DESC, cause
"""


def significant_costs(db: Connection) -> dict[str, int]:
    """Cause to cost, costliest first."""
    totals = rows(db, _TOTALS, _HURT_STEPS, _BADLY_HURT_STEPS)
    num_requests = value(db, "SELECT count(*) FROM requests")
    costs = {}
    for total in totals:
        hurts = (
            total["hurt"] >= max(_MIN_HURT, _HURT_SHARE * num_requests)
            or total["badly_hurt"] >= _BADLY_HURT_SHARE * num_requests
        )
        if (
            total["overshoot_share"] >= _OVERSHOOT_SHARE
            or total["time_share"] >= _TIME_SHARE
            or total["ttft_share"] >= _TTFT_SHARE
            or (hurts and total["cost_ns"] >= _ECHO_SHARE * totals[0]["cost_ns"])
        ):
            costs[total["cause"]] = total["cost_ns"]
    return costs
