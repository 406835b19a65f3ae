"""Which causes cost enough to report. Every bar is a share or a number of the run's own steps."""

from tracekit.database import Connection, rows

_TIME_SHARE = 0.10
_TTFT_SHARE = 0.50
_HURT_SHARE = 0.01
_HURT_STEPS = 10
_OVERSHOOT_SHARE = 0.20
# A cause this much cheaper than the first is most often its echo.
_ECHO_SHARE = 0.05


def significant_costs(db: Connection) -> dict[str, int]:
    """Cause to cost, costliest first."""
    totals = rows(db, "FROM _cause_totals(?)", _HURT_STEPS)
    return {
        total["cause"]: total["cost_ns"]
        for total in totals
        if total["overshoot_share"] >= _OVERSHOOT_SHARE
        or total["time_share"] >= _TIME_SHARE
        or total["ttft_share"] >= _TTFT_SHARE
        or (total["hurt_share"] >= _HURT_SHARE and total["cost_ns"] >= _ECHO_SHARE * totals[0]["cost_ns"])
    }
