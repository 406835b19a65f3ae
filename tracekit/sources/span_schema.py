"""Our own span schema, as our engine and our vLLM plug-in write it. The store has already digested these spans."""

from tracekit.model.abilities import Ability
from tracekit.model.phases import PHASES
from tracekit.sources.source import Engine, Source

ENGINE = Engine(
    name="instrumented_engine",
    title="tracekit",
    flags={
        "token_budget": "--token-budget",
        "max_seqs": "--max-seqs",
        "num_blocks": "--num-blocks",
        "block_size": "--block-size",
        "chunked_prefill": "--chunked-prefill",
        "prefix_caching": "--prefix-caching",
        "policy": "--policy decode_first",
    },
)

_SQL = """
INSERT INTO _step_writers SELECT instance, getvariable('source') FROM _processes WHERE is_engine;

CREATE TEMP TABLE children AS
SELECT
    instance,
    child.* EXCLUDE process_id,
    (trace_id, parent_span_id) IN (
        SELECT (trace_id, span_id) FROM _digest_requests SEMI JOIN _processes USING (process_id)
    ) IS TRUE AS has_request
FROM _digest_request_children AS child JOIN _processes USING (process_id);

INSERT INTO _source_requests BY NAME
WITH stages AS (
    SELECT
        trace_id,
        parent_span_id AS span_id,
        max(end_ns) FILTER (name = 'tokenize') AS tokenized_ns,
        sum(end_ns - start_ns) FILTER (name = 'tokenize') AS tokenize_ns,
        min(start_ns) FILTER (name = 'queue') AS queued_ns
    FROM children GROUP BY ALL
)
SELECT
    instance,
    request.* EXCLUDE (process_id, is_closed, caller_span_id, frontend_ns, prefix_lengths, prefix_hashes, labels)
    REPLACE (
        coalesce(request_id, 'key-' || key) AS request_id,
        greatest(start_ns, if(is_closed, end_ns, last_ns)) AS end_ns
    ),
    coalesce(tokenized_ns, try(start_ns + frontend_ns)) AS tokenized_ns,
    tokenize_ns,
    queued_ns
FROM _digest_requests AS request JOIN _processes USING (process_id) LEFT JOIN stages USING (trace_id, span_id);

-- A transfer names its worker by id. It went to the process of that id that was nearest in time.
INSERT INTO _source_waits BY NAME
SELECT
    * EXCLUDE (parent_span_id, name, to_id, has_request, receiver),
    parent_span_id AS request_span_id,
    name AS state,
    coalesce(receiver, to_id) AS to_instance
FROM children LEFT JOIN (
    SELECT span_id, arg_min(process.instance, greatest(first_ns - end_ns, end_ns - last_ns, 0))
    FROM children JOIN _processes AS process ON given_id = to_id AND is_engine GROUP BY span_id
) AS receivers(span_id, receiver) USING (span_id)
WHERE name != 'tokenize';

INSERT INTO _source_problems
WITH
    unbroken AS (
        SELECT
            process_id,
            count(*) AS steps,
            steps_missing_before - lag(steps_missing_before, 1, 0) OVER in_order AS skipped,
            lag(max(end_ns), 1, 0) OVER in_order AS skipped_from_ns,
            min(start_ns) AS skipped_to_ns
        FROM _digest_steps GROUP BY process_id, steps_missing_before
        WINDOW in_order AS (PARTITION BY process_id ORDER BY steps_missing_before)
    ),
    steps AS (
        SELECT
            process_id,
            sum(steps) AS steps,
            sum(skipped) FILTER (was_read AND skipped_from_ns = 0) AS earlier_steps,
            sum(skipped) FILTER (was_read AND skipped_from_ns > 0) AS missing_steps
        FROM (
            SELECT *, NOT EXISTS (FROM _unread WHERE since_ns <= skipped_to_ns AND until_ns >= skipped_from_ns)
                AS was_read
            FROM unbroken
        )
        GROUP BY process_id
    ),
    requests AS (SELECT process_id, count(*) AS requests FROM _digest_requests WHERE is_closed GROUP BY ALL),
    of_changes AS (
        SELECT DISTINCT instance, true AS lists_changes FROM _run_resources
        WHERE _int(attributes, 'tracekit.schema.version') = 2
    ),
    orphans AS (
        SELECT instance, sum(spans) AS orphans
        FROM (
            SELECT instance, 1 AS spans FROM children WHERE NOT has_request
            UNION ALL
            SELECT instance, spans FROM _digest_token_spans AS child JOIN _processes USING (process_id)
            ANTI JOIN _source_requests AS request ON child.trace_id = request.trace_id AND parent_span_id = span_id
        )
        GROUP BY instance
    )
SELECT instance, noun, description, number
FROM _processes LEFT JOIN steps USING (process_id) LEFT JOIN requests USING (process_id)
LEFT JOIN orphans USING (instance) LEFT JOIN of_changes USING (instance), (VALUES
    (1, 'span', 'dropped on the way here, by the engine''s own count', lost_spans),
    (2, 'engine record', 'dropped before they became spans, by the engine''s own count', lost_records),
    (3, 'step', 'from before the trace begins, as when old files have been pruned', earlier_steps),
    (4, 'step', 'missing: step ids skip them', missing_steps),
    (5, 'step span', if(
        lists_changes,
        'left out for listing changes to a missing step, being malformed or repeating a step id',
        'left out for being malformed or repeating a step id'
    ), if(EXISTS (FROM _unread), NULL, step_spans - coalesce(steps, 0))),
    (6, 'request span', 'left out for lacking or repeating a request key', request_spans - coalesce(requests, 0)),
    (7, 'orphaned span', 'with no request to belong to', orphans),
    (8, 'backward span', 'with an end before the start', backward_spans)
) AS damage(position, noun, description, number)
ORDER BY position;

DROP TABLE children;
"""

SOURCE = Source(
    name="tracekit",
    engine=ENGINE,
    request_span=None,
    sql=_SQL,
    abilities=frozenset(Ability),
    phases=dict.fromkeys(PHASES, ()),
    omits="",
)
