"""Whether the trace is whole, and what it cannot show even so."""

from tracekit.database import Connection, row, rows, value
from tracekit.diagnosis import clocks
from tracekit.diagnosis.targets import Targets
from tracekit.sql.build import dialect
from tracekit.wording import count, duration, percent

PREDICTED = "Predicted by a what-if, not measured."
# Fewer decode-only steps than this pin the cost model down too loosely to trust.
_MIN_DECODE_STEPS = 10

_LOST = "SELECT sum(_int(attributes, 'tracekit.lost.{}')) FROM spans WHERE name = 'spans_lost'"
_DAMAGE = {
    "span": (_LOST.format("spans"), "dropped on the way here, by the engine's own count"),
    "engine record": (_LOST.format("records"), "dropped before they became spans, by the engine's own count"),
    "step": (
        """
        SELECT coalesce(sum(n), 0) FROM (
            SELECT max(steps_missing_before) AS n FROM _steps SEMI JOIN instances USING (instance) GROUP BY instance
        )
        """,
        "missing: step ids skip them",
    ),
    "step span": (
        "SELECT (SELECT count(*) FROM spans WHERE name = 'engine_step') - (SELECT count(*) FROM _steps)",
        "left out for being malformed or repeating a step id",
    ),
    "request span": (
        """
        SELECT (SELECT count(*) FROM spans WHERE name = 'request') - count(*)
        FROM _requests WHERE status != 'unfinished'
        """,
        "left out for lacking or repeating a request key",
    ),
    "orphaned span": (
        """
        SELECT count(*) FROM spans AS child
        ANTI JOIN _requests AS parent ON child.trace_id = parent.trace_id AND child.parent_span_id = parent.span_id
        WHERE name IN ('tokenize', 'queue', 'prefill_chunk', 'decode_step', 'preempted', 'kv_transfer')
        """,
        "with no request to belong to",
    ),
    "backward span": ("SELECT count(*) FROM spans WHERE end_ns < start_ns", "with an end before the start"),
    "unfinished request": (
        "SELECT count(*) FROM requests WHERE status = 'unfinished'",
        "with no request span, counted up to the instance's last record",
    ),
    "incomplete request": (
        "SELECT count(*) FROM _selected WHERE lacks_tokens",
        "with more output tokens than the steps in the trace produced",
    ),
    "unqueued request": (
        """
        SELECT count(*) FROM _selected
        WHERE queued_ns IS NULL AND (status = 'ok' OR first_step_ns IS NOT NULL)
        """,
        "with no queue span",
    ),
    "unannounced recomputation": ("SELECT count(*) FROM _unannounced_evictions", "with no preempted span"),
}
_CLIENT_DAMAGE = {
    "client request": ("SELECT count(*) FROM _unserved_clients", "with no span from the server, so in no latency here"),
    "planned request": (
        """
        SELECT sum(greatest(_int(resource.attributes, 'tracekit.client.planned_requests') - spans, 0))
        FROM _resources AS resource JOIN (
            SELECT resource_id, count(*) AS spans FROM _client_matches GROUP BY resource_id
            HAVING bool_or(span_id IN (SELECT span_id FROM _clients UNION SELECT span_id FROM _requests))
        ) USING (resource_id)
        """,
        "with no client span: the load is still running or was cut short, and those open longest may be missing",
    ),
}
# A file's damage is this run's concern unless all that the file holds is other runs'.
_FILE_PROBLEMS = """
    FROM store.file_problems
    WHERE list_has_any(resource_ids, (SELECT list(resource_id) FROM _run_resources))
        OR NOT list_has_any(resource_ids, (SELECT list(resource_id) FROM _resources SEMI JOIN _runs USING (run)))
    ORDER BY path
"""


def source(db: Connection) -> str:
    """Whose spans the run is made of: `engine` or `client`."""
    return "client" if dialect(db) == "client" else "engine"


def is_predicted(db: Connection) -> bool:
    return bool(value(db, "SELECT bool_or(is_predicted) FROM _instances"))


def has_replicas(db: Connection) -> bool:
    """Whether requests went to several instances, other than lives of one that followed each other."""
    query = """
        WITH lives AS (
            SELECT given_id, min(start_ns) < lag(max(end_ns)) OVER (ORDER BY min(start_ns)) AS is_beside_another
            FROM _selected JOIN _lives USING (instance) GROUP BY given_id, instance
        )
        SELECT count(DISTINCT given_id) > 1 OR bool_or(is_beside_another) FROM lives
    """
    return bool(value(db, query))


