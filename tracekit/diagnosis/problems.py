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
_STEPLESS = """
    SELECT name, count(*) AS requests FROM _selected SEMI JOIN _stepless_instances USING (instance)
    JOIN _instance_names USING (instance) GROUP BY name ORDER BY name
"""
_UNREAD_BACKLOGS = """
    SELECT DISTINCT name, since_ns AS read_at_ns, if(EXISTS (FROM _pulls), 'the pull', 'reading of the lake') AS reading
    FROM _admissions SEMI JOIN _picked USING (request_no) JOIN _instance_names USING (instance), _excerpt
    WHERE backlog_ns < since_ns AND waiting_ns > since_ns + if(EXISTS (FROM _pulls), 0, 15e9) ORDER BY name
"""
# A client's first token is early if it beat the engine's by a step and a tenth, which no clock's error explains.
_FALSE_FIRST_TOKENS = """
    SELECT count(*) AS number, median(client.ttft_ns) AS client_ns, median(request.ttft_ns) AS engine_ns
    FROM clients AS client JOIN requests AS request USING (request_no) JOIN _typical_steps USING (instance)
    WHERE -network_ttft_ns > greatest(typical_step_ns, request.ttft_ns / 10)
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
        "SELECT count(*) FROM _picked_unserved_clients"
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
        WHERE NOT EXISTS (FROM _excerpt)
    """,
}


def problems(db: Connection) -> list[Fact]:
    lines = [line for file in rows(db, _IN_FILES) for line in file["problem"].split("\n")]
    queries = (_BESIDE_STEPS if any_can(db, Ability.STEPS) else {}) | _AT_CLIENTS
    counts = db.execute(_IN_SPANS).fetchall() + [(*what, value(db, query)) for what, query in queries.items()]
    return [
        *(Fact("{line}", line=line) for line in lines),
        *clocks.problems(db),
        *(Fact("{name} has {requests:request} and no engine_step span.", **one) for one in rows(db, _STEPLESS)),
        *filter(None, [false_first_tokens(db)]),
        *(Fact("{n:{noun}} {what}.", n=n, noun=noun, what=what) for noun, what, n in counts if n),
    ]


def unread_backlogs(db: Connection) -> list[Fact]:
    """It needs the delays."""
    template = (
        "{name} already had a queue at {read_at_ns}, where {reading} began. What built it up was not seen, "
        "so the cause named may be only a symptom: give an earlier --since."
    )
    return [Fact(template, **one) for one in rows(db, _UNREAD_BACKLOGS)]


def false_first_tokens(db: Connection) -> Fact | None:
    early = row(db, _FALSE_FIRST_TOKENS)
    template = (
        "{number:client} saw a first token before the engine made it, typically at {client_ns} against {engine_ns}. "
        "They may count a chunk with no text, so their TTFT is too low."
    )
    return Fact(template, **early) if early["number"] else None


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
