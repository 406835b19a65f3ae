-- An outline is a request that is known by a few moments, not by its steps. Each dialect fills these tables.

-- A moment that the source does not record is null.
CREATE TABLE _raw_outlines (
    trace_id VARCHAR, span_id VARCHAR, request_id VARCHAR, model VARCHAR, status VARCHAR, finish_reason VARCHAR,
    instance VARCHAR,
    stream_instance VARCHAR,  -- Only if it decoded elsewhere.
    input_tokens BIGINT, output_tokens BIGINT, cached_tokens BIGINT,
    start_ns BIGINT, tokenized_ns BIGINT, queued_ns BIGINT, scheduled_ns BIGINT, first_token_ns BIGINT,
    last_token_ns BIGINT, end_ns BIGINT,
    is_queued_between_steps BOOLEAN DEFAULT false,  -- If so, it waited out a step before `queued_ns`.
    mixes_steps BOOLEAN DEFAULT false,  -- Whether streams advance in the steps that run prompts.
    send_delay_ns BIGINT
);

-- `follows` is false where tokens before it are missing.
CREATE TABLE _raw_tokens (span_id VARCHAR, time_ns BIGINT, follows BOOLEAN, batch_id VARCHAR);

-- `state` is preempted, recompute or kv_transfer.
CREATE TABLE _raw_waits (span_id VARCHAR, state VARCHAR, start_ns BIGINT, end_ns BIGINT);

-- A request's part in a batch.
CREATE TABLE _raw_members (
    span_id VARCHAR, instance VARCHAR, batch_id VARCHAR, kind VARCHAR, start_ns BIGINT, end_ns BIGINT, has_token BOOLEAN
);

CREATE TABLE _raw_problems (noun VARCHAR, description VARCHAR, number BIGINT);

CREATE VIEW _foreign AS
SELECT instance, span.* FROM _foreign_spans AS span JOIN _run_resources USING (resource_id)
WHERE dialect = (FROM _dialect) AND start_ns BETWEEN since_ns AND until_ns;

-- A latency attribute, which is in seconds. TensorRT-LLM writes -1 for one that it lacks.
CREATE MACRO _latency_ns(attributes, name) AS CASE
    WHEN _real(attributes, 'gen_ai.latency.' || name) BETWEEN 0 AND 1e7
        THEN round(_real(attributes, 'gen_ai.latency.' || name) * 1e9)::BIGINT
END;

CREATE MACRO _count(tokens) AS CASE WHEN tokens BETWEEN 0 AND 1e9 THEN tokens END;

-- Finish reasons come as a list, or as the JSON of one in a string.
CREATE MACRO _finish_reason(attributes) AS try(_text(attributes, 'gen_ai.response.finish_reasons')::JSON ->> '$[0]');

-- What every engine that follows vLLM's names puts on its request span.
CREATE VIEW _foreign_requests AS
SELECT
    instance,
    trace_id,
    span_id,
    coalesce(_text(attributes, 'gen_ai.request.id'), _text(attributes, 'rid'), span_id) AS request_id,
    _text(attributes, 'gen_ai.response.model') AS model,
    _finish_reason(attributes) AS finish_reason,
    CASE
        WHEN lower(finish_reason) IN ('abort', 'aborted', 'cancelled') THEN 'aborted'
        WHEN lower(finish_reason) IN ('timeout', 'timed_out', 'error') OR status_code = 2 THEN 'failed'
        ELSE 'ok'
    END AS status,
    _int(attributes, 'gen_ai.usage.prompt_tokens') AS input_tokens,
    _int(attributes, 'gen_ai.usage.completion_tokens') AS output_tokens,
    _int(attributes, 'gen_ai.usage.cached_tokens') AS cached_tokens,
    start_ns,
    start_ns + _latency_ns(attributes, 'time_to_first_token') AS first_token_ns,
    start_ns + _latency_ns(attributes, 'e2e') AS last_token_ns,
    end_ns,
    attributes,
    events
FROM _foreign
WHERE start_ns BETWEEN 1 AND 8e18 AND end_ns >= start_ns;

INSERT INTO _raw_problems
SELECT 'request span', 'left out for lacking valid times', (SELECT count(*) FROM _foreign) - count(*) FROM _foreign_requests;

CREATE MACRO _hide(seen_phases, hidden) AS TABLE
SELECT
    phase,
    position,
    list_contains(seen_phases, phase) OR phase = 'unexplained' AS is_seen,
    coalesce(hidden[phase], [])::VARCHAR[] AS may_hide
FROM _phases;
