"""Latency targets, and how well a run met them."""

import math
from dataclasses import dataclass
from typing import Any

from tracekit.errors import TracekitError
from tracekit.store.database import Connection, row, rows

_OVERSHOOTS = {"ttft": "seen_ttft_over_ns", "tpot": "tpot_over_ns", "itl": "itl_over_ns"}


@dataclass(frozen=True)
class Targets:
    """Each applies to every request: its TTFT, its mean gap, and every one of its gaps."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    itl_ms: float | None = None

    def __post_init__(self) -> None:
        for name, target_ms in self.given.items():
            if not 0 < target_ms < math.inf:
                raise TracekitError(f"the {name.upper()} target must be above 0 ms, not {target_ms}")

    @property
    def given(self) -> dict[str, float]:
        return {name.removesuffix("_ms"): ms for name, ms in vars(self).items() if ms is not None}

    @property
    def stream_ns(self) -> float | None:
        """The tighter of the two targets on a stream."""
        return min((ms * 1e6 for ms in (self.tpot_ms, self.itl_ms) if ms), default=None)


def attainment(db: Connection, targets: Targets) -> dict[str, Any] | None:
    if not targets.given:
        return None
    report = row(
        db,
        """
        WITH turned_away AS (SELECT count(*) FROM _outside_failures WHERE request_no IS NULL)
        SELECT
            count(*) FILTER (is_good) AS met,
            count(*) FILTER (violates) + (FROM turned_away) AS violated,
            count(*) FILTER (is_unserved) + (FROM turned_away) AS unserved,
            count(*) FILTER (NOT is_good AND NOT violates) AS undecided,
            if(met = 0 AND undecided > 0, NULL, met / (count(*) + (FROM turned_away))) AS attainment,
            if(met = 0 AND undecided > 0, NULL, met * 1e9 / (SELECT served_ns FROM _period))
                AS requests_per_s_within_target
        FROM _overshoots JOIN requests USING (request_no)
        """,
    )
    for name, target_ms in targets.given.items():
        violators = f"SELECT request_no FROM _overshoots WHERE {_OVERSHOOTS[name]} > 0"
        phases = rows(
            db,
            f"""
            SELECT phase, sum(ns)::BIGINT AS ns
            FROM (
                SELECT request_no, stage, phase, ns FROM ledger
                UNION ALL
                SELECT request_no, 'ttft', 'outside_engine', coalesce(send_delay_ns, 0) + network_ttft_ns AS ns
                FROM clients WHERE ns > 0
            )
            WHERE stage = ? AND request_no IN ({violators}) GROUP BY phase ORDER BY 2 DESC
            """,
            "ttft" if name == "ttft" else "stream",
        )
        report[name] = {
            "target_ms": target_ms,
            **row(db, f"SELECT count(*) AS violated FROM ({violators})"),
            "violators_phases_ns": {found["phase"]: found["ns"] for found in phases},
        }
    return report
