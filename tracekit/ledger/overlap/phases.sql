-- Books a request's time from its stages and the overlaps.

CREATE TEMP TABLE _overlap_states AS
WITH
    claims AS (
        SELECT
            request_no, list_position(['preempted', 'kv_transfer', 'recompute', 'queue', 'host', 'unexplained'], state) AS rank,
            state, start_ns, end_ns
        FROM _waits WHERE method = 'overlap'
        UNION ALL SELECT request_no, 7, 'running_step', start_ns, end_ns FROM _step_waits
        UNION ALL
        SELECT request_no, claim.*
        FROM _overlap_requests, (VALUES
            (8, 'frontend', start_ns, queued_ns),
            (9, 'queue', queued_ns, scheduled_ns),
            (10, 'prefilling', scheduled_ns, first_token_ns),
            (11, 'streaming', first_token_ns, last_token_ns),
            (12, 'delivery', if(status = 'ok', last_token_ns, NULL), end_ns),
            (13, 'unexplained', start_ns, end_ns)
        ) AS claim(rank, state, from_ns, to_ns)
    ),
    placed AS (
        SELECT decided.*, if(stage = 'ttft', instance, stream_instance) AS instance
        FROM _winning_claims('claims') AS decided JOIN _overlap_requests USING (request_no)
    )
SELECT
    row_number() OVER (ORDER BY request_no, start_ns) AS window_no,
    placed.*,
    end_ns - start_ns AS length_ns,
    offset_ns + start_ns AS busy_start_ns,
    offset_ns + end_ns AS busy_end_ns
FROM placed JOIN _offsets USING (instance);

-- The prompt work that each state met, its own excepted, by the sort of prompt. This is `_accrued`, for three amounts at once.
CREATE TEMP TABLE _met_prompts AS
WITH
    windows AS (
        SELECT window_no, request_no, busy_start_ns, busy_end_ns FROM _overlap_states
        WHERE state IN ('running_step', 'queue', 'prefilling', 'streaming')
    ),
    amounts AS (
        SELECT
            sort, busy_start_ns, length_ns,
            sum(share_ns)::BIGINT AS prompt_ns, sum(stall_ns)::BIGINT AS stall_ns, sum(weight * length_ns)::BIGINT AS whole_ns
        FROM _piece_shares GROUP BY ALL
    ),
    running AS (
        SELECT
            *,
            (sum(prompt_ns) OVER so_far - prompt_ns)::BIGINT AS prompt_before_ns,
            (sum(stall_ns) OVER so_far - stall_ns)::BIGINT AS stall_before_ns,
            (sum(whole_ns) OVER so_far - whole_ns)::BIGINT AS whole_before_ns
        FROM amounts WINDOW so_far AS (PARTITION BY sort ORDER BY busy_start_ns ROWS UNBOUNDED PRECEDING)
    ),
    edges AS (
        SELECT window_no, sort, sign, if(sign = 1, busy_end_ns, busy_start_ns) AS edge_ns
        FROM windows, (SELECT DISTINCT sort FROM amounts), (VALUES (1), (-1)) AS signs(sign)
    ),
    readings AS (
        SELECT window_no, sign, running.*, least(edge_ns - busy_start_ns, length_ns)::BIGINT AS part_ns
        FROM edges ASOF JOIN running ON edges.sort = running.sort AND edge_ns >= busy_start_ns
    ),
    met AS (
        SELECT
            window_no,
            sort,
            sum(sign * (prompt_before_ns + _prorate(prompt_ns, part_ns, length_ns)))::BIGINT AS all_prompt_ns,
            sum(sign * (stall_before_ns + _prorate(stall_ns, part_ns, length_ns)))::BIGINT AS all_stall_ns,
            sum(sign * (whole_before_ns + _prorate(whole_ns, part_ns, length_ns)))::BIGINT AS all_whole_ns
        FROM readings GROUP BY window_no, sort HAVING all_whole_ns > 0 OR all_prompt_ns > 0
    ),
    own_parts AS (
        SELECT window_no, sort, share_ns, stall_ns, weight, length_ns, _overlap_ns(
            share.busy_start_ns, share.busy_end_ns, state.busy_start_ns, state.busy_end_ns
        )::DOUBLE AS inside_ns
        FROM _piece_shares AS share JOIN windows AS state USING (request_no)
    ),
    own AS (
        SELECT
            window_no, sort,
            sum(share_ns * inside_ns / length_ns) AS own_prompt_ns,
            sum(stall_ns * inside_ns / length_ns) AS own_stall_ns,
            sum(weight * inside_ns) AS own_whole_ns
        FROM own_parts WHERE inside_ns > 0 GROUP BY ALL
    )
