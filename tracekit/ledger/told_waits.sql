-- Where spans give no reason for a wait, the engine's metrics or log may: a request's wait is split as all were then.

CREATE TEMP TABLE _told_shares AS
SELECT
    request_no,
    sum(kv_s) FILTER (is_before_token) / nullif(sum(all_s) FILTER (is_before_token), 0) AS kv_share,
    sum(held_s) FILTER (is_before_token) / nullif(sum(all_s) FILTER (is_before_token), 0) AS held_share,
    sum(preemptions) > 0 AS saw_preemption
FROM (
    SELECT request_no, all_s, kv_s, held_s, preemptions, told.start_ns <= coalesce(first_token_ns, own.end_ns) AS is_before_token
    FROM _requests AS own JOIN _told_waits AS told ON told.start_ns <= own.end_ns AND told.end_ns >= own.start_ns
    WHERE method != 'steps' AND coalesce(told.instance = own.instance, true)
)
GROUP BY request_no;

INSERT INTO _delays
SELECT request_no, stage, told.delay, NULL, floor(excess_ns * share), 0
FROM _delays JOIN _told_shares USING (request_no), (VALUES ('no_blocks', kv_share), ('held_back', held_share)) AS told(delay, share)
WHERE _delays.delay = 'queue' AND share > 0;

UPDATE _delays SET excess_ns = floor(excess_ns * greatest(1 - kv_share - held_share, 0))
FROM _told_shares AS told WHERE _delays.request_no = told.request_no AND delay = 'queue' AND kv_share + held_share > 0;

UPDATE _delays SET delay = 'preempted'
WHERE delay = 'slow_stream' AND request_no IN (SELECT request_no FROM _told_shares WHERE saw_preemption);
