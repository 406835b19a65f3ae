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
    SELECT *, waiting_ns > max(admitted_ns) OVER (in_order ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) IS NOT FALSE AS opens
    FROM waits WINDOW in_order AS (PARTITION BY instance ORDER BY waiting_ns, request_no)
)
SELECT * EXCLUDE opens, max(if(opens, waiting_ns, NULL)) OVER (PARTITION BY instance ORDER BY waiting_ns, request_no) AS backlog_ns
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
WHERE client.status = 'aborted' AND request.status != 'unfinished' AND request.end_ns - left_ns > _ordinary_abort_ns(typical_step_ns);

-- Instances of one group could have served each other's requests. One with smaller limits is short of those, not of a router.
CREATE TEMP TABLE _routing_groups AS
SELECT instance, hash(peer_group, max_seqs, token_budget, round(log2(greatest(num_blocks * block_size, 1)))) AS routing_group
FROM _peer_groups JOIN _instances USING (instance)
WHERE coalesce(role, 'colocated') = 'colocated'
QUALIFY count(*) OVER (PARTITION BY routing_group) > 1;

-- A request's instance against its group's mean: in requests open as it arrived and half-way through its life, and in
-- arrivals around its own. An instance counts from its first request to its last.
CREATE TEMP TABLE _balance AS
WITH
    routed AS (
        SELECT request_no, instance, routing_group, start_ns, end_ns
        FROM _all_requests JOIN _routing_groups USING (instance) WHERE status != 'refused'
    ),
    lives AS (SELECT routing_group, instance, min(start_ns) AS start_ns, max(end_ns) AS end_ns FROM routed GROUP BY ALL),
    events AS (
        SELECT
            request_no, routing_group, instance, unnest([start_ns, start_ns + (end_ns - start_ns) // 2, end_ns]) AS at_ns,
            unnest([1, 0, -1]) AS opens, 0 AS joins
        FROM routed
        UNION ALL
        SELECT NULL, routing_group, instance, unnest([start_ns - 1, end_ns + 1]), 0, unnest([1, -1]) FROM lives
    ),
    readings AS (
        SELECT
            request_no,
            opens,
            sum(opens) OVER (PARTITION BY instance ORDER BY at_ns, request_no, opens DESC) - 1 AS own_open,
            sum(opens) OVER in_group - 1 AS all_open,
            sum(joins) OVER in_group AS instances
        FROM events WINDOW in_group AS (PARTITION BY routing_group ORDER BY at_ns, request_no, opens DESC)
        QUALIFY opens >= 0 AND joins = 0
    ),
    -- The part of its company that a fair share, with room for chance, does not account for.
    excesses AS (SELECT *, greatest(1 - _fair_at_most(all_open / instances) / greatest(own_open, 1), 0) AS open_excess FROM readings),
    levels AS (
        SELECT *, max(open_excess) OVER (PARTITION BY request_no) AS most_excess FROM excesses QUALIFY opens = 1
    ),
    reaches AS (
        SELECT routing_group, min(lifetime_ns) // 2 AS reach_ns
        FROM (SELECT routing_group, median(end_ns - start_ns)::BIGINT AS lifetime_ns FROM routed GROUP BY routing_group, instance)
        GROUP BY routing_group
    ),
    arrivals AS (
        SELECT
            request_no,
            count(*) OVER (PARTITION BY instance ORDER BY start_ns RANGE BETWEEN reach_ns PRECEDING AND reach_ns FOLLOWING)
                AS own_arrivals,
            count(*) OVER (PARTITION BY routing_group ORDER BY start_ns RANGE BETWEEN reach_ns PRECEDING AND reach_ns FOLLOWING)
                AS all_arrivals
        FROM routed JOIN reaches USING (routing_group)
    )
SELECT
    request_no,
    own_open,
    all_open / instances AS fair_open,
    (all_open - own_open) / (instances - 1) AS peer_open,
    instances,
    open_excess,
    -- An instance that is slower, or has longer requests, holds more too. This is the part that it was also sent.
    least(most_excess, greatest(1 - _fair_at_most(all_arrivals / instances) / own_arrivals, 0)) AS routed_excess
FROM levels JOIN arrivals USING (request_no) SEMI JOIN _context USING (request_no)
WHERE instances > 1;

-- What a step costs however few requests share it.
CREATE TEMP VIEW _fixed_costs AS
SELECT instance, coalesce(step_ns, typical.typical_step_ns) AS fixed_ns
FROM _typical_steps AS typical LEFT JOIN _step_fits USING (instance);