SELECT
    window_no,
    sort,
    coalesce(own_prompt_ns, 0) AS own_ns,
    greatest(all_prompt_ns - own_ns, 0) AS prompt_ns,
    greatest(all_stall_ns - coalesce(own_stall_ns, 0), 0) AS stall_ns,
    greatest(all_whole_ns - coalesce(own_whole_ns, 0), 0) AS whole_ns
FROM met LEFT JOIN own USING (window_no, sort);

-- Overlap is only suspicion. A stream cannot have lost more than the time by which it was slower than its tokens need.
CREATE TEMP TABLE _overlap_shares AS
WITH met AS (
    SELECT state.*, coalesce(own_ns, 0) AS own_ns, coalesce(prompt_ns, 0) AS prompt_ns
    FROM _overlap_states AS state
    LEFT JOIN (SELECT window_no, sum(own_ns) AS own_ns, sum(prompt_ns) AS prompt_ns FROM _met_prompts GROUP BY ALL)
        USING (window_no)
)
SELECT
    met.* EXCLUDE own_ns,
    least(own_ns, length_ns)::BIGINT AS own_ns,
    if(state = 'streaming', least(1, greatest(
        stream_ns - _least_decode_ns(typical_step_ns, greatest(output_tokens - 1, 0)), 0
    ) / greatest(stream_prompt_ns, 1)), 1) AS confirmed,
    least(confirmed * prompt_ns, length_ns)::BIGINT AS lost_ns
FROM met JOIN _typical_steps USING (instance) JOIN (SELECT request_no, output_tokens FROM _overlap_requests) USING (request_no)
LEFT JOIN (
    SELECT request_no, sum(length_ns) AS stream_ns, sum(prompt_ns) AS stream_prompt_ns FROM met WHERE state = 'streaming'
    GROUP BY ALL
) USING (request_no);

INSERT INTO _ledger
WITH entries AS (
    SELECT request_no, stage, entry.*
    FROM _overlap_shares, (VALUES
        (
            CASE state WHEN 'prefilling' THEN 'prefill' WHEN 'streaming' THEN 'interference' WHEN 'running_step' THEN 'queue' ELSE state END,
            CASE state WHEN 'prefilling' THEN own_ns WHEN 'streaming' THEN lost_ns ELSE length_ns END
        ),
        ('prefill_wait', if(state = 'prefilling', length_ns - own_ns, 0)),
        ('decode', if(state = 'streaming', length_ns - lost_ns, 0))
    ) AS entry(phase, ns)
)
SELECT request_no, stage, phase, sum(ns), CASE
    WHEN phase IN ('frontend', 'queue') THEN any_value(step_wait_ns) > 0 IS TRUE
    ELSE phase IN ('prefill', 'prefill_wait', 'decode', 'interference')
END
FROM entries JOIN _requests USING (request_no)
WHERE ns > 0
GROUP BY request_no, stage, phase;

INSERT INTO _queue_reasons
SELECT request_no, if(state = 'queue' OR instance IN (FROM _sampled_instances), 'unknown', state), sum(length_ns)
FROM _overlap_states WHERE state IN ('queue', 'running_step') GROUP BY ALL;
