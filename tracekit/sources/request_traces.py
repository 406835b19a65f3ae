"""Our own request traces without the engine's timeline, as a backend's download or its sample holds them.

Their chunk and decode spans time each request's own steps, but not who else was in them. So this source takes over,
from the span schema's, the instances that lack many of their steps.
"""

from tracekit.model.abilities import Ability
from tracekit.model.instances import REQUEST_TRACES
from tracekit.model.phases import PHASES
from tracekit.sources.source import Phases, Source
from tracekit.sources.span_schema import ENGINE
from tracekit.store.database import Connection, script, value

_PHASES: Phases = dict.fromkeys(PHASES, ()) | {
    "prefill": ("prefill_wait", "host"),
    "decode": ("interference", "host"),
    "recompute": ("host",),
}
_OVERLAPS_ANOTHER = """
    request_no IN (
        SELECT request_no FROM _all_requests
        QUALIFY start_ns < max(end_ns) OVER (
            PARTITION BY instance ORDER BY request_no ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        )
    )
"""
# With less than this share of their requests' steps, the requests' own spans tell more than the steps that are left.
_LEAST_SHARE = 0.8
LACKING_PROCESSES = f"""
    SELECT process_id FROM (SELECT process_id, sum(spans) AS own FROM _digest_token_spans GROUP BY ALL)
    LEFT JOIN (
        SELECT process_id, sum(last_position - first_position + 1) AS recorded FROM _digest_stretches
        SEMI JOIN _digest_requests USING (process_id, key) GROUP BY ALL
    ) USING (process_id)
    WHERE coalesce(recorded, 0) < {_LEAST_SHARE} * own
"""
"""Those that may lack steps. By the digest alone, so that a whole trace costs no pass over its spans."""
_MAY_LACK_STEPS = f"SELECT count(*) FROM ({LACKING_PROCESSES}) SEMI JOIN _processes USING (process_id)"
# Pools pass requests to each other, so they are read alike. What was not read of a lake or a backend is not missed.
_FIND_UNTIMED = f"""
    CREATE TEMP TABLE untimed_instances AS
    WITH
        own AS (
            SELECT instance, _int(attributes, 'tracekit.step.id') AS step_id FROM _spans AS span
            WHERE name IN ('prefill_chunk', 'decode_step') AND parent_span_id IN (SELECT span_id FROM _source_requests)
                AND NOT EXISTS (FROM _unread WHERE start_ns BETWEEN since_ns AND until_ns)
        ),
        recorded AS (SELECT instance, step_id, 1 AS one FROM _digest_steps JOIN _processes USING (process_id)),
        shares AS (
            SELECT instance, count(one) / count(*) AS share FROM own LEFT JOIN recorded USING (instance, step_id)
            GROUP BY instance
        ),
        roles AS (
            SELECT instance, bool_or(_text(attributes, 'tracekit.engine.role') IN ('prefill', 'decode')) AS is_pool
            FROM _run_resources SEMI JOIN _step_writers USING (instance) GROUP BY instance
        )
    SELECT instance FROM roles LEFT JOIN shares USING (instance)
    QUALIFY min(share) OVER (PARTITION BY if(is_pool, NULL, instance)) < {_LEAST_SHARE}
"""

SOURCE = Source(
    name=REQUEST_TRACES,
    engine=ENGINE,
    request_span=None,
    sql=script(__package__, "request_traces"),
    abilities=frozenset({Ability.STAGES, Ability.TOKEN_TIMES, Ability.PREEMPTIONS, Ability.CACHE_HITS}),
    phases={phase: hidden for phase, hidden in _PHASES.items() if phase != "interference"},
    other_phases={_OVERLAPS_ANOTHER: _PHASES},
)


def take_over(db: Connection) -> None:
    """After the span schema's source has read the requests."""
    if not (value(db, "SELECT 1 FROM _digest_token_spans LIMIT 1") and value(db, _MAY_LACK_STEPS)):
        return
    db.execute(_FIND_UNTIMED)
    if value(db, "SELECT count(*) FROM untimed_instances"):
        db.execute("SET VARIABLE source = ?", [SOURCE.name])
        db.execute(SOURCE.sql)
    db.execute("DROP TABLE untimed_instances")
