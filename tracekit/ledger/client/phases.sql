-- With client spans alone, nothing is known of where the time went.

CREATE TEMP VIEW _client_requests AS FROM _requests WHERE method = 'client';

INSERT INTO _ledger
SELECT request_no, stage, 'unexplained', ns, false
FROM _client_requests, (VALUES ('ttft', coalesce(ttft_ns, e2e_ns)), ('stream', e2e_ns - ttft_ns)) AS part(stage, ns)
WHERE ns > 0;

-- A typical gap stands in for a decode step. Tokens that arrived together say nothing of the pace.
INSERT INTO _typical_steps
SELECT instance, coalesce(median(gap_ns) FILTER (gap_ns > 0), median(tpot_ns), min(ttft_ns), 0)::BIGINT
FROM _client_requests LEFT JOIN _timed_tokens USING (request_no)
GROUP BY instance;

CREATE TEMP MACRO _client_waterfall(wanted_no) AS TABLE
SELECT 'unexplained' AS phase, start_ns, end_ns, NULL::BIGINT AS step_no, false AS is_estimate
FROM _client_requests WHERE request_no = wanted_no AND end_ns > start_ns;

-- Nor can anyone be blamed.
CREATE TEMP VIEW _client_stalls AS
SELECT 0::BIGINT AS step_no, 0::BIGINT AS culprit_no, 0::BIGINT AS victim_no, 0::BIGINT AS ns LIMIT 0;

CREATE TEMP VIEW _client_blame AS
SELECT
    0::BIGINT AS request_no, 0::BIGINT AS interference_ns, 0::BIGINT AS queue_delay_ns, 0::BIGINT AS worst_stall_ns,
    false AS is_estimate, 0::BIGINT AS victims
LIMIT 0;

CREATE TEMP MACRO _client_harm(victims, since_ns, until_ns) AS TABLE FROM _client_blame;
