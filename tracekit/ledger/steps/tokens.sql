-- Token times, and the latencies that follow from them. Where missing steps may have held a
-- request's tokens, the gap or TTFT that spans them is null rather than too long.

INSERT INTO _token_runs
WITH
    -- A request that did not end well got no token after its end.
    cut_offs AS (
        SELECT request_no, stretch.instance, max(coalesce(step_no, 0)) AS cut_off_step_no
        FROM _own_stretches AS stretch JOIN _context AS request USING (request_no)
        ASOF LEFT JOIN (SELECT instance, end_ns, max(step_no) AS step_no FROM _steps GROUP BY ALL) AS step
            ON stretch.instance = step.instance AND request.end_ns >= step.end_ns
        WHERE status != 'ok' AND stretch.end_ns > request.end_ns
        GROUP BY ALL
    ),
    produced AS (
        SELECT
            request_no, kind, steps_missing_before,
            first_step_no AS step_no,
            least(last_step_no, cut_off_step_no) - first_step_no + 1 AS num_tokens,
            output_tokens - 1 AS extra_tokens
        FROM _own_stretches LEFT JOIN cut_offs USING (request_no, instance)
        WHERE output_tokens > 0
    ),
    numbered AS (
        SELECT
            produced.*,
            first.end_ns AS time_ns,
            sum(num_tokens + extra_tokens) OVER in_order - num_tokens - extra_tokens + 1 AS token_no,
            -- At a stop string, an engine may have made a few more than were sent.
            if(status = 'ok', nullif(request.output_tokens, 0) - token_no + 1, NULL) AS tokens_left,
            first.end_ns - lag(last.end_ns) OVER in_order AS raw_gap_ns,
            produced.steps_missing_before != lag(produced.steps_missing_before) OVER in_order AS follows_hole,
            coalesce(sum(num_tokens + extra_tokens) OVER (PARTITION BY request_no) >= request.output_tokens, false)
                AS has_all_tokens
        FROM produced JOIN _context AS request USING (request_no)
        JOIN _steps AS first ON first.step_no = produced.step_no
        JOIN _steps AS last ON last.step_no = produced.step_no + num_tokens - 1
        WHERE num_tokens > 0
        WINDOW in_order AS (PARTITION BY request_no ORDER BY first.end_ns, produced.step_no)
    )
SELECT
    request_no,
    token_no,
    least(num_tokens, tokens_left) AS sent_tokens,
    step_no,
    time_ns,
    if(has_all_tokens OR NOT follows_hole, raw_gap_ns, NULL),
    token_no = 1 AND (has_all_tokens OR kind = 'prefill' OR steps_missing_before = 0),
    least(extra_tokens, tokens_left - 1)
FROM numbered
WHERE sent_tokens > 0;

INSERT INTO _requests BY NAME
WITH
    later_tokens AS (
        SELECT request_no AS range_no, step_no + 1 AS first_at, step_no + num_tokens - 1 AS last_at FROM _token_runs
        WHERE num_tokens > 1
    ),
    step_gaps AS (SELECT step_no AS position, gap_ns AS value FROM _steps),
    inner_gaps AS (
        SELECT range_no AS request_no, max(most) AS worst_inner_ns FROM _range_max('later_tokens', 'step_gaps') GROUP BY ALL
    ),
    token_summary AS (
        SELECT
            request_no,
            sum(num_tokens + extra_tokens) AS seen_tokens,
            min(time_ns) AS first_ns,
            max(last.end_ns) AS last_ns,
            bool_or(is_first) AS saw_first_token,
            sum(coalesce(run.gap_ns, 0) + last.end_ns - time_ns)
                / nullif(count(run.gap_ns) + sum(num_tokens - 1 + extra_tokens), 0) AS tpot_ns,
            max(coalesce(run.gap_ns, if(extra_tokens > 0, 0, NULL))) AS worst_first_ns
        FROM _token_runs AS run JOIN _steps AS last ON last.step_no = run.step_no + num_tokens - 1
        GROUP BY request_no
    ),
    step_summary AS (
        SELECT request_no, min(start_ns) AS first_step_ns, max(end_ns) AS last_step_ns FROM _own_stretches GROUP BY ALL
    )
SELECT
    request.* REPLACE (
        first_ns AS first_token_ns, last_ns AS last_token_ns, coalesce(output_tokens, seen_tokens, 0) AS output_tokens
    ),
    seen_tokens,
    coalesce(request.output_tokens > coalesce(seen_tokens, 0), false) AS lacks_tokens,
    saw_first_token,
    first_step_ns,
    last_step_ns,
    if(saw_first_token AND first_ns >= start_ns, first_ns - start_ns, NULL) AS ttft_ns,
    tpot_ns,
    greatest(worst_first_ns, worst_inner_ns) AS worst_gap_ns,
    end_ns - start_ns AS e2e_ns
FROM _context AS request
LEFT JOIN token_summary USING (request_no)
LEFT JOIN inner_gaps USING (request_no)
LEFT JOIN step_summary USING (request_no)
WHERE method = 'steps'
ORDER BY request_no;
