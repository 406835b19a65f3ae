-- A run that has client spans and no others. Each has its tokens, and nothing behind them.

CREATE VIEW _client_spans AS
SELECT
    *,
    greatest(end_ns - start_ns, 0) AS e2e_ns,
    list_sort(list_filter(_ints(attributes, 'tracekit.client.token_offsets_ns'), lambda ns: ns BETWEEN 0 AND e2e_ns))
        AS offsets_ns,
    coalesce(offsets_ns[1], _int(attributes, 'tracekit.client.first_token_offset_ns')) AS first_ns,
    coalesce(offsets_ns[-1], _int(attributes, 'tracekit.client.last_token_offset_ns')) AS last_ns
FROM _spans
WHERE name = 'client_request';

INSERT INTO _raw_outlines BY NAME
SELECT
    instance,
    trace_id,
    span_id,
    coalesce(_text(attributes, 'gen_ai.response.id'), 'index-' || _int(attributes, 'tracekit.client.index'), span_id)
        AS request_id,
    _client_status(attributes, status_code) AS status,
    _texts(attributes, 'gen_ai.response.finish_reasons')[1] AS finish_reason,
    _int(attributes, 'gen_ai.usage.input_tokens') AS input_tokens,
    coalesce(_int(attributes, 'gen_ai.usage.output_tokens'), len(offsets_ns)) AS output_tokens,
    _int(attributes, 'gen_ai.usage.cache_read.input_tokens') AS cached_tokens,
    start_ns,
    CASE WHEN first_ns BETWEEN 0 AND e2e_ns THEN start_ns + first_ns END AS first_token_ns,
    CASE WHEN last_ns BETWEEN 0 AND e2e_ns THEN start_ns + last_ns END AS last_token_ns,
    start_ns + e2e_ns AS end_ns,
    least(greatest(coalesce(_int(attributes, 'tracekit.client.send_delay_ns'), 0), 0), first_ns, e2e_ns) AS send_delay_ns
FROM _client_spans;

INSERT INTO _raw_tokens SELECT span_id, start_ns + unnest(offsets_ns), true, NULL FROM _client_spans;

CREATE OR REPLACE TABLE _phases AS FROM _hide([]::VARCHAR[], MAP {'unexplained': []::VARCHAR[]});
