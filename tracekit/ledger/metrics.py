"""The selection's headline figures."""

from typing import Any

from tracekit.model.instances import is_predicted, viewpoint
from tracekit.store.database import Connection, row


def metrics(db: Connection) -> dict[str, Any]:
    statuses = db.execute("SELECT status, count(*) FROM requests GROUP BY status ORDER BY 2 DESC, 1").fetchall()
    return {
        "source": viewpoint(db),
        "predicted": is_predicted(db),
        "statuses": dict(statuses),
        **row(db, "FROM metrics"),
    }
