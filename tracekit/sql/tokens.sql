-- Token times, and the latencies that follow from them. Where missing steps may have held a
-- request's tokens, the gap or TTFT that spans them is null rather than too long.

CREATE TABLE _tokens AS
WITH
    produced AS (
        SELECT
            request_no,
            step_no,
            kind,
            step.instance,
            steps_missing_before,
            step.end_ns AS time_ns,
            reported_tokens,
            status,
            unnest(range(output_tokens)) AS nth
        FROM _members JOIN _steps AS step USING (step_no) JOIN _request_spans AS request USING (request_no)
        WHERE output_tokens > 0 AND (status = 'ok' OR step.end_ns <= request.end_ns)
    ),
    numbered AS (
        SELECT
            *,
            row_number() OVER in_order AS token_no,
            time_ns - lag(time_ns) OVER in_order AS raw_gap_ns,
            steps_missing_before != lag(steps_missing_before) OVER in_order AS follows_hole,
            coalesce(count(*) OVER (PARTITION BY request_no) >= reported_tokens, false) AS has_all_tokens
        FROM produced
        WINDOW in_order AS (PARTITION BY request_no ORDER BY time_ns, step_no, nth)
    )
SELECT
    request_no,
    token_no,
    step_no,
    time_ns,
    if(has_all_tokens OR NOT follows_hole, raw_gap_ns, NULL) AS gap_ns,
    token_no = 1 AND (has_all_tokens OR kind = 'prefill' OR steps_missing_before = 0) AS is_first
FROM numbered
-- At a stop string, an engine may have made a few more than were sent.
WHERE status != 'ok' OR coalesce(token_no <= nullif(reported_tokens, 0), true);

CREATE TABLE _requests AS
WITH
    token_summary AS (
        SELECT
            request_no,
            count(*) AS seen_tokens,
            min(time_ns) AS first_token_ns,
            max(time_ns) AS last_token_ns,
            bool_or(is_first) AS saw_first_token,
            avg(gap_ns) AS tpot_ns,
            max(gap_ns) AS worst_gap_ns,
            first(step_no ORDER BY gap_ns DESC NULLS LAST, step_no) AS worst_gap_step_no
        FROM _tokens
        GROUP BY request_no
    ),
    step_summary AS (
        SELECT request_no, min(start_ns) AS first_step_ns, max(end_ns) AS last_step_ns
        FROM _members JOIN _steps USING (step_no)
        GROUP BY request_no
    ),
    span_summary AS (
        SELECT
            request_no,
            max(end_ns) FILTER (name = 'tokenize') AS tokenized_ns,
            sum(end_ns - start_ns) FILTER (name = 'tokenize')::BIGINT AS tokenize_ns,
            min(start_ns) FILTER (name = 'queue') AS queued_ns
        FROM _child_spans
        GROUP BY request_no
    )
SELECT
    * EXCLUDE frontend_ns REPLACE (coalesce(tokenized_ns, try(start_ns + frontend_ns)) AS tokenized_ns),
    coalesce(reported_tokens, seen_tokens, 0) AS output_tokens,
    coalesce(reported_tokens > coalesce(seen_tokens, 0), false) AS lacks_tokens,
    if(saw_first_token AND first_token_ns >= start_ns, first_token_ns - start_ns, NULL) AS ttft_ns,
    end_ns - start_ns AS e2e_ns,
    -- What a source without token times has in place of gaps. See outlines/.
    NULL::BIGINT AS longest_stall_ns,
    NULL::BIGINT AS step_wait_ns
FROM _request_spans
LEFT JOIN token_summary USING (request_no)
LEFT JOIN step_summary USING (request_no)
LEFT JOIN span_summary USING (request_no)
ORDER BY request_no;
