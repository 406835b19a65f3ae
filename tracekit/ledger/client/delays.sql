-- What a client's requests waited for, as far as it shows. The rest is `unseen`.

CREATE TEMP MACRO _is_long_wait(wait_ns, best_ns, step_ns) AS
    wait_ns > 10.0::DOUBLE * best_ns AND wait_ns > 50.0::DOUBLE * step_ns;
CREATE TEMP MACRO _is_common(share) AS share >= 0.25;
CREATE TEMP MACRO _is_hardly_overlapped(overlap_ns, own_ns) AS overlap_ns <= own_ns / 10;

-- First tokens that came far later than that of a prompt at least as long, with nothing known to account for it.
-- Bursts do that to a few, so it counts only if it is common.
CREATE TEMP TABLE _client_long_waits AS
WITH waits AS (
    SELECT
        request_no, instance, typical_step_ns,
        min(first_token_ns - sent_ns)
            OVER (PARTITION BY instance ORDER BY input_tokens - coalesce(cached_tokens, 0) DESC NULLS LAST) AS best_ns,
        coalesce(ns, 0) - send_delay_ns AS wait_ns,
        _is_long_wait(wait_ns, best_ns, typical_step_ns) AS is_long,
        _is_buffered(first_token_ns, last_token_ns, e2e_ns, seen_tokens) AS is_buffered
    FROM _client_requests JOIN _typical_steps USING (instance)
    LEFT JOIN (SELECT request_no, ns FROM _ledger WHERE stage = 'ttft' AND phase = 'unexplained') USING (request_no)
    WHERE first_token_ns IS NOT NULL
)
SELECT request_no, wait_ns, best_ns FROM waits
QUALIFY is_long AND _is_common(avg(is_long::INT) OVER (PARTITION BY instance))
    AND _is_common(avg(is_buffered::INT) OVER (PARTITION BY instance)) IS NOT TRUE;

-- A prefill or a decode, as the server timed it, is the request's own work only if other prompts hardly overlapped it.
CREATE TEMP TABLE _client_own_work AS
WITH
    timed AS (
        SELECT *, dense_rank() OVER (ORDER BY instance)::HUGEINT << 64 AS offset_ns FROM _client_requests
        WHERE scheduled_ns IS NOT NULL
    ),
    prompts AS (
        SELECT
            1 AS label, 1 AS weight,
            offset_ns + scheduled_ns AS busy_start_ns, offset_ns + first_token_ns - buffered_ns AS busy_end_ns
        FROM timed
    ),
    works AS (
        SELECT
            row_number() OVER (ORDER BY request_no, stage) AS window_no, request_no, stage,
            offset_ns + min(piece.start_ns) AS busy_start_ns, offset_ns + max(piece.end_ns) AS busy_end_ns,
            sum(piece.end_ns - piece.start_ns) AS own_ns
        FROM _client_pieces AS piece JOIN timed USING (request_no)
        WHERE (stage, phase) IN (('ttft', 'prefill'), ('stream', 'decode')) GROUP BY request_no, stage, offset_ns
    )
SELECT request_no, stage, own_ns FROM works LEFT JOIN _audience('works', 'prompts') USING (window_no)
WHERE _is_hardly_overlapped(coalesce(ns, 0) - if(stage = 'ttft', own_ns, 0), own_ns);

CREATE TEMP VIEW _client_blamed_freezes AS
FROM _client_freezes
LEFT JOIN (SELECT victim_no AS request_no, time_ns, sum(ns) AS blamed_ns FROM _client_stall_parts GROUP BY ALL)
    USING (request_no, time_ns);

INSERT INTO _delays
WITH
    waits AS (
        SELECT request_no, 'late_send' AS delay, NULL AS reason, send_delay_ns AS ns, typical_step_ns AS allowed_ns
        FROM _client_requests JOIN _typical_steps USING (instance)
        UNION ALL
        SELECT request_no, 'buffering', NULL, buffered_ns, typical_step_ns
        FROM _client_requests JOIN _typical_steps USING (instance)
        UNION ALL
        SELECT
            request_no, if(reason = 'running_step', 'others_prompts', 'queue'), if(reason = 'max_seqs', reason, NULL), ns,
            CASE
                WHEN reason = 'running_step' THEN _tolerated_prompt_ns(typical_step_ns)
                WHEN reason = 'max_seqs' AND is_passing THEN ns
                ELSE _ordinary_wait_ns(typical_step_ns)
            END
        FROM _queue_reasons JOIN _client_requests USING (request_no) JOIN _typical_steps USING (instance)
        LEFT JOIN _client_limits USING (instance)
        UNION ALL
        SELECT request_no, 'unseen', 'long_wait', wait_ns, best_ns FROM _client_long_waits
        UNION ALL
        -- It got no token, and waited longer for one than any request that did.
        SELECT request_no, 'unseen', NULL, ns - send_delay_ns, coalesce((SELECT max(ttft_ns) FROM _requests), 0)
        FROM _client_requests JOIN _ledger USING (request_no)
        WHERE first_token_ns IS NULL AND status IN ('aborted', 'failed') AND phase = 'unexplained'
    ),
    -- Beside a longer freeze that no prompt accounts for, a prompt's is no news. It is often what piled up meanwhile.
    freezes AS (
        SELECT *, if(
            blamed_ns > 0 AND gap_ns < max(gap_ns) FILTER (blamed_ns IS NULL) OVER (PARTITION BY request_no), 0, stall_ns
        ) AS excess_ns
        FROM _client_blamed_freezes
    ),
    known AS (
        SELECT
            request_no, 'ttft' AS stage, delay, reason, greatest(ns - allowed_ns, 0) AS excess_ns,
            if(delay IN ('queue', 'others_prompts'), ns - excess_ns, 0) AS ordinary_ns
        FROM waits WHERE excess_ns + ordinary_ns > 0
        UNION ALL
        SELECT
            request_no, 'stream', if(blamed_ns IS NULL, 'unseen', 'others_prompts'), NULL, sum(excess_ns),
            coalesce(sum(greatest(blamed_ns - excess_ns, 0)), 0)
        FROM freezes GROUP BY ALL
    ),
    rest AS (
        SELECT request_no, stage, ns FROM _ledger SEMI JOIN _client_requests USING (request_no)
        UNION ALL SELECT request_no, stage, -excess_ns - ordinary_ns FROM known
        UNION ALL SELECT request_no, stage, -own_ns FROM _client_own_work
    )
FROM known
UNION ALL
SELECT request_no, stage, 'unseen', NULL, 0, greatest(sum(ns), 0) FROM rest GROUP BY ALL;

INSERT INTO _strikes
SELECT instance, if(blamed_ns IS NULL, 'unseen', 'others_prompts'), time_ns - gap_ns, time_ns, stall_ns, true
FROM _client_blamed_freezes;
