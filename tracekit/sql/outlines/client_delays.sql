-- With client spans alone, only a late send has a known cause. A stall is plain to see, but not why it came.

INSERT INTO _ledger
SELECT request_no, stage, 'unexplained', ns, false
FROM _requests, (VALUES ('ttft', coalesce(ttft_ns, e2e_ns)), ('stream', e2e_ns - ttft_ns)) AS part(stage, ns)
WHERE ns > 0;

CREATE OR REPLACE MACRO waterfall(wanted_no) AS TABLE
SELECT 'unexplained' AS phase, start_ns, end_ns, NULL::BIGINT AS step_no, false AS is_estimate
FROM _requests WHERE request_no = wanted_no AND end_ns > start_ns;

-- A typical gap stands in for a decode step. Tokens that arrived together say nothing of the pace.
INSERT INTO _yardsticks BY NAME
SELECT instance, coalesce(median(gap_ns) FILTER (gap_ns > 0), median(tpot_ns), min(ttft_ns), 0)::BIGINT AS typical_step_ns
FROM _requests LEFT JOIN _tokens USING (request_no)
GROUP BY instance;

-- A stream's gaps, and the wait that it was in if it broke off, which lasted at least that long.
CREATE VIEW _client_gaps AS
SELECT request_no, time_ns, gap_ns FROM _tokens
UNION ALL
SELECT request_no, end_ns, end_ns - last_token_ns FROM _requests WHERE status != 'ok';

-- The part of each beyond what a stream tolerates.
CREATE VIEW _client_stalls AS
SELECT request_no, time_ns, gap_ns, gap_ns - typical_step_ns - _tolerated_prompt_ns(typical_step_ns) AS stall_ns
FROM _client_gaps JOIN _requests USING (request_no) JOIN _yardsticks USING (instance)
WHERE stall_ns > 0;

INSERT INTO _engine_delays
WITH excess AS (
    SELECT request_no, 'ttft' AS stage, 'outside_engine' AS cause, 'late_send' AS detail,
        send_delay_ns - typical_step_ns AS ns
    FROM _outlines JOIN _yardsticks USING (instance)
    WHERE ns > 0
    UNION ALL
    -- It got no token, and waited longer for one than any request that did.
    SELECT request_no, 'ttft', 'unknown', 'unseen',
        end_ns - start_ns - send_delay_ns - coalesce((SELECT max(ttft_ns) FROM _requests), 0) AS ns
    FROM _outlines
    WHERE first_token_ns IS NULL AND status IN ('aborted', 'failed') AND ns > 0
    UNION ALL
    SELECT request_no, 'stream', 'unknown', 'unseen', sum(stall_ns) FROM _client_stalls GROUP BY request_no
)
SELECT request_no, stage, cause, detail, ns, 0 FROM excess
UNION ALL
SELECT request_no, stage, 'unknown', 'unseen', 0, _ledger.ns - coalesce(charged_ns, 0)
FROM _ledger LEFT JOIN (SELECT request_no, stage, sum(ns) AS charged_ns FROM excess GROUP BY ALL) USING (request_no, stage);
