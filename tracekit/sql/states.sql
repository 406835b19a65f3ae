-- Cuts each request into intervals that do not overlap, each with one state.

-- One row per eviction. One with no span was still waiting when the trace ended.
CREATE TABLE _preemptions AS
WITH
    closed AS (FROM _child_spans WHERE name = 'preempted' AND request_no IS NOT NULL),
    announced AS (SELECT instance, step_id, start_ns, unnest(preempted_keys) AS key FROM _step_spans)
SELECT request_no, instance, span_id, step_id, start_ns, end_ns, by_key, discarded_tokens FROM closed
UNION ALL BY NAME
SELECT request_no, announced.instance, step_id, announced.start_ns, request.end_ns
FROM announced
JOIN _keys USING (instance, key)
JOIN _requests AS request USING (request_no)
ANTI JOIN closed USING (request_no, step_id)
WHERE status = 'unfinished' AND announced.start_ns >= last_step_ns;

-- Each step of a request that ever recomputed, beside its previous one.
CREATE TABLE _recomputing_steps AS
SELECT
    request_no,
    kind,
    start_ns,
    end_ns,
    lag(end_ns) OVER in_order AS previous_end_ns,
    lag(kind) OVER in_order = 'recompute'
        AND lag(context_tokens + new_tokens) OVER in_order <= context_tokens AS continues
FROM _members JOIN _steps USING (step_no)
WHERE request_no IN (SELECT request_no FROM _members WHERE kind = 'recompute')
WINDOW in_order AS (PARTITION BY request_no ORDER BY start_ns, step_no);

-- It starts to recompute, so it was evicted, but no `preempted` span says when.
CREATE TABLE _unannounced_evictions AS
FROM _recomputing_steps AS step
WHERE kind = 'recompute' AND NOT continues AND NOT EXISTS (
    FROM _preemptions AS p
    WHERE p.request_no = step.request_no AND p.end_ns >= previous_end_ns AND p.start_ns <= step.start_ns
);

-- Every claim on a request's time. Where claims overlap, the lowest rank wins.
CREATE TABLE _claims AS
SELECT request_no, 1 AS rank, 'preempted' AS state, start_ns, end_ns FROM _preemptions
UNION ALL
SELECT request_no, 2, name, start_ns, end_ns FROM _child_spans WHERE name = 'kv_transfer'
UNION ALL
SELECT request_no, 3, name, start_ns, end_ns FROM _child_spans WHERE name = 'queue'
UNION ALL
-- A `queue` span is written when the wait ends, so a request still waiting has none.
SELECT request_no, 3, 'queue', tokenized_ns, end_ns
FROM _requests WHERE status = 'unfinished' AND queued_ns IS NULL AND first_step_ns IS NULL
UNION ALL
SELECT request_no, 4, 'frontend', start_ns, CASE
    WHEN queued_ns IS NOT NULL THEN queued_ns
    WHEN status IN ('refused', 'aborted', 'failed') AND first_step_ns IS NULL THEN end_ns
    ELSE tokenized_ns
END
FROM _requests
UNION ALL
-- Its `queue` span is missing.
SELECT request_no, 5, 'unexplained', start_ns, coalesce(first_step_ns, end_ns) FROM _requests WHERE queued_ns IS NULL
UNION ALL
SELECT request_no, 5, 'unexplained', previous_end_ns, start_ns FROM _unannounced_evictions
UNION ALL
-- It may have been skipped since its last step, or have ended and lost its `request` span.
SELECT request_no, 5, 'unexplained', last_step_ns, end_ns FROM _requests WHERE status = 'unfinished'
UNION ALL
-- What looks like delivery may be its last tokens, in steps that are missing.
SELECT request_no, 5, 'unexplained', start_ns, end_ns
FROM (
    WITH tails AS (
        SELECT request_no, instance, coalesce(last_step_ns, start_ns) AS start_ns, end_ns
        FROM _requests WHERE lacks_tokens
    )
    FROM _on_clocks(tails) WHERE unknown_ns > 0 OR host_ns < end_ns - start_ns
)
UNION ALL
SELECT request_no, 6, 'delivery', last_token_ns, end_ns FROM _requests WHERE status = 'ok'
UNION ALL
SELECT request_no, 7, 'recomputing', if(continues, previous_end_ns, start_ns), end_ns
FROM _recomputing_steps WHERE kind = 'recompute'
UNION ALL
SELECT request_no, 8, 'streaming', first_token_ns, end_ns FROM _requests
UNION ALL
SELECT request_no, 9, 'prefilling', start_ns, end_ns FROM _requests;

CREATE MACRO _winning_claims(all_claims) AS TABLE
WITH
    claims AS (FROM query_table(all_claims) WHERE end_ns > start_ns),
    edges AS (SELECT DISTINCT request_no, unnest([start_ns, end_ns]) AS at_ns FROM claims),
    pieces AS (
        SELECT
            request_no,
            at_ns AS start_ns,
            lead(at_ns) OVER (PARTITION BY request_no ORDER BY at_ns) AS end_ns,
            if(at_ns >= first_token_ns, 'stream', 'ttft') AS stage
        FROM edges JOIN _requests AS request USING (request_no)
        WHERE at_ns BETWEEN request.start_ns AND request.end_ns
    )
SELECT piece.*, arg_min(state, rank) AS state
FROM pieces AS piece JOIN claims AS claim USING (request_no)
WHERE piece.start_ns >= claim.start_ns AND piece.end_ns <= claim.end_ns
GROUP BY ALL;

CREATE TABLE _states AS
WITH placed AS (
    SELECT decided.*, instance
    FROM _winning_claims(_claims) AS decided
    ASOF JOIN _stays AS stay ON decided.request_no = stay.request_no AND start_ns >= since_ns
)
SELECT row_number() OVER (ORDER BY request_no, start_ns) AS state_no, * FROM _on_clocks(placed);
