-- Keys and step ids are unique only within one life of an engine, and a restart may keep `service.instance.id`.
-- So each life is an instance of its own: the first has the id, and the later ones `id#2`, `id#3` and so on.

-- Our engine gives each life a resource of its own. For other writers, the steps must show where one ends.
CREATE TABLE _restarts AS
WITH
    steps AS (
        SELECT given_id, life, span.rowid AS span_no, start_ns, end_ns, _int(span.attributes, 'tracekit.step.id') AS id
        FROM store.spans AS span JOIN _chosen_resources USING (resource_id)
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
        WINDOW in_time AS (PARTITION BY given_id, life ORDER BY start_ns, id)
    ),
    -- The ids fall back and go on from there, which one step with a wrong id or time does not do.
    first_steps AS (
        SELECT given_id, life, span_no, start_ns, last_end_ns FROM neighbours
        WHERE id <= least(last_id, id_before_last) AND start_ns >= last_end_ns
            AND coalesce(next_id - 1 = id OR next_id > id AND next_id <= last_id, id = 0)
    ),
    first_keys AS (
        SELECT step.*, list_min(_ints(attributes, 'tracekit.step.requests')) AS first_key
        FROM first_steps AS step JOIN store.spans AS span ON span.rowid = span_no
    ),
    arrivals AS (
        SELECT given_id, life, start_ns, _int(span.attributes, 'tracekit.request.key') AS key
        FROM store.spans AS span JOIN _chosen_resources USING (resource_id)
        WHERE name IN ('request', 'request_arrived') AND EXISTS (FROM first_steps)
    )
-- A life begins with its first request. Those that the last life never got to have higher keys.
SELECT step.given_id, step.life, least(min(arrival.start_ns), step.start_ns) AS since_ns
FROM first_keys AS step
LEFT JOIN arrivals AS arrival
    ON arrival.given_id = step.given_id AND arrival.life = step.life AND key <= first_key
    AND arrival.start_ns BETWEEN last_end_ns AND step.start_ns
GROUP BY step.given_id, step.life, step.start_ns;

CREATE TABLE _lives AS
WITH
    beginnings AS (SELECT given_id, life, 0 AS since_ns FROM _chosen_resources UNION FROM _restarts),
    stretches AS (
        SELECT *, lead(since_ns - 1, 1, 9223372036854775807) OVER (PARTITION BY given_id, life ORDER BY since_ns)
            AS until_ns
        FROM beginnings
    ),
    extents AS (
        SELECT
            given_id, life, since_ns, until_ns, min(start_ns) AS first_ns, max(end_ns) AS last_ns,
            bool_or(name IN ('request', 'request_arrived', 'engine_step', 'queue')) AS is_engine
        FROM store.spans JOIN _chosen_resources USING (resource_id) JOIN stretches USING (given_id, life)
        WHERE start_ns BETWEEN since_ns AND until_ns
        GROUP BY ALL
    )
SELECT
    *,
    if(is_engine, row_number() OVER (PARTITION BY given_id, is_engine ORDER BY first_ns, life), 1) AS life_no,
    given_id || if(life_no > 1, '#' || life_no, '') AS instance
FROM extents;

CREATE TABLE _run_resources AS
SELECT resource_id, run, instance, since_ns, until_ns, attributes FROM _chosen_resources JOIN _lives USING (given_id, life);

-- A transfer names its worker by id. It went to the life that was nearest in time.
CREATE MACRO _life_at(id, at_ns) AS coalesce((
    SELECT arg_min(instance, greatest(first_ns - at_ns, at_ns - last_ns, 0)) FROM _lives WHERE given_id = id AND is_engine
), id);
