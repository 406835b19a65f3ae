-- TensorRT-LLM's one flat span a request. Its queue runs from arrival.

INSERT INTO _raw_outlines BY NAME
SELECT
    * EXCLUDE (attributes, events),
    start_ns AS queued_ns,
    start_ns + _latency_ns(attributes, 'time_in_queue') AS scheduled_ns,
    true AS mixes_steps
FROM _foreign_requests;

-- The events may be on another clock than the span. If so, the transfer is put just before the first token.
INSERT INTO _raw_waits
WITH transfers AS (
    SELECT
        span_id,
        _latency_ns(attributes, 'kv_cache_transfer_time') AS transfer_ns,
        [event.time_ns FOR event IN events IF event.name = 'kv_cache_transfer_end'][1] AS event_ns,
        if(event_ns BETWEEN start_ns AND end_ns, event_ns, first_token_ns) AS until_ns
    FROM _foreign_requests
)
SELECT span_id, 'kv_transfer', until_ns - transfer_ns, until_ns FROM transfers WHERE transfer_ns > 0;

CREATE OR REPLACE TABLE _phases AS FROM _hide(
    ['queue', 'prefill', 'prefill_wait', 'decode', 'interference', 'kv_transfer', 'delivery'],
    MAP {'queue': ['frontend'], 'prefill': ['preempted', 'recompute', 'host'], 'decode': ['preempted', 'recompute', 'host']}
);
