-- Spans of schema version 1, as typed tables. The dialects read any other.

CREATE VIEW _spans AS
SELECT instance, span.* FROM store.spans AS span JOIN _run_resources USING (resource_id)
WHERE start_ns BETWEEN since_ns AND until_ns;

CREATE TABLE _instances AS
WITH extents AS (
    SELECT instance, min(resource_id) AS resource_id, max(end_ns) AS last_record_ns
    FROM _spans
    WHERE (FROM _dialect) = 'tracekit'
    GROUP BY instance
    HAVING bool_or(name IN ('request', 'request_arrived', 'engine_step', 'queue'))
)
SELECT
    instance,
    run,
    coalesce(_text(attributes, 'tracekit.engine.name'), 'instrumented_engine') AS engine,
    coalesce(_flag(attributes, 'tracekit.run.predicted'), false) AS is_predicted,
    _text(attributes, 'gen_ai.request.model') AS model,
    _text(attributes, 'tracekit.engine.role') AS role,
    _text(attributes, 'tracekit.engine.policy') AS policy,
    _int(attributes, 'tracekit.engine.token_budget') AS token_budget,
    _int(attributes, 'tracekit.engine.max_seqs') AS max_seqs,
    _int(attributes, 'tracekit.engine.block_size') AS block_size,
    _int(attributes, 'tracekit.engine.num_blocks') AS num_blocks,
    _flag(attributes, 'tracekit.engine.chunked_prefill') AS chunked_prefill,
    _flag(attributes, 'tracekit.engine.prefix_caching') AS prefix_caching,
    _text(attributes, 'tracekit.device.name') AS device,
    _real(attributes, 'tracekit.device.peak_flops') AS peak_flops,
    _real(attributes, 'tracekit.device.peak_bytes_per_s') AS peak_bytes_per_s,
    _int(attributes, 'tracekit.model.parameters') AS parameters,
    _int(attributes, 'tracekit.model.weight_bytes') AS weight_bytes,
    _int(attributes, 'tracekit.model.kv_bytes_per_token') AS kv_bytes_per_token,
    _int(attributes, 'tracekit.model.layer_parameters') AS layer_parameters,
    _int(attributes, 'tracekit.model.head_parameters') AS head_parameters,
    _int(attributes, 'tracekit.model.attention_width') AS attention_width,
    _texts(attributes, 'tracekit.engine.fallbacks') AS fallbacks,
    last_record_ns
FROM extents JOIN _run_resources USING (instance, resource_id);

-- `request_arrived` stands in for a `request` span that never came, and knows its id as a parent.
CREATE TABLE _request_spans AS
WITH candidates AS (
    SELECT *, name = 'request' AS is_closed, _int(attributes, 'tracekit.request.key') AS key
    FROM _spans
    WHERE name IN ('request', 'request_arrived') AND key IS NOT NULL
    QUALIFY row_number() OVER (PARTITION BY instance, key ORDER BY is_closed DESC, start_ns, span_id) = 1
)
SELECT
    row_number() OVER (ORDER BY start_ns, instance, key) AS request_no,
    coalesce(_text(attributes, 'gen_ai.response.id'), 'key-' || key) AS request_id,
    instance,
    key,
    trace_id,
    if(is_closed, span_id, coalesce(parent_span_id, span_id)) AS span_id,
    if(is_closed, coalesce(_text(attributes, 'tracekit.request.status'), 'ok'), 'unfinished') AS status,
    start_ns,
    greatest(start_ns, if(is_closed, end_ns, last_record_ns)) AS end_ns,
    _int(attributes, 'tracekit.request.frontend_ns') AS frontend_ns,
    _int(attributes, 'gen_ai.usage.input_tokens') AS input_tokens,
    _int(attributes, 'gen_ai.usage.output_tokens') AS reported_tokens,
    _int(attributes, 'gen_ai.usage.cache_read.input_tokens') AS cached_tokens,
    _texts(attributes, 'gen_ai.response.finish_reasons')[1] AS finish_reason,
    _text(attributes, 'tracekit.cache.miss_reason') AS miss_reason,
    _int(attributes, 'tracekit.cache.lost_tokens') AS lost_tokens,
    _int(attributes, 'tracekit.cache.diverged_at') AS diverged_at,
    _int(attributes, 'tracekit.cache.shares_with') AS shares_with_key,
    _int(attributes, 'tracekit.cache.shared_tokens') AS shared_tokens
FROM candidates JOIN _instances USING (instance);

-- `request_no` is null for an orphan.
CREATE TABLE _child_spans AS
SELECT
    request_no,
    child.instance,
    child.span_id,
    name,
    child.start_ns,
    greatest(child.start_ns, child.end_ns) AS end_ns,
    _int(attributes, 'tracekit.step.id') AS step_id,
    _int(attributes, 'tracekit.preemption.by') AS by_key,
    _int(attributes, 'tracekit.preemption.discarded_tokens') AS discarded_tokens,
    _int(attributes, 'tracekit.transfer.bytes') AS transfer_bytes,
    _int(attributes, 'tracekit.transfer.wait_ns') AS transfer_wait_ns,
    _text(attributes, 'tracekit.transfer.wait_reason') AS transfer_wait_reason,
    if(name = 'kv_transfer', _text(attributes, 'tracekit.transfer.to_instance'), NULL) AS to_instance
