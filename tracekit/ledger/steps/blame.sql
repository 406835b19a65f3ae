-- Charges the time that prompts cost other requests to the prompts' owners.

-- The time that each of those steps took from those requests, by whether they were streaming or queued.
CREATE TEMP MACRO _step_audience(some_steps, victims) AS TABLE
WITH
    windows AS (SELECT step_no AS window_no, busy_start_ns, busy_end_ns FROM query_table(some_steps)),
    listeners AS (
        SELECT state = 'streaming' AS label, busy_start_ns, busy_end_ns, 1 AS weight
        FROM _states SEMI JOIN query_table(victims) AS victim USING (request_no)
        WHERE state IN ('streaming', 'queue')
    )
SELECT
    window_no AS step_no,
    coalesce(sum(ns) FILTER (label), 0)::BIGINT AS streaming_ns,
    coalesce(sum(ns) FILTER (NOT label), 0)::BIGINT AS queued_ns
FROM _audience('windows', 'listeners')
GROUP BY step_no;

CREATE TEMP MACRO _steps_harm(victims, since_ns, until_ns) AS TABLE
WITH prompt_steps AS (FROM _steps WHERE prompt_ns > 0 AND busy_start_ns IS NOT NULL AND end_ns > since_ns AND start_ns < until_ns)
SELECT
    request_no,
    sum(share_ns::HUGEINT * streaming_ns // busy_ns)::BIGINT AS interference_ns,
    sum(share_ns::HUGEINT * queued_ns // busy_ns)::BIGINT AS queue_delay_ns,
    coalesce(max(share_ns) FILTER (streaming_ns > 0), 0) AS worst_stall_ns,
    bool_or(is_estimate) AS is_estimate
FROM _prompt_shares JOIN prompt_steps USING (step_no) JOIN _step_audience('prompt_steps', victims) USING (step_no)
WHERE request_no IS NOT NULL
GROUP BY request_no
HAVING interference_ns + queue_delay_ns > 0;

CREATE TEMP VIEW _placed_shares AS
SELECT step_no, request_no, share_ns, busy_ns, busy_start_ns, busy_end_ns
FROM _prompt_shares JOIN _steps USING (step_no)
WHERE share_ns > 0;

CREATE TEMP VIEW _streaming_states AS FROM _states WHERE state = 'streaming' AND busy_end_ns > busy_start_ns;

CREATE TEMP VIEW _steps_stalls AS
SELECT step_no, share.request_no AS culprit_no, stream.request_no AS victim_no, _prorate(
    share_ns, least(share.busy_end_ns, stream.busy_end_ns) - greatest(share.busy_start_ns, stream.busy_start_ns), busy_ns
) AS ns
FROM _placed_shares AS share
JOIN _streaming_states AS stream ON share.busy_start_ns < stream.busy_end_ns AND share.busy_end_ns > stream.busy_start_ns;

CREATE TEMP VIEW _steps_blame AS
FROM _steps_harm('_requests', 0, 9223372036854775807)
LEFT JOIN _count_overlapping('_placed_shares', '_streaming_states') USING (request_no);