def problems(db: Connection) -> list[str]:
    found = [problem for file in rows(db, _FILE_PROBLEMS) for problem in file["problem"].split("\n")]
    found += clocks.problems(db)
    is_ours = dialect(db) == "tracekit"
    queries = (_DAMAGE if is_ours else {}) | _CLIENT_DAMAGE
    counts = [] if is_ours else db.execute("FROM _raw_problems").fetchall()
    counts += [(noun, description, value(db, query)) for noun, (query, description) in queries.items()]
    return found + [f"{count(number, noun)} {description}." for noun, description, number in counts if number]


def remarks(db: Connection) -> list[str]:
    """On how the trace was read. None of this is damage."""
    query = "SELECT given_id, max(life_no) AS lives FROM _lives GROUP BY ALL HAVING lives > 1 ORDER BY 1"
    found = [
        f"{name} is the id of {lives} engine processes; the later ones are {name}#2 and so on."
        for name, lives in db.execute(query).fetchall()
    ]
    if warm_ups := value(db, "SELECT count(*) FROM _warm_ups"):
        found.append(f"{count(warm_ups, 'warm-up request')} of the load tool's left out.")
    return found


def unexplained_share(db: Connection) -> float:
    return value(db, "SELECT sum(ns) FILTER (phase = 'unexplained') / sum(ns) FROM ledger") or 0.0


def cannot_tell(db: Connection, targets: Targets) -> list[str]:
    limits = []
    seen = row(
        db,
        """
        SELECT
            (SELECT sum(ns) FROM ledger WHERE phase = 'unexplained') AS unexplained_ns,
            (SELECT count(DISTINCT (instance, key)) FROM _members JOIN _steps USING (step_no) WHERE request_no IS NULL)
                AS strangers,
            (SELECT count(*) FROM _requests) AS requests,
            (SELECT count(*) FROM steps) AS steps,
            (SELECT count(*) FROM requests WHERE status IN ('refused', 'failed')) AS unserved,
            (SELECT count(miss_reason) FROM requests) AS miss_reasons,
            (SELECT min(decode_only_steps) FROM cost_models WHERE instance IN (
                SELECT instance FROM steps WHERE is_estimate AND decode_seqs > 0
            )) AS decode_only_steps
        """,
    )
    if (share := unexplained_share(db)) >= 0.005:
        limits.append(
            f"Where {duration(seen['unexplained_ns'])} of request time ({percent(share)}) went: spans are missing."
        )
    if not seen["steps"]:
        limits.append("What the engine was doing: there are no engine_step spans, so no token times or blame either.")
    if seen["unserved"]:
        limits.append("Why requests were refused or failed: see their spans' status_message, or the engine's log.")
    if seen["strangers"]:
        coverage = seen["requests"] / (seen["requests"] + seen["strangers"])
        limits.append(
            f"Throughput, percentiles and culprits for the whole load: the trace covers {percent(coverage)} of the "
            f"requests that ran, and {seen['strangers']:,} appear only as members of steps."
        )
    if seen["decode_only_steps"] is not None and seen["decode_only_steps"] < _MIN_DECODE_STEPS:
        limits.append(
            "How mixed steps divide between decode and prompt, except roughly: the cost model rests on only "
            f"{count(seen['decode_only_steps'], 'decode-only step')}."
        )
    if value(db, "SELECT bool_or(engine = 'vllm') FROM instances"):
        limits.append(
            "What vLLM's API server did: the plug-in sees neither refusals nor the sending of tokens, and where the "
            "frontend ends and the queue begins is estimated, to within a step."
        )
    if has_replicas(db):
        limits.append(
            "Whether a prompt that missed the cache on one instance was cached on another, as when a router scatters "
            "conversations: each instance's spans know only its own prompts."
        )
    if not seen["miss_reasons"]:
        limits.append("Whether prefix reuse was missed: no request records a miss reason.")
    return limits + missing_inputs(db, targets)


def missing_inputs(db: Connection, targets: Targets) -> list[str]:
    """What no engine's spans can show by themselves."""
    limits = clocks.cannot_tell(db)
    if not value(db, "SELECT count(*) FROM _clients"):
        limits.append("Whether clients saw worse than the engine did: there are no client_request spans.")
    if not targets.ttft_ms:
        limits.append("Whether prompts are simply too long: that needs a target (--slo-ttft-ms).")
    if not targets.stream_ns:
        limits.append("Whether decoding is simply too slow: that needs a target (--slo-tpot-ms or --slo-itl-ms).")
    return limits
