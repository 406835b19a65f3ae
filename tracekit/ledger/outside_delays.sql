-- What a client waited beyond the engine's own time. A buffered stream is late to start and ends on time; the engine's
-- delays in it are already counted.
CREATE TEMP TABLE _outside_delays AS
WITH
    in_stream AS (
        SELECT request_no, sum(excess_ns) AS ns FROM _delays SEMI JOIN _clients USING (request_no) WHERE stage = 'stream'
        GROUP BY ALL
    ),
    lags AS (
        SELECT
            request_no,
            greatest(client.e2e_ns - request.e2e_ns, 0) AS end_lag_ns,
            greatest(client.ttft_ns - request.ttft_ns - coalesce(in_stream.ns, 0), 0) AS first_lag_ns,
            greatest(end_lag_ns, first_lag_ns) AS lag_ns,
            CASE
                WHEN _is_most_of(client.send_delay_ns, lag_ns) THEN 'late_send'
                WHEN _is_most_of(end_lag_ns, first_lag_ns) THEN 'network'
                ELSE 'buffering'
            END AS delay,
            greatest(typical_step_ns, 0) AS allowed_ns
        FROM _clients AS client
        JOIN _requests AS request USING (request_no)
        LEFT JOIN _typical_steps USING (instance)
        LEFT JOIN in_stream USING (request_no)
        WHERE request.status = 'ok'
    )
SELECT request_no, 'ttft' AS stage, delay, (lag_ns - allowed_ns)::BIGINT AS excess_ns
FROM lags
WHERE lag_ns > allowed_ns;
