-- Charges the time that prompts cost other requests to the prompts' owners.

-- The request time that each step took up, by the state those requests were in.
CREATE TABLE _step_audience AS
WITH
    changes AS (
        SELECT state, unnest([busy_start_ns, busy_end_ns]) AS at_ns, unnest([1, -1]) AS change
        FROM _states
        WHERE state IN ('streaming', 'queue')
    ),
    amounts AS (
        SELECT
            state AS label,
            at_ns AS busy_start_ns,
            lead(at_ns) OVER in_order AS busy_end_ns,
            (sum(sum(change)) OVER in_order * (lead(at_ns) OVER in_order - at_ns))::BIGINT AS ns
        FROM changes
        GROUP BY state, at_ns
        WINDOW in_order AS (PARTITION BY state ORDER BY at_ns)
    ),
    windows AS (SELECT step_no AS window_no, busy_start_ns, busy_end_ns FROM _steps WHERE prompt_ns > 0)
SELECT
    window_no AS step_no,
    coalesce(sum(ns) FILTER (label = 'streaming'), 0)::BIGINT AS streaming_ns,
    coalesce(sum(ns) FILTER (label = 'queue'), 0)::BIGINT AS queued_ns
FROM _accrued(windows, amounts)
GROUP BY step_no;

-- Which stream each share of a prompt held up. A view, because it can be as large as the trace.
CREATE VIEW _stalls AS
WITH
    shares AS (
        SELECT step_no, request_no AS culprit_no, share_ns, busy_ns, busy_start_ns, busy_end_ns
        FROM _prompt_shares JOIN _steps USING (step_no)
        WHERE share_ns > 0
    ),
    streams AS (FROM _states WHERE state = 'streaming' AND busy_end_ns > busy_start_ns)
SELECT step_no, culprit_no, stream.request_no AS victim_no, _prorate(
    share_ns, least(share.busy_end_ns, stream.busy_end_ns) - greatest(share.busy_start_ns, stream.busy_start_ns), busy_ns
) AS ns
FROM shares AS share
JOIN streams AS stream ON share.busy_start_ns < stream.busy_end_ns AND share.busy_end_ns > stream.busy_start_ns;

CREATE TABLE _blame AS
SELECT
    request_no,
    sum(share_ns::HUGEINT * streaming_ns // busy_ns)::BIGINT AS interference_ns,
    sum(share_ns::HUGEINT * queued_ns // busy_ns)::BIGINT AS queue_delay_ns,
    coalesce(max(share_ns) FILTER (streaming_ns > 0), 0) AS worst_stall_ns,
    bool_or(is_estimate) AS is_estimate
FROM _prompt_shares JOIN _steps USING (step_no) JOIN _step_audience USING (step_no)
WHERE request_no IS NOT NULL
GROUP BY request_no
HAVING interference_ns + queue_delay_ns > 0;
