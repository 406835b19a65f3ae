-- Requests, the spans under them, and pauses.

-- `request_arrived` stands in for a `request` span that never came, and knows its id as a parent.
CREATE TEMP TABLE new_requests AS
WITH typed AS (
    SELECT
        process_id,
        _int(attributes, 'tracekit.request.key') AS key,
        name = 'request' AS is_closed,
        trace_id,
        if(is_closed, span.span_id, coalesce(parent_span_id, span.span_id)) AS span_id,
        if(is_closed, parent_span_id, NULL) AS caller_span_id,
        start_ns,
        end_ns,
        _text(attributes, 'gen_ai.response.id') AS request_id,
        if(is_closed, coalesce(_text(attributes, 'tracekit.request.status'), 'ok'), 'unfinished') AS status,
        _texts(attributes, 'gen_ai.response.finish_reasons')[1] AS finish_reason,
        _int(attributes, 'tracekit.request.frontend_ns') AS frontend_ns,
        _int(attributes, 'gen_ai.usage.input_tokens') AS input_tokens,
        _int(attributes, 'gen_ai.usage.output_tokens') AS output_tokens,
        _int(attributes, 'gen_ai.usage.cache_read.input_tokens') AS cached_tokens,
        _int(attributes, 'tracekit.cache.remote_tokens') AS remote_tokens,
        _text(attributes, 'tracekit.cache.miss_reason') AS miss_reason,
        _int(attributes, 'tracekit.cache.lost_tokens') AS lost_tokens,
        _int(attributes, 'tracekit.cache.diverged_at') AS diverged_at,
        _int(attributes, 'tracekit.cache.shares_with') AS shares_with_key,
        _int(attributes, 'tracekit.cache.shared_tokens') AS shared_tokens,
        _ints(attributes, 'tracekit.cache.prefix_lengths') AS prefix_lengths,
        _ints(attributes, 'tracekit.cache.prefix_hashes') AS prefix_hashes,
        _labels_of(attributes) AS labels
    FROM changed_spans AS span
    WHERE name IN ('request', 'request_arrived') AND key IS NOT NULL
)
FROM typed QUALIFY row_number() OVER (PARTITION BY process_id, key ORDER BY is_closed DESC, start_ns, span_id) = 1;

CREATE TEMP TABLE new_request_children AS
SELECT
    process_id,
    trace_id,
    parent_span_id,
    span_id,
    name,
    start_ns,
    greatest(start_ns, end_ns) AS end_ns,
    _int(attributes, 'tracekit.step.id') AS step_id,
    _int(attributes, 'tracekit.preemption.by') AS by_key,
    _int(attributes, 'tracekit.preemption.discarded_tokens') AS discarded_tokens,
    _int(attributes, 'tracekit.transfer.bytes') AS transfer_bytes,
    _int(attributes, 'tracekit.transfer.wait_ns') AS transfer_wait_ns,
    _text(attributes, 'tracekit.transfer.wait_reason') AS transfer_wait_reason,
    if(name = 'kv_transfer', _text(attributes, 'tracekit.transfer.to_instance'), NULL) AS to_id
FROM changed_spans
WHERE name IN ('tokenize', 'queue', 'preempted', 'kv_transfer');

-- These only repeat the members of steps. They are counted so that orphans show.
CREATE TEMP TABLE new_token_spans AS
SELECT process_id, trace_id, parent_span_id, count(*) AS spans
FROM changed_spans
WHERE name IN ('prefill_chunk', 'decode_step')
GROUP BY ALL;

CREATE TEMP TABLE new_pauses AS
SELECT process_id, span_id, start_ns, end_ns, coalesce(_text(attributes, 'tracekit.pause.reason'), 'other') AS reason
FROM changed_spans
WHERE name = 'host_pause' AND end_ns > start_ns;
