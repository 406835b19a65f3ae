-- Requests, tokens and batches of the instances without steps, as their source timed them.

INSERT INTO _token_runs (request_no, token_no, num_tokens, step_no, time_ns, gap_ns, is_first)
SELECT request_no, token_no, 1, step_no, time_ns, gap_ns, token_no = 1
FROM _timed_tokens SEMI JOIN _context USING (request_no);

INSERT INTO _requests BY NAME
WITH gaps AS (SELECT request_no, max(gap_ns) AS worst_gap_ns FROM _timed_tokens GROUP BY ALL)
SELECT
    request.* REPLACE (coalesce(output_tokens, if(first_token_ns IS NULL AND status != 'ok', 0, NULL)) AS output_tokens),
    request.output_tokens AS seen_tokens,
    false AS lacks_tokens,
    first_token_ns IS NOT NULL AS saw_first_token,
    first_token_ns - start_ns AS ttft_ns,
    if(request.output_tokens > 1, (last_token_ns - first_token_ns) / (request.output_tokens - 1), NULL) AS tpot_ns,
    worst_gap_ns,
    end_ns - start_ns AS e2e_ns
FROM _context AS request LEFT JOIN gaps USING (request_no)
WHERE method != 'steps'
ORDER BY request_no;

INSERT INTO _stretches BY NAME
SELECT * EXCLUDE step_no, request_no AS key, step_no AS first_step_no, step_no AS last_step_no
FROM _batch_members SEMI JOIN _scoped_instances USING (instance);

INSERT INTO _steps BY NAME
SELECT
    step_no, step_id, instance, start_ns, end_ns,
    end_ns - start_ns AS busy_ns,
    count(*) FILTER (kind = 'decode') AS decode_seqs,
    decode_seqs AS decode_tokens,
    coalesce(sum(context_tokens), 0) AS decode_context_tokens,
    count(*) - decode_seqs AS prompt_seqs,
    coalesce(sum(new_tokens) FILTER (kind != 'decode'), 0) AS prompt_tokens,
    if(prompt_seqs = 0, busy_ns, 0) AS decode_ns,
    busy_ns - decode_ns AS prompt_ns,
    prompt_seqs > 0 AS is_estimate
FROM _batches JOIN _batch_members USING (step_no, instance) SEMI JOIN _scoped_instances USING (instance)
GROUP BY step_no, step_id, instance, start_ns, end_ns;

INSERT INTO _preemptions BY NAME
SELECT request_no, instance, span_id, start_ns, end_ns FROM _waits WHERE state = 'preempted' AND method != 'steps';
