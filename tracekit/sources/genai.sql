-- For sources to build on: what engines that follow vLLM's attribute names put on their request span.

-- A latency attribute, which is in seconds. TensorRT-LLM writes -1 for one that it lacks.
CREATE MACRO _latency_ns(attributes, name) AS CASE
    WHEN _real(attributes, 'gen_ai.latency.' || name) BETWEEN 0 AND 1e7
        THEN round(_real(attributes, 'gen_ai.latency.' || name) * 1e9)::BIGINT
END;

-- Finish reasons come as a list, or as the JSON of one in a string.
CREATE MACRO _finish_reason(attributes) AS try(_text(attributes, 'gen_ai.response.finish_reasons')::JSON ->> '$[0]');

CREATE VIEW _placed_requests AS
SELECT instance, span.*, start_ns BETWEEN 1 AND 8e18 AND end_ns >= start_ns AS has_valid_times
FROM _request_spans AS span JOIN _run_resources USING (resource_id)
WHERE start_ns BETWEEN since_ns AND until_ns;

INSERT INTO _source_problems
SELECT instance, 'request span', 'left out for lacking valid times', count(*)
FROM _placed_requests WHERE NOT has_valid_times GROUP BY instance;

-- The request spans of the source that is being read.
CREATE VIEW _own_requests AS FROM _placed_requests WHERE source = getvariable('source')::VARCHAR AND has_valid_times;

CREATE VIEW _genai_requests AS
SELECT
    instance,
    trace_id,
    span_id,
    coalesce(request_id, span_id) AS request_id,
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
FROM _own_requests;
