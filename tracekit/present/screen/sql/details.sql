-- What it takes to draw the requests in `_detailed`, in the times in `_detailed_periods`. Each query is a table of the pack.

-- ledger
SELECT request_no, stage, phase, ns AS booked_ns, is_estimate FROM _ledger SEMI JOIN _detailed USING (request_no)
ORDER BY stage, phase, request_no;

-- queue_reasons
SELECT request_no, reason, ns AS waited_ns FROM _queue_reasons SEMI JOIN _detailed USING (request_no)
ORDER BY reason, request_no;

-- states
FROM _shown_states SEMI JOIN _detailed USING (request_no) ORDER BY request_no, start_ns;

-- stretches
WITH own AS (
    SELECT
        request_no, kind, first_step_no, last_step_no, output_tokens > 0 AS makes_tokens,
        -- Under speculation, each step is a stretch of its own.
        (kind, makes_tokens, first_step_no - 1) IS DISTINCT FROM lag((kind, makes_tokens, last_step_no)) OVER in_order
            AS is_new
    FROM _stretches SEMI JOIN _detailed USING (request_no)
    WINDOW in_order AS (PARTITION BY request_no ORDER BY first_step_no)
)
SELECT request_no, kind, makes_tokens, min(first_step_no) AS step_no, max(last_step_no) - step_no + 1 AS num_steps
FROM (SELECT *, sum(is_new::INT) OVER (PARTITION BY request_no ORDER BY first_step_no) AS part FROM own)
GROUP BY request_no, kind, makes_tokens, part ORDER BY request_no, step_no;

-- steps
SELECT
    step_no, instance, step_id AS step_id_no, start_ns, end_ns, prompt_ns, prompt_tokens, decode_seqs, num_waiting,
    wait_reason, has_successor, is_estimate, is_batch, num_steps
FROM _detailed_steps ORDER BY instance, start_ns, step_no;

-- shares
FROM _shown_shares SEMI JOIN _detailed_steps USING (step_no) ORDER BY step_no, share_ns DESC, new_tokens DESC, request_no;

-- pauses
SELECT instance, start_ns, end_ns, reason FROM _pauses AS pause
SEMI JOIN _detailed_periods AS period
    ON period.instance = pause.instance AND pause.end_ns > since_ns AND pause.start_ns < until_ns
ORDER BY instance, start_ns;

-- preemptions
SELECT evicted.request_no, evicted.instance, step_id, start_ns, end_ns, keys.request_no AS by_request, discarded_tokens
FROM _preemptions AS evicted SEMI JOIN _detailed USING (request_no)
LEFT JOIN _keys AS keys ON keys.instance = evicted.instance AND keys.key = by_key
ORDER BY start_ns;

-- gaps
WITH unstepped AS (FROM _detailed SEMI JOIN (FROM _requests WHERE method != 'steps') USING (request_no))
SELECT request_no, time_ns - gap_ns AS start_ns, time_ns AS end_ns
FROM _token_runs SEMI JOIN unstepped USING (request_no) WHERE gap_ns IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY request_no ORDER BY gap_ns DESC, time_ns) <= 200_000 / (SELECT count(*) FROM unstepped)
ORDER BY request_no, start_ns;
