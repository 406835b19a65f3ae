-- The `prefill_chunk` and `decode_step` spans that detail `full` would have had for the selected requests.

CREATE OR REPLACE TEMP VIEW _token_spans AS
WITH
    expanded AS (
        SELECT stretch.*, request.trace_id, request.span_id AS parent_span_id,
            unnest(range(first_step_no, last_step_no + 1)) AS step_no
        FROM _all_stretches AS stretch JOIN _keys USING (instance, key) JOIN _picked AS request USING (request_no)
    ),
    step_spans AS (
        SELECT step_no, step_id, span.trace_id AS step_trace_id, span_id AS step_span_id, resource_id, scope,
            span.start_ns, span.end_ns
        FROM _all_steps AS step JOIN _spans AS span USING (instance, span_id)
        WHERE name = 'engine_step' AND span.start_ns = span_start_ns
    ),
    recorded AS (
        SELECT trace_id, parent_span_id, resource_id, _int(attributes, 'tracekit.step.id') AS step_id
        FROM _spans WHERE name IN ('prefill_chunk', 'decode_step')
    )
SELECT
    trace_id,
    -- The same in every export, so that a span which is sent twice counts once.
    md5(trace_id || parent_span_id || step_span_id)[:16] AS span_id,
    parent_span_id,
    resource_id,
    scope,
    if(kind = 'decode', 'decode_step', 'prefill_chunk') AS name,
    1 AS kind,
    start_ns,
    end_ns,
    map_concat(
        MAP {
            'tracekit.step.id': to_json(step_id),
            'tracekit.new_tokens': to_json(new_tokens),
            'tracekit.context_tokens': to_json(context_tokens + step_no - first_step_no)
        },
        if(expanded.kind = 'recompute', MAP {'tracekit.recompute': to_json(true)}, NULL)
    ) AS attributes,
    [{'trace_id': step_trace_id, 'span_id': step_span_id, 'attributes': MAP {}::MAP(VARCHAR, JSON)}] AS links
FROM expanded JOIN step_spans USING (step_no) ANTI JOIN recorded USING (trace_id, parent_span_id, resource_id, step_id);
