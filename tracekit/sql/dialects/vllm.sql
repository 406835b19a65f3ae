-- vLLM's one flat span a request.
-- V1 times queue and prefill inside the engine's core, and exports only their lengths. They are laid out backwards
-- from the first token, and what is left of TTFT lies before the queue. V0's queue runs from arrival.

INSERT INTO _raw_outlines BY NAME
WITH spans AS (
    SELECT
        *,
        _latency_ns(attributes, 'time_in_queue') AS queue_ns,
        _latency_ns(attributes, 'time_in_model_prefill') AS prefill_ns,
        _latency_ns(attributes, 'time_in_model_decode') AS decode_ns,
        prefill_ns IS NOT NULL AS is_v1
    FROM _foreign_requests
)
SELECT
    * EXCLUDE (attributes, events, queue_ns, prefill_ns, decode_ns, is_v1)
        REPLACE (coalesce(first_token_ns + decode_ns, last_token_ns) AS last_token_ns),
    if(is_v1, first_token_ns - prefill_ns - queue_ns, start_ns) AS queued_ns,
    if(is_v1, first_token_ns - prefill_ns, start_ns + queue_ns) AS scheduled_ns,
    is_v1 AS is_queued_between_steps,
    is_v1 AS mixes_steps
FROM spans;

CREATE OR REPLACE TABLE _phases AS
WITH version AS (SELECT bool_or(is_queued_between_steps) AS is_v1 FROM _raw_outlines)
FROM _hide(
    ['queue', 'prefill', 'prefill_wait', 'decode', 'interference', 'delivery'] || if((FROM version), ['frontend'], []),
    MAP {
        'frontend': if((FROM version), ['host'], []),
        'queue': if((FROM version), ['kv_transfer'], ['frontend', 'kv_transfer']),
        'prefill': ['preempted', 'recompute', 'host'],
        'decode': ['preempted', 'recompute', 'host']
    }
);
