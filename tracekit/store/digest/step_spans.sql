-- Step spans as typed rows, and those of detail `changes` in the order in which they are decoded.

-- A table of its own, or the checks below would each parse the arrays again.
CREATE TEMP TABLE typed_steps AS
SELECT
    process_id,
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
    try_cast(_texts(attributes, 'tracekit.step.kinds') AS ENUM('prefill', 'decode', 'recompute')[]) AS kinds,
    try_cast(attributes['tracekit.step.new_tokens'] AS INTEGER[]) AS new_tokens,
    try_cast(attributes['tracekit.step.context_tokens'] AS INTEGER[]) AS context_tokens,
    try_cast(attributes['tracekit.step.output_tokens'] AS SMALLINT[]) AS output_tokens,
    map_contains(attributes, 'tracekit.step.members') AS is_full,
    _text(attributes, if(is_full, 'tracekit.step.members', 'tracekit.step.changes')) AS text
FROM changed_spans
WHERE name = 'engine_step';

CREATE TEMP TABLE change_lists AS
WITH distinct_steps AS (
    SELECT rowid AS typed_no, process_id, step_id, is_full, text
    FROM typed_steps ANTI JOIN (FROM typed_steps WHERE keys IS NOT NULL) USING (process_id, step_id)
    WHERE text IS NOT NULL AND step_id >= 0 AND end_ns >= start_ns
    QUALIFY row_number() OVER (PARTITION BY process_id, step_id ORDER BY start_ns, span_id) = 1
)
SELECT
    row_number() OVER in_order - 1 AS no,
    typed_no,
    coalesce(lag(process_id) OVER in_order = process_id AND lag(step_id) OVER in_order = step_id - 1, false) AS is_next,
    is_full,
    text
FROM distinct_steps
WINDOW in_order AS (ORDER BY process_id, step_id)
ORDER BY no;