FROM _spans AS child
LEFT JOIN _request_spans AS request
    ON child.trace_id = request.trace_id AND child.parent_span_id = request.span_id
WHERE name IN ('tokenize', 'queue', 'preempted', 'kv_transfer');

UPDATE _child_spans SET to_instance = _life_at(to_instance, end_ns) WHERE to_instance IS NOT NULL;

-- Which instance holds a request from when. Only with separate pools is there more than one.
CREATE TABLE _stays AS
WITH moves AS (
    SELECT request_no, instance, 0 AS since_ns FROM _request_spans
    UNION ALL
    SELECT request_no, instance, start_ns FROM _child_spans WHERE name = 'queue'
    UNION ALL
    SELECT request_no, to_instance, end_ns FROM _child_spans WHERE to_instance IN (SELECT instance FROM _instances)
)
SELECT request_no, key, since_ns, min(moves.instance) AS instance
FROM moves JOIN _request_spans USING (request_no)
GROUP BY ALL;

CREATE TABLE _keys AS SELECT instance, key, min(request_no) AS request_no FROM _stays GROUP BY ALL;

-- A table of its own, or the checks below would each parse the arrays again.
CREATE TABLE _typed_steps AS
SELECT
    instance,
    span_id,
    start_ns,
    end_ns,
    _int(attributes, 'tracekit.step.id') AS step_id,
    _int(attributes, 'tracekit.step.num_waiting') AS num_waiting,
    _text(attributes, 'tracekit.step.wait_reason') AS wait_reason,
    _int(attributes, 'tracekit.step.kv_blocks_used') AS kv_blocks_used,
    _int(attributes, 'tracekit.step.schedule_ns') AS schedule_ns,
    _int(attributes, 'tracekit.step.device_ns') AS device_ns,
    _int(attributes, 'tracekit.step.sample_ns') AS sample_ns,
    _int(attributes, 'tracekit.step.launch_ns') AS launch_ns,
    _flag(attributes, 'tracekit.step.replayed') AS is_replayed,
    _ints(attributes, 'tracekit.step.preempted') AS preempted_keys,
    _ints(attributes, 'tracekit.step.requests') AS keys,
    _texts(attributes, 'tracekit.step.kinds') AS kinds,
    _ints(attributes, 'tracekit.step.new_tokens') AS new_tokens,
    _ints(attributes, 'tracekit.step.context_tokens') AS context_tokens,
    _ints(attributes, 'tracekit.step.output_tokens') AS output_tokens
FROM _spans
WHERE name = 'engine_step';

CREATE MACRO _are_counts(items, length, most) AS
    len(items) = length AND list_count(items) = length
    AND (length = 0 OR list_min(items) >= 0 AND list_max(items) <= most);

-- A step that is malformed, or repeats an id, is left out. It then counts as missing.
CREATE TABLE _step_spans AS
WITH distinct_steps AS (
    SELECT rowid AS typed_no, * EXCLUDE (keys, kinds, new_tokens, context_tokens, output_tokens)
    FROM _typed_steps
    WHERE step_id >= 0
        AND end_ns >= start_ns
        AND list_unique(keys) = len(keys)
        AND len(kinds) = len(keys) AND list_count(kinds) = len(keys)
        AND list_has_all(['prefill', 'decode', 'recompute'], kinds)
        AND _are_counts(new_tokens, len(keys), 1e9)
        AND _are_counts(context_tokens, len(keys), 1e9)
        AND _are_counts(output_tokens, len(keys), 1e3)
    QUALIFY row_number() OVER (PARTITION BY instance, step_id ORDER BY start_ns, span_id) = 1
)
SELECT row_number() OVER (ORDER BY instance, step_id) AS step_no, * FROM distinct_steps;

CREATE TABLE _members AS
WITH flat AS (
    SELECT
        step_no,
        step.instance,
        unnest(keys) AS key,
        unnest(kinds) AS kind,
        unnest(new_tokens) AS new_tokens,
        unnest(context_tokens) AS context_tokens,
        unnest(output_tokens) AS output_tokens
    FROM _typed_steps AS typed JOIN _step_spans AS step ON typed.rowid = typed_no
)
SELECT step_no, request_no, key, kind, new_tokens, context_tokens, output_tokens
FROM flat LEFT JOIN _keys USING (instance, key);

DROP TABLE _typed_steps;

CREATE TABLE _pauses AS
SELECT instance, span_id, start_ns, end_ns, coalesce(_text(attributes, 'tracekit.pause.reason'), 'other') AS reason
FROM _spans
WHERE name = 'host_pause' AND end_ns > start_ns;
