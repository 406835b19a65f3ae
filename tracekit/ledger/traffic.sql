-- What can be told from when requests came, started and ended, whatever else an instance records.

-- A backlog lasts for as long as some request is waiting.
CREATE TEMP TABLE _admissions AS
WITH waits AS (
    SELECT
        request_no,
        instance,
        dense_rank() OVER (ORDER BY instance)::HUGEINT << 64 AS offset_ns,
        coalesce(queued_ns, start_ns) AS waiting_ns,
        greatest(coalesce(first_step_ns, scheduled_ns, if(status = 'ok', start_ns, end_ns)), waiting_ns) AS admitted_ns
    FROM _requests WHERE method != 'client'
),
marked AS (
    SELECT *, waiting_ns > max(admitted_ns)
        OVER (in_order ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) IS NOT FALSE AS opens
    FROM waits WINDOW in_order AS (PARTITION BY instance ORDER BY waiting_ns, request_no)
)
SELECT * EXCLUDE opens,
    max(if(opens, waiting_ns, NULL)) OVER (PARTITION BY instance ORDER BY waiting_ns, request_no) AS backlog_ns
FROM marked;

-- While a backlog lasts, all that the engine wastes delays everyone in it. This is the waste that each request waited out.
--   waste(instance, start_ns, end_ns, weight), with a whole number as its weight
CREATE TEMP MACRO _waste_waited_out(waste) AS TABLE
WITH
    backlogs AS (
        SELECT request_no AS window_no, offset_ns + backlog_ns AS busy_start_ns, offset_ns + admitted_ns AS busy_end_ns
        FROM _admissions
    ),
    wasting AS (
        SELECT 1 AS label, offset_ns + start_ns AS busy_start_ns, offset_ns + end_ns AS busy_end_ns, weight
        FROM query_table(waste) JOIN (SELECT DISTINCT instance, offset_ns FROM _admissions) USING (instance)
    )
SELECT request_no, ns AS weighted_ns, admitted_ns - waiting_ns AS wait_ns
FROM _audience('backlogs', 'wasting') JOIN _admissions ON request_no = window_no
WHERE ns > 0;

-- As each request arrived: how many others were open on its instance, and how many of those were waiting.
CREATE TEMP VIEW _company AS
WITH events AS (
    SELECT
        request_no, request.instance, unnest([start_ns, admitted_ns, end_ns]) AS at_ns, unnest([1, 0, -1]) AS opens,
        unnest([1, -1, 0]) AS waits
    FROM _requests AS request JOIN _admissions USING (request_no)
)
SELECT request_no, sum(opens) OVER so_far - 1 AS open, greatest(sum(waits) OVER so_far - 1, 0) AS waiting
FROM events WINDOW so_far AS (PARTITION BY instance ORDER BY at_ns, request_no, opens DESC) QUALIFY opens = 1;

-- Requests that the engine went on with after their client had gone.
CREATE TEMP TABLE _hang_ups AS
SELECT
    request_no, instance, request.start_ns + greatest(client.e2e_ns - coalesce(client.send_delay_ns, 0), 0) AS left_ns,
    request.end_ns, admitted_ns
FROM _clients AS client JOIN _requests AS request USING (request_no)
JOIN (SELECT request_no, admitted_ns FROM _admissions) USING (request_no) JOIN _typical_steps USING (instance)
WHERE client.status = 'aborted' AND request.status != 'unfinished'
    AND request.end_ns - left_ns > _ordinary_abort_ns(typical_step_ns);

-- What a step costs however few requests share it.
CREATE TEMP VIEW _fixed_costs AS
SELECT instance, coalesce(step_ns, typical.typical_step_ns) AS fixed_ns
FROM _typical_steps AS typical LEFT JOIN _step_fits USING (instance);
