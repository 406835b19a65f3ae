-- What the client saw of each request. Its clock may differ from the engine's, so only durations are kept.

-- Replayed workloads repeat their ids, so a client span goes to its own child if the store has one,
-- and otherwise to the request with its id that is nearest in time, in whichever run that is.
CREATE TABLE _clients AS
WITH
    clients AS (
        SELECT *, _text(attributes, 'gen_ai.response.id') AS request_id FROM store.spans WHERE name = 'client_request'
    ),
    served AS (
        SELECT trace_id, span_id, parent_span_id, start_ns, _text(attributes, 'gen_ai.response.id') AS request_id
        FROM store.spans
        WHERE name = 'request' AND EXISTS (FROM clients)
    ),
    by_parent AS (
        SELECT c.*, s.trace_id AS served_trace_id, s.span_id AS served_span_id, 0 AS distance_ns
        FROM clients AS c JOIN served AS s ON c.trace_id = s.trace_id AND c.span_id = s.parent_span_id
    ),
    by_id AS (
        SELECT c.*, s.trace_id, s.span_id, 1 + abs(c.start_ns - s.start_ns) AS distance_ns
        FROM clients AS c ANTI JOIN by_parent USING (trace_id, span_id) JOIN served AS s USING (request_id)
        QUALIFY row_number() OVER (PARTITION BY c.trace_id, c.span_id ORDER BY distance_ns) = 1
    ),
    matched AS (FROM by_parent UNION ALL FROM by_id)
SELECT
    request_no,
    client.span_id,
    client.end_ns - client.start_ns AS e2e_ns,
    _int(attributes, 'tracekit.client.send_delay_ns') AS send_delay_ns,
    _ints(attributes, 'tracekit.client.token_offsets_ns')[1] AS ttft_ns,
    _ints(attributes, 'tracekit.client.token_offsets_ns')[-1] AS last_token_offset_ns
FROM matched AS client
JOIN _requests AS request ON served_trace_id = request.trace_id AND served_span_id = request.span_id
QUALIFY row_number() OVER (PARTITION BY request_no ORDER BY distance_ns) = 1;
