-- With client spans alone, only a late send has a known cause. A stall is plain to see, but not why it came.

-- A typical gap stands in for a decode step. Tokens that arrived together say nothing of the pace.
INSERT INTO _yardsticks BY NAME
SELECT instance, coalesce(median(gap_ns) FILTER (gap_ns > 0), min(e2e_ns) FILTER (status = 'ok'))::BIGINT AS typical_step_ns
FROM _requests LEFT JOIN _client_tokens USING (request_no)
WHERE (FROM _source) = 'client'
GROUP BY instance;

-- The part of each gap beyond what a stream tolerates.
CREATE VIEW _client_stalls AS
SELECT request_no, time_ns, gap_ns, gap_ns - typical_step_ns - _tolerated_prompt_ns(typical_step_ns) AS stall_ns
FROM _client_tokens JOIN _requests USING (request_no) JOIN _yardsticks USING (instance)
WHERE stall_ns > 0;

DELETE FROM _engine_delays WHERE (FROM _source) = 'client';

INSERT INTO _engine_delays
WITH
    excess AS (
        SELECT request_no, 'ttft' AS stage, 'outside_engine' AS cause, 'late_send' AS detail,
            send_delay_ns - typical_step_ns AS ns
        FROM _client_spans JOIN _yardsticks USING (instance)
        WHERE ns > 0
        UNION ALL
        SELECT request_no, 'stream', 'unknown', 'unseen', sum(stall_ns) FROM _client_stalls GROUP BY request_no
    ),
    stages AS (
        SELECT request_no, stage, sum(ns) AS length_ns FROM _ledger SEMI JOIN _client_spans USING (request_no) GROUP BY ALL
    )
SELECT request_no, stage, cause, detail, ns, 0 FROM excess
UNION ALL
SELECT request_no, stage, 'unknown', 'unseen', 0, length_ns - coalesce(ns, 0)
FROM stages LEFT JOIN excess USING (request_no, stage);
