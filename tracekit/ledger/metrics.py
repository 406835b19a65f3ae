"""The selection's headline figures."""

from typing import Any

from tracekit.model.instances import is_predicted, viewpoint
from tracekit.store.database import Connection, row, value

# Accepted drafts come several to a step, and ITL counts a gap of 0 between them.
_BURST_GAP = """
    WITH gaps AS (SELECT 0 AS part, gap_ns, number FROM _gaps WHERE gap_ns > 0)
    SELECT _in_ms(p50_ns, p90_ns, p99_ns) FROM _gap_percentiles('gaps')
"""


def metrics(db: Connection) -> dict[str, Any]:
    statuses = db.execute("SELECT status, count(*) FROM requests GROUP BY status ORDER BY 2 DESC, 1").fetchall()
    has_bursts = value(
        db, "SELECT EXISTS (FROM _token_runs SEMI JOIN _selected USING (request_no) WHERE extra_tokens > 0)"
    )
    return {
        "source": viewpoint(db),
        "predicted": is_predicted(db),
        "statuses": dict(statuses),
        **row(db, "FROM metrics"),
        **({"burst_gap_ms": value(db, _BURST_GAP)} if has_bursts else {}),
    }
