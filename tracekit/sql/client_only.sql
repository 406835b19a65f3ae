-- A run that has client spans and no others. Each becomes a request, with its tokens and nothing behind them.

CREATE TABLE _client_spans AS
SELECT
    row_number() OVER (ORDER BY start_ns, instance, span_id) AS request_no,
    *,
    _client_status(attributes, status_code) AS status,
    greatest(end_ns - start_ns, 0) AS e2e_ns,
    list_sort(list_filter(_ints(attributes, 'tracekit.client.token_offsets_ns'), lambda ns: ns BETWEEN 0 AND e2e_ns))
        AS offsets_ns,
    least(greatest(coalesce(_int(attributes, 'tracekit.client.send_delay_ns'), 0), 0), coalesce(offsets_ns[1], e2e_ns))
        AS send_delay_ns
FROM _spans
WHERE name = 'client_request' AND (FROM _source) = 'client';

INSERT INTO _request_spans BY NAME
SELECT
    request_no,
    coalesce(_text(attributes, 'gen_ai.response.id'), span_id) AS request_id,
    instance,
    request_no AS key,
    trace_id,
    span_id,
    status,
    start_ns,
    start_ns + e2e_ns AS end_ns,
    _int(attributes, 'gen_ai.usage.input_tokens') AS input_tokens,
    _int(attributes, 'gen_ai.usage.output_tokens') AS reported_tokens,
    _int(attributes, 'gen_ai.usage.cache_read.input_tokens') AS cached_tokens,
    _texts(attributes, 'gen_ai.response.finish_reasons')[1] AS finish_reason
FROM _client_spans;

INSERT INTO _stays BY NAME SELECT request_no, request_no AS key, 0 AS since_ns, instance FROM _client_spans;

CREATE TABLE _client_tokens AS
WITH arrivals AS (
    SELECT request_no, generate_subscripts(offsets_ns, 1) AS token_no, start_ns + unnest(offsets_ns) AS time_ns
    FROM _client_spans
)
SELECT *, time_ns - lag(time_ns) OVER (PARTITION BY request_no ORDER BY token_no) AS gap_ns, token_no = 1 AS is_first
FROM arrivals;
