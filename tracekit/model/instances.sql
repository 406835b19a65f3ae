-- The run's instances, what each can show, and which requests it held.

CREATE TABLE _instances AS
WITH
    -- A decode worker has steps, and no request of its own.
    own_schema AS (
        SELECT instance, if(list_contains(abilities, 'steps'), process_id, NULL) AS process_id, resource_id, source
        FROM _processes JOIN _step_writers USING (instance) JOIN _sources USING (source)
        WHERE is_engine
    ),
    configured AS (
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
            process_id,
            source
        FROM own_schema JOIN _run_resources USING (instance, resource_id)
    ),
    timed AS (SELECT request_span_id FROM _source_tokens GROUP BY ALL HAVING count(*) > 1),
    -- SGLang's instances are its schedulers, and have no resource of their own.
    seen AS (
        SELECT
            instance,
            min(source) AS source,
            mode(model) AS model,
            -- What a source can record, but did not for this instance.
            [
                if(bool_or(has_token_times), NULL, 'token_times'),
                if(count(scheduled_ns) + count(key) > 0, NULL, 'preemptions'),
                if(count(cached_tokens) > 0, NULL, 'cache_hits'),
                if(count(miss_reason) > 0, NULL, 'miss_reasons')
            ] AS lacks
        FROM (
            SELECT
                * REPLACE (unnest(list_distinct([instance, stream_instance])) AS instance),
                key IS NOT NULL OR span_id IN (FROM timed) AS has_token_times
            FROM _all_requests
        )
        GROUP BY instance
    ),
    described AS (
        FROM configured
        UNION ALL BY NAME
        SELECT
            instance,
            (SELECT first(run ORDER BY own.instance != seen.instance, run != source, run) FROM _run_resources AS own) AS run,
            engine,
            false AS is_predicted,
            coalesce(model, (
                SELECT min(_text(attributes, 'gen_ai.request.model')) FROM _run_resources ANTI JOIN configured USING (instance)
            )) AS model,
            source
        FROM seen JOIN _sources USING (source) ANTI JOIN configured USING (instance)
    )
SELECT described.*, [one FOR one IN abilities IF NOT coalesce(list_contains(lacks, one), false)] AS abilities
FROM described JOIN _sources USING (source) LEFT JOIN seen USING (instance);

-- Any number of requests that are not in the trace may have shared their steps.
CREATE VIEW _sampled_instances AS SELECT instance FROM _instances JOIN _step_writers USING (instance) WHERE process_id IS NULL;

-- Which instance holds a request from when. Only with separate pools is there more than one.
CREATE TABLE _all_stays AS
WITH moves AS (
    SELECT request_no, instance, 0 AS since_ns FROM _all_requests
    UNION ALL
    SELECT request_no, instance, start_ns FROM _all_waits WHERE state = 'queue'
    UNION ALL
    SELECT request_no, to_instance, end_ns FROM _all_waits WHERE to_instance IN (SELECT instance FROM _instances)
    UNION ALL
    SELECT request_no, stream_instance, first_token_ns FROM _all_requests
    WHERE stream_instance != instance AND first_token_ns IS NOT NULL
)
SELECT request_no, since_ns, min(instance) AS instance FROM moves GROUP BY ALL;

CREATE TABLE _keys AS
SELECT stay.instance, key, min(request_no) AS request_no
FROM _all_stays AS stay JOIN _all_requests USING (request_no)
WHERE key IS NOT NULL
GROUP BY ALL;

-- `step_no` runs on from one instance to the next.
CREATE TABLE _step_offsets AS
SELECT instance, process_id, steps, (sum(steps) OVER (ORDER BY instance) - steps)::BIGINT AS steps_before
FROM _instances JOIN (SELECT process_id, count(*) AS steps FROM _digest_steps GROUP BY ALL) USING (process_id);

-- They finished requests, so they took steps, and none is in the trace.
CREATE VIEW _stepless_instances AS
SELECT instance FROM (FROM _instances WHERE process_id IS NOT NULL) ANTI JOIN _step_offsets USING (instance)
SEMI JOIN (SELECT instance FROM _all_requests WHERE output_tokens > 0) USING (instance);

CREATE VIEW _all_steps AS
SELECT steps_before + position AS step_no, instance, step.* EXCLUDE (process_id, position),
    greatest(decode_tokens - decode_seqs, 0) AS draft_tokens
FROM _digest_steps AS step JOIN _step_offsets USING (process_id);

-- A stretch is a request's part in consecutive steps: any number in which it decodes one token each, or else just one.
-- `context_tokens` is as in its first step.
CREATE VIEW _all_stretches AS
SELECT
    instance, key, kind, steps_before + first_position AS first_step_no, steps_before + last_position AS last_step_no,
    new_tokens, context_tokens, output_tokens
FROM _digest_stretches JOIN _step_offsets USING (process_id);

CREATE VIEW _all_pauses AS
SELECT instance, span_id, start_ns, end_ns, reason FROM _digest_pauses JOIN _instances USING (process_id);

-- The rest are filled by step_fits.py and stream_fits.py, an instance at a time.
-- `base_ns` is what a step would have cost with no prompt in it, at the device's pace just then. The others are at its
-- usual pace, or in an instance with slow spells, at its best. `slowdown` is how many times slower it was, in a spell.
-- Of the prediction, `cliff_ns` is for a batch past a cliff, and `draft_ns` for drafts, if their cost could be fitted.
CREATE TABLE _step_estimates (
    step_no BIGINT, base_ns BIGINT, usual_base_ns BIGINT, predicted_ns BIGINT, cliff_ns BIGINT, draft_ns BIGINT, slowdown DOUBLE
);
CREATE TABLE _slow_spells (instance VARCHAR, start_ns BIGINT, end_ns BIGINT, steps BIGINT, ratio DOUBLE, end_ratio DOUBLE);
-- `slowdown` again, for an instance without steps.
CREATE TABLE _stream_slowdowns (request_no BIGINT, slowdown DOUBLE);
-- `seqs` is the largest batch below the cliff.
CREATE TABLE _cliffs (instance VARCHAR, seqs BIGINT, jump_ns DOUBLE);
-- A `Profile` of like_work.py.
CREATE TABLE _profiles (instance VARCHAR, profile BLOB);
CREATE TABLE _step_fits (
    instance VARCHAR, step_ns DOUBLE, decode_seq_ns DOUBLE, decode_context_ns DOUBLE, prompt_token_ns DOUBLE,
    prompt_pair_ns DOUBLE, decode_only_steps BIGINT, decode_error DOUBLE, typical_step_ns BIGINT, typical_prompt_pairs DOUBLE,
    pipeline_stages BIGINT
);
