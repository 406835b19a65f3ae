-- With client spans alone, only a late send has a known cause. A stall is plain to see, but not why it came.

-- A stream's gaps, and the wait that it was in if it broke off, which lasted at least that long.
CREATE TEMP VIEW _client_gaps AS
SELECT request_no, time_ns, gap_ns FROM _timed_tokens
UNION ALL
SELECT request_no, end_ns, end_ns - last_token_ns FROM _requests WHERE status != 'ok';

-- The part of each beyond what a stream tolerates.
CREATE TEMP VIEW _client_freezes AS
SELECT request_no, time_ns, gap_ns, gap_ns - typical_step_ns - _tolerated_prompt_ns(typical_step_ns) AS stall_ns
FROM _client_gaps JOIN _requests USING (request_no) JOIN _typical_steps USING (instance)
WHERE stall_ns > 0;

INSERT INTO _delays
WITH excess AS (
    SELECT request_no, 'ttft' AS stage, 'late_send' AS delay,
        send_delay_ns - typical_step_ns AS ns
    FROM _client_requests JOIN _typical_steps USING (instance)
    WHERE ns > 0
    UNION ALL
    -- It got no token, and waited longer for one than any request that did.
    SELECT request_no, 'ttft', 'unseen',
        end_ns - start_ns - send_delay_ns - coalesce((SELECT max(ttft_ns) FROM _requests), 0) AS ns
    FROM _client_requests
    WHERE first_token_ns IS NULL AND status IN ('aborted', 'failed') AND ns > 0
    UNION ALL
    SELECT request_no, 'stream', 'unseen', sum(stall_ns) FROM _client_freezes GROUP BY request_no
)
SELECT request_no, stage, delay, NULL, ns, 0 FROM excess
UNION ALL
SELECT request_no, stage, 'unseen', NULL, 0, _ledger.ns - coalesce(charged_ns, 0)
FROM _ledger LEFT JOIN (SELECT request_no, stage, sum(ns) AS charged_ns FROM excess GROUP BY ALL) USING (request_no, stage);
