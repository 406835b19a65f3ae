-- What must be read to account for the selected requests: their instances, their time, and who else was there.

-- Pools pass requests to each other, so they are read together.
CREATE TEMP TABLE _scoped_instances AS
WITH RECURSIVE
    moves AS (
        SELECT DISTINCT request.instance AS one, stay.instance AS other
        FROM _all_stays AS stay JOIN _all_requests AS request USING (request_no)
        WHERE since_ns > 0 AND one != other
    ),
    reached AS (
        SELECT instance FROM _selected_instances
        UNION
        SELECT if(instance = one, other, one) FROM reached, moves WHERE instance IN (one, other)
    )
SELECT
    instance,
    CASE WHEN list_contains(abilities, 'steps') THEN 'steps' WHEN list_contains(abilities, 'stages') THEN 'overlap'
        ELSE 'client' END AS method
FROM _instances SEMI JOIN reached USING (instance);

-- From the first selected arrival to the last selected end. A side that the selection leaves open stays open.
CREATE TEMP TABLE _window AS
WITH sides AS (
    SELECT getvariable('since_ns')::BIGINT AS since_ns, getvariable('until_ns')::BIGINT AS until_ns,
        getvariable('request_nos') IS NULL AS is_by_time
)
SELECT
    if(is_by_time, coalesce(sides.since_ns, 0), first_ns) AS since_ns,
    if(is_by_time, greatest(coalesce(sides.until_ns, 9223372036854775807), last_ns), last_ns) AS until_ns
FROM sides, (SELECT min(start_ns) AS first_ns, max(end_ns) AS last_ns FROM _picked);

-- A backlog that was there when the window opened is read from its start, since what built it up is still a cause.
-- The other methods infer an instance's pace from all of its requests, so for them the window cuts nothing.
CREATE TEMP TABLE _context AS
WITH
    waits AS (
        SELECT *, max(end_ns) OVER (PARTITION BY instance ORDER BY start_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
            AS queued_until_ns
        FROM _all_waits SEMI JOIN _scoped_instances USING (instance)
        WHERE state = 'queue' AND start_ns <= getvariable('since_ns')::BIGINT AND getvariable('request_nos') IS NULL
    ),
    backlogs AS (
        SELECT max(start_ns) FILTER (coalesce(start_ns > queued_until_ns, true)) AS start_ns
        FROM waits GROUP BY instance HAVING max(end_ns) >= (SELECT since_ns FROM _window)
    )
SELECT request.*, method
FROM _all_requests AS request JOIN _scoped_instances USING (instance), _window
WHERE method != 'steps' OR start_ns <= until_ns AND end_ns >= least(since_ns, (SELECT min(start_ns) FROM backlogs));

CREATE TEMP TABLE _waits AS SELECT wait.*, method FROM _all_waits AS wait JOIN _context USING (request_no);
CREATE TEMP VIEW _stays AS FROM _all_stays SEMI JOIN _context USING (request_no);
CREATE TEMP VIEW _clients AS FROM _all_clients SEMI JOIN _context USING (request_no);
CREATE TEMP TABLE _pauses AS FROM _all_pauses SEMI JOIN _scoped_instances USING (instance);
