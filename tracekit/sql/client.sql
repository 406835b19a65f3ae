-- What the client saw of each request. Its clock may differ from the engine's, so only durations are kept.

CREATE TABLE _clients AS
SELECT
    request_no,
    client.span_id,
    client.end_ns - client.start_ns AS e2e_ns,
    _int(attributes, 'tracekit.client.send_delay_ns') AS send_delay_ns,
    _ints(attributes, 'tracekit.client.token_offsets_ns')[1] AS ttft_ns,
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
