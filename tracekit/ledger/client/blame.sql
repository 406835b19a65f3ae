-- Only prompts that visibly froze a stream are blamed. What ordinary ones cost, a client cannot see.

CREATE TEMP VIEW _client_stalls AS
SELECT NULL::BIGINT AS step_no, culprit_no, victim_no, sum(ns)::BIGINT AS ns FROM _client_stall_parts GROUP BY ALL;

CREATE TEMP MACRO _client_harm(victims, since_ns, until_ns) AS TABLE
WITH costs AS (
    SELECT culprit_no, victim_no AS request_no, time_ns, ns, true AS is_stream FROM _client_stall_parts
    UNION ALL
    SELECT culprit_no, request_no, end_ns, end_ns - start_ns, false FROM _client_waits_behind
)
SELECT
    culprit_no AS request_no,
    coalesce(sum(ns) FILTER (is_stream), 0)::BIGINT AS interference_ns,
    coalesce(sum(ns) FILTER (NOT is_stream), 0)::BIGINT AS queue_delay_ns,
    true AS is_estimate
FROM costs SEMI JOIN query_table(victims) AS victim USING (request_no)
WHERE time_ns >= since_ns AND time_ns - ns <= until_ns
GROUP BY culprit_no;

CREATE TEMP VIEW _client_blame AS
FROM _client_harm('_requests', 0, 9223372036854775807)
JOIN (
    SELECT culprit_no AS request_no, max(ns) AS worst_stall_ns, count(DISTINCT victim_no) AS victims
    FROM _client_stall_parts GROUP BY ALL
) USING (request_no);
