-- Keys and step ids are unique only within one engine process, and a restart may keep `service.instance.id`.

CREATE TEMP TABLE changed_resources AS SELECT resource_id, writer_id FROM _writers SEMI JOIN changed_writers USING (writer_id);

-- Our engine gives each process a resource of its own. For other writers, the steps must show where one ends.
CREATE TEMP TABLE restarts AS
WITH
    steps AS (
        SELECT writer_id, trace_id, span_id, start_ns, end_ns, _int(attributes, 'tracekit.step.id') AS id
        FROM store.spans JOIN changed_resources USING (resource_id)
        WHERE name = 'engine_step' AND id >= 0
    ),
    neighbours AS (
        SELECT
            *,
            lag(id) OVER in_time AS last_id,
            lag(id, 2, 0) OVER in_time AS id_before_last,
            lead(id) OVER in_time AS next_id,
            max(end_ns) OVER (in_time ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS last_end_ns
        FROM steps
        WINDOW in_time AS (PARTITION BY writer_id ORDER BY start_ns, id)
    ),
    -- The ids fall back and go on from there, which one step with a wrong id or time does not do.
    first_steps AS (
        SELECT writer_id, trace_id, span_id, start_ns, last_end_ns FROM neighbours
        WHERE id <= least(last_id, id_before_last) AND start_ns >= last_end_ns
            AND coalesce(next_id - 1 = id OR next_id > id AND next_id <= last_id, id = 0)
    ),
    first_keys AS (
        SELECT step.*, coalesce(
            list_min(_ints(attributes, 'tracekit.step.requests')),
            try_cast(regexp_extract(_text(attributes, 'tracekit.step.members'), '(\d+):', 1) AS BIGINT)
        ) AS first_key
        FROM store.spans JOIN first_steps AS step USING (trace_id, span_id, start_ns)
        WHERE name = 'engine_step'
    ),
    arrivals AS (
        SELECT writer_id, start_ns, _int(attributes, 'tracekit.request.key') AS key
        FROM store.spans JOIN changed_resources USING (resource_id)
        WHERE name IN ('request', 'request_arrived') AND EXISTS (FROM first_steps)
    )
-- A process begins with its first request. Those that the last one never got to have higher keys.
SELECT step.writer_id, least(min(arrival.start_ns), step.start_ns) AS since_ns
FROM first_keys AS step
LEFT JOIN arrivals AS arrival
    ON arrival.writer_id = step.writer_id AND key <= first_key
    AND arrival.start_ns BETWEEN last_end_ns AND step.start_ns
GROUP BY step.writer_id, step.start_ns;

CREATE TEMP TABLE process_periods AS
SELECT
    md5_number_lower(writer_id || ' ' || since_ns) AS process_id,
    writer_id,
    since_ns,
    lead(since_ns - 1, 1, 9223372036854775807) OVER (PARTITION BY writer_id ORDER BY since_ns) AS until_ns
FROM (SELECT writer_id, 0::BIGINT AS since_ns FROM changed_writers UNION FROM restarts);

CREATE TEMP VIEW changed_spans AS
SELECT process_id, span.*
FROM store.spans AS span JOIN changed_resources USING (resource_id) JOIN process_periods USING (writer_id)
WHERE start_ns BETWEEN since_ns AND until_ns;

CREATE TEMP TABLE new_processes AS
WITH
    extents AS (
        SELECT
            process_id,
            min(resource_id) AS resource_id,
            min(start_ns) AS first_ns,
            max(end_ns) AS last_ns,
            bool_or(name IN ('request', 'request_arrived', 'engine_step', 'queue')) AS is_engine,
            count(*) FILTER (name = 'engine_step') AS step_spans,
            count(*) FILTER (name = 'request') AS request_spans,
            count(*) FILTER (end_ns < start_ns) AS backward_spans
        FROM changed_spans
        GROUP BY process_id
    ),
    losses AS (
        SELECT
            process_id,
            sum(_int(attributes, 'tracekit.lost.spans')) AS lost_spans,
            sum(_int(attributes, 'tracekit.lost.records')) AS lost_records
        FROM changed_spans
        WHERE name = 'spans_lost'
        GROUP BY process_id
    )
FROM process_periods JOIN extents USING (process_id) LEFT JOIN losses USING (process_id);
