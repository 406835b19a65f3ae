"""What a replay of an incident assumes, or lacks, whatever is changed in it."""

from typing import Any

from tracekit.prediction.incident import Deployment
from tracekit.prediction.settings import spelled
from tracekit.present.numbers import count
from tracekit.store.database import Connection, row, value


def caveats_of(
    db: Connection, found: list[dict[str, Any]], deployments: list[Deployment], inferred: dict[str, Any] | None
) -> list[str]:
    seen = row(
        db,
        """
        SELECT
            (SELECT count(*) FROM requests WHERE status != 'ok') AS cut,
            (SELECT count(DISTINCT (instance, key)) FROM _stretches
             JOIN (SELECT instance, min(step_no) AS first_no, max(step_no) AS last_no FROM steps GROUP BY ALL)
                USING (instance)
             WHERE request_no IS NULL AND first_step_no <= last_no AND last_step_no >= first_no) AS strangers,
            bool_or(engine != 'instrumented_engine' OR policy = 'other') AS is_foreign,
            bool_or(is_predicted) AS is_predicted
        FROM instances
        """,
    )
    clients = sum(deployment.closed_loop.clients for deployment in deployments if deployment.closed_loop)
    has_remote = any(request["remote_tokens"] for request in found)
    hides_sharing = not has_remote and all(deployment.most_shared_tokens is None for deployment in deployments)
    others = [request["request_no"] for request in found if not request["is_scored"]]
    bystanders = value(db, "SELECT count(*) FROM _bystanders WHERE request_no IN (SELECT unnest(?::BIGINT[]))", others)
    warnings = {
        f"Figures are for the selected requests. The replay also holds the {count(bystanders, 'other request')} that "
        "shared their instances, and a change of rate applies to all.": bystanders,
        "The trace has no steps, so their cost is estimated from the requests' times.": inferred is not None,
        f"These settings were inferred: {spelled(inferred or {})}. Correct any with --recorded NAME=VALUE.": inferred,
        f"This is a closed loop of {count(clients, 'client')}: each sends when its last request ends, and rate "
        "multiplies their number.": clients,
        "Each request keeps its recorded cache hits, and the tokens that a KV connector supplied.": has_remote,
        "Each request waits for its grammar or its remote KV as long as it did.": any(r["held_ns"] for r in found),
        "Each request's drafts are made and accepted as they were.": any(one.speculates for one in deployments),
        "The trace does not record who shares a prefix, so each request's cache hits are held as they were, in "
        "blocks of its own.": hides_sharing and any(request["cached_tokens"] for request in found),
        f"{count(seen['cut'], 'request')} did not complete: the refused are left out, and the rest stop where they "
        "were cut off.": seen["cut"],
        f"{count(seen['strangers'], 'request')} shared these steps from outside the trace. The replay lacks their "
        "load.": seen["strangers"],
        "Our scheduler stands in for the one that made this trace.": seen["is_foreign"],
        "This trace is itself a prediction, so the replay's match with it proves nothing.": seen["is_predicted"],
    }
    return [warning for warning, applies in warnings.items() if applies]
