-- Cuts each request into intervals that do not overlap, each with one state.
-- This method runs first, so `_requests` and `_preemptions` hold only its own.

-- One row per eviction. One with no span was still waiting when the trace ended.
INSERT INTO _preemptions BY NAME
WITH
    closed AS (FROM _waits WHERE state = 'preempted' AND method = 'steps'),
    announced AS (SELECT instance, step_id, span_start_ns AS start_ns, unnest(preempted_keys) AS key FROM _steps)
SELECT request_no, instance, span_id, step_id, start_ns, end_ns, by_key, discarded_tokens FROM closed
UNION ALL BY NAME
SELECT request_no, announced.instance, step_id, announced.start_ns, request.end_ns
FROM announced
JOIN _keys USING (instance, key)
JOIN _requests AS request USING (request_no)
ANTI JOIN closed USING (request_no, step_id)
WHERE status = 'unfinished' AND announced.start_ns >= last_step_ns;

-- Each stretch of a request that ever recomputed, beside its previous one.
CREATE TEMP TABLE _recomputing_steps AS
SELECT
    request_no,
    kind,
    start_ns,
    end_ns,
    lag(end_ns) OVER in_order AS previous_end_ns,
    lag(kind) OVER in_order = 'recompute'
        AND lag(context_tokens + new_tokens) OVER in_order <= context_tokens AS continues
FROM _own_stretches
WHERE request_no IN (SELECT request_no FROM _own_stretches WHERE kind = 'recompute')
WINDOW in_order AS (PARTITION BY request_no ORDER BY start_ns, first_step_no);

-- It starts to recompute, so it was evicted, but no `preempted` span says when.
CREATE TEMP TABLE _unannounced_evictions AS
FROM _recomputing_steps AS step
WHERE kind = 'recompute' AND NOT continues AND NOT EXISTS (
    FROM _preemptions AS p
    WHERE p.request_no = step.request_no AND p.end_ns >= previous_end_ns AND p.start_ns <= step.start_ns
);

-- Every claim on a request's time. Where claims overlap, the lowest rank wins.
CREATE TEMP VIEW _claims AS
SELECT request_no, 1 AS rank, 'preempted' AS state, start_ns, end_ns FROM _preemptions
UNION ALL
SELECT request_no, 2, state, start_ns, end_ns FROM _waits WHERE state = 'kv_transfer' AND method = 'steps'
UNION ALL
SELECT request_no, 3, state, start_ns, end_ns FROM _waits WHERE state = 'queue' AND method = 'steps'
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
    FROM _on_clocks('tails') WHERE unknown_ns > 0 OR host_ns < end_ns - start_ns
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

-- In stages, so that the memory of each is free again for the next.
CREATE TEMP TABLE _won_pieces AS FROM _winning_claims('_claims');

CREATE TEMP TABLE _placed_pieces AS
WITH moves AS (
    SELECT stay.* FROM _stays AS stay
    SEMI JOIN (SELECT request_no FROM _stays GROUP BY ALL HAVING min(instance) != max(instance)) USING (request_no)
)
SELECT piece.*, coalesce(move.instance, request.instance) AS instance
FROM _won_pieces AS piece JOIN _requests AS request USING (request_no)
ASOF LEFT JOIN moves AS move ON piece.request_no = move.request_no AND piece.start_ns >= since_ns;

DROP TABLE _won_pieces;

INSERT INTO _states BY NAME
WITH numbered AS (SELECT rowid AS state_no, * FROM _placed_pieces) FROM _on_clocks('numbered');

DROP TABLE _placed_pieces;
