-- What the client saw of each request. Its clock may differ from the engine's, so only durations are kept.

CREATE TABLE _clients AS
SELECT
    request_no,
    client.span_id,
    client.end_ns - client.start_ns AS e2e_ns,
    _int(attributes, 'tracekit.client.send_delay_ns') AS send_delay_ns,
    coalesce(
        _ints(attributes, 'tracekit.client.token_offsets_ns')[1], _int(attributes, 'tracekit.client.first_token_offset_ns')
    ) AS ttft_ns,
    _client_status(attributes, status_code) AS status,
    status_message AS error,
    _ints(attributes, 'tracekit.client.token_offsets_ns') AS offsets_ns,
    list_max([offsets_ns[n + 1] - offsets_ns[n] FOR n IN range(1, len(offsets_ns))]) AS worst_gap_ns
FROM _client_matches AS client
JOIN _requests AS request ON served_trace_id = request.trace_id AND served_span_id = request.span_id
QUALIFY row_number() OVER (PARTITION BY request_no ORDER BY distance_ns) = 1;

-- Requests that this run's clients sent and that no engine recorded: a gateway may have turned them away.
CREATE VIEW _unserved_clients AS
SELECT span_id, _client_status(attributes, status_code) AS status, status_message AS error
FROM _client_matches
WHERE served_span_id IS NULL
    AND resource_id IN (SELECT resource_id FROM _client_matches SEMI JOIN _clients USING (span_id));

-- A buffered stream is late to start and ends on time; the engine's delays in it are already counted.
CREATE TABLE _outside_delays AS
WITH
    in_stream AS (SELECT request_no, sum(excess_ns) AS ns FROM _engine_delays WHERE stage = 'stream' GROUP BY ALL),
    lags AS (
        SELECT
            request_no,
            greatest(client.e2e_ns - request.e2e_ns, 0) AS end_lag_ns,
            greatest(client.ttft_ns - request.ttft_ns - coalesce(in_stream.ns, 0), 0) AS first_lag_ns,
            greatest(end_lag_ns, first_lag_ns) AS lag_ns,
            CASE
                WHEN 2 * send_delay_ns >= lag_ns THEN 'late_send'
                WHEN first_lag_ns > 2 * end_lag_ns THEN 'buffering'
                ELSE 'network'
            END AS detail,
            greatest(typical_step_ns, 0) AS allowed_ns
        FROM _clients AS client
        JOIN _requests AS request USING (request_no)
        LEFT JOIN _yardsticks USING (instance)
        LEFT JOIN in_stream USING (request_no)
        WHERE request.status = 'ok'
    )
SELECT request_no, 'ttft' AS stage, 'outside_engine' AS cause, detail, (lag_ns - allowed_ns)::BIGINT AS excess_ns
FROM lags
WHERE lag_ns > allowed_ns;
