"""Damage to the trace, and requests that failed where no engine saw it."""

from tracekit.diagnosis import clocks
from tracekit.diagnosis.facts import Fact
from tracekit.model.abilities import Ability
from tracekit.model.instances import any_can
from tracekit.store.database import Connection, row, rows, value

# A file's damage is this run's concern unless all that the file holds is other runs'.
_IN_FILES = """
    SELECT problem FROM store.file_problems
    WHERE list_has_any(resource_ids, (SELECT list(resource_id) FROM _run_resources))
        OR NOT list_has_any(resource_ids, (SELECT list(resource_id) FROM _resources SEMI JOIN _runs USING (run)))
    ORDER BY path
"""
_IN_SPANS = """
    SELECT noun, description, sum(number) FROM _source_problems
    WHERE instance IN (SELECT instance FROM _instances EXCEPT SELECT instance FROM _scoped_instances) IS NOT TRUE
    GROUP BY noun, description ORDER BY min(rowid)
"""
_BESIDE_STEPS = {
    ("unfinished request", "with no request span, counted up to the instance's last record"): (
        "SELECT count(*) FROM requests WHERE status = 'unfinished'"
    ),
    ("incomplete request", "with more output tokens than the steps in the trace produced"): (
        "SELECT count(*) FROM _selected WHERE lacks_tokens"
    ),
    ("unqueued request", "with no queue span"): """
        SELECT count(*) FROM _selected
        WHERE method = 'steps' AND queued_ns IS NULL AND (status = 'ok' OR first_step_ns IS NOT NULL)
    """,
    ("unannounced recomputation", "with no preempted span"): (
        "SELECT count(*) FROM _unannounced_evictions SEMI JOIN requests USING (request_no)"
    ),
}
_AT_CLIENTS = {
    ("client request", "with no span from the server, so in no latency here"): (
        "SELECT count(*) FROM _unserved_clients WHERE _is_selected(NULL, start_ns)"
    ),
    (
        "planned request",
        "with no client span: the load is still running or was cut short, and those open longest may be missing",
    ): """
        SELECT sum(greatest(_int(resource.attributes, 'tracekit.client.planned_requests') - spans, 0))
        FROM _resources AS resource JOIN (
            SELECT resource_id, count(*) AS spans FROM _client_matches GROUP BY resource_id
            HAVING bool_or(span_id IN (SELECT span_id FROM _all_clients UNION SELECT span_id FROM _all_requests))
        ) USING (resource_id)
    """,
}


def problems(db: Connection) -> list[Fact]:
    lines = [line for file in rows(db, _IN_FILES) for line in file["problem"].split("\n")]
    queries = (_BESIDE_STEPS if any_can(db, Ability.STEPS) else {}) | _AT_CLIENTS
    counts = db.execute(_IN_SPANS).fetchall() + [(*what, value(db, query)) for what, query in queries.items()]
    return [
        *(Fact("{line}", line=line) for line in lines),
        *clocks.problems(db),
        *(Fact("{n:{noun}} {what}.", n=n, noun=noun, what=what) for noun, what, n in counts if n),
    ]


def outside_failures(db: Connection) -> Fact | None:
    failed = row(
        db,
        """
        SELECT count(*) AS total, count(request_no) AS seen, total - seen AS unseen, mode(error) AS error
        FROM _outside_failures
        """,
    )
    if not failed["total"]:
        return None
    ways = {"unseen": "{unseen:,} never reached it", "seen": "{seen:,} broke after it"}
    most_often = " (most often: {error})." if failed["error"] else "."
    return Fact(
        "{total:request} failed between client and engine: {ways}" + most_often,
        **failed,
        ways=[Fact(way, **failed) for name, way in ways.items() if failed[name]],
    )
