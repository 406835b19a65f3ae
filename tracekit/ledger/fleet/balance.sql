-- How evenly the router spread requests over instances that could have served each other's.

-- An instance with smaller limits is short of those, not of a router.
CREATE TEMP TABLE _routing_groups AS
SELECT instance,
    hash(peer_group, max_seqs, token_budget, round(log2(greatest(num_blocks * block_size, 1)))) AS routing_group
FROM _peer_groups JOIN _instances USING (instance)
WHERE coalesce(role, 'colocated') = 'colocated' AND instance NOT IN (SELECT instance FROM _peer_paces WHERE may_be_unlike)
QUALIFY count(*) OVER (PARTITION BY routing_group) > 1;

-- A request's instance against its group's mean: in requests open as it arrived and half-way through its life, and in
-- arrivals around its own. An instance counts from its first request to its last.
INSERT INTO _balance
WITH
    routed AS (
        SELECT request_no, instance, routing_group, start_ns, end_ns
        FROM _all_requests JOIN _routing_groups USING (instance) WHERE status != 'refused'
    ),
    lives AS (
        SELECT routing_group, instance, min(start_ns) AS start_ns, max(end_ns) AS end_ns FROM routed GROUP BY ALL
    ),
    events AS (
        SELECT
            request_no, routing_group, instance,
            unnest([start_ns, start_ns + (end_ns - start_ns) // 2, end_ns]) AS at_ns,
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
    excesses AS (
        SELECT *, greatest(1 - _fair_at_most(all_open / instances) / greatest(own_open, 1), 0) AS open_excess
        FROM readings
    ),
    levels AS (
        SELECT *, max(open_excess) OVER (PARTITION BY request_no) AS most_excess FROM excesses QUALIFY opens = 1
    ),
    reaches AS (
        SELECT routing_group, min(lifetime_ns) // 2 AS reach_ns
        FROM (SELECT routing_group, median(end_ns - start_ns)::BIGINT AS lifetime_ns FROM routed
            GROUP BY routing_group, instance)
        GROUP BY routing_group
    ),
    arrivals AS (
        SELECT
            request_no,
            count(*) OVER (PARTITION BY instance
                ORDER BY start_ns RANGE BETWEEN reach_ns PRECEDING AND reach_ns FOLLOWING)
                AS own_arrivals,
            count(*) OVER (PARTITION BY routing_group
                ORDER BY start_ns RANGE BETWEEN reach_ns PRECEDING AND reach_ns FOLLOWING)
                AS all_arrivals
        FROM routed JOIN reaches USING (routing_group)
    )
SELECT
    request_no,
    own_open,
    all_open / instances AS fair_open,
    (all_open - own_open) / (instances - 1) AS peer_open,
    open_excess,
    -- An instance that is slower, or has longer requests, holds more too. This is the part that it was also sent.
    least(most_excess, greatest(1 - _fair_at_most(all_arrivals / instances) / own_arrivals, 0)) AS routed_excess
FROM levels JOIN arrivals USING (request_no) SEMI JOIN _context USING (request_no)
WHERE instances > 1;
