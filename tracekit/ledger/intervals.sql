-- Interval algebra, written once.

-- The whole-number part of `amount` that falls in the first `part` of `whole`. Exact at both ends.
CREATE TEMP MACRO _prorate(amount, part, whole) AS CASE
    WHEN part >= whole THEN amount
    WHEN part <= 0 THEN 0
    ELSE (amount::HUGEINT * part // whole)::BIGINT
END;

CREATE TEMP MACRO _overlap_ns(a_start_ns, a_end_ns, b_start_ns, b_end_ns) AS
    greatest(least(a_end_ns, b_end_ns) - greatest(a_start_ns, b_start_ns), 0);

-- How much of each label's amounts falls in each window, without pairing every window with every amount.
--   windows(window_no, busy_start_ns, busy_end_ns)
--   amounts(label, busy_start_ns, busy_end_ns, ns), spread evenly; those of one label must not overlap
-- A running total is read at both edges of the window.
CREATE TEMP MACRO _accrued(windows, amounts) AS TABLE
WITH
    running AS (
        SELECT
            label, busy_start_ns, busy_end_ns, ns,
            sum(ns) OVER (PARTITION BY label ORDER BY busy_start_ns ROWS UNBOUNDED PRECEDING) - ns AS before_ns
        FROM query_table(amounts)
        WHERE busy_end_ns > busy_start_ns AND ns > 0
    ),
    edges AS (
        SELECT window_no, label, sign, if(sign = 1, busy_end_ns, busy_start_ns) AS edge_ns
        FROM query_table(windows), (SELECT DISTINCT label FROM running), (VALUES (1), (-1)) AS signs(sign)
        WHERE busy_end_ns > busy_start_ns
    )
SELECT
    window_no,
    edges.label,
    sum(sign * (before_ns + _prorate(ns, edge_ns - busy_start_ns, busy_end_ns - busy_start_ns)))::BIGINT AS ns
FROM edges ASOF JOIN running ON edges.label = running.label AND edge_ns >= busy_start_ns
GROUP BY window_no, edges.label;

-- The time that listeners spent in each window, by their label and times their weight.
--   listeners(label, busy_start_ns, busy_end_ns, weight), which may overlap
CREATE TEMP MACRO _audience(windows, listeners) AS TABLE
WITH
    changes AS (
        SELECT label, unnest([busy_start_ns, busy_end_ns]) AS at_ns, unnest([weight, -weight]) AS change
        FROM query_table(listeners)
        WHERE busy_end_ns > busy_start_ns
    ),
    levels AS (
        SELECT
            label,
            at_ns AS busy_start_ns,
            lead(at_ns) OVER in_order AS busy_end_ns,
            try_cast(sum(sum(change)) OVER in_order * (lead(at_ns) OVER in_order - at_ns) AS BIGINT) AS ns
        FROM changes
        GROUP BY label, at_ns
        WINDOW in_order AS (PARTITION BY label ORDER BY at_ns)
    )
FROM _accrued(windows, 'levels');

-- The largest of the values that lie in each range, ends included. A window function's tree does the searching.
--   ranges(range_no, first_at, last_at)
--   points(position, value)
CREATE TEMP MACRO _range_max(ranges, points) AS TABLE
SELECT range_no, max(value) OVER (ORDER BY position RANGE BETWEEN CURRENT ROW AND extent FOLLOWING) AS most
FROM (
    SELECT NULL AS range_no, position, value, 0 AS extent FROM query_table(points)
    UNION ALL
    SELECT range_no, first_at, NULL, last_at - first_at FROM query_table(ranges) WHERE last_at >= first_at
)
QUALIFY range_no IS NOT NULL;

-- How many requests' streams overlap each request's prompt. Both are (request_no, busy_start_ns, busy_end_ns).
-- Where each is in one piece, that is those begun before its end less those over by its start. Only the rest are paired.
CREATE TEMP MACRO _count_overlapping(prompts, streams) AS TABLE
WITH
    marked AS (
        SELECT *, coalesce(busy_start_ns > lag(busy_end_ns) OVER (PARTITION BY request_no ORDER BY busy_start_ns), true) AS opens
        FROM query_table(prompts)
    ),
    joined AS (
        SELECT request_no, min(busy_start_ns) AS from_ns, max(busy_end_ns) AS to_ns,
            count(*) OVER (PARTITION BY request_no) = 1 AS is_whole
        FROM (SELECT *, sum(opens::INT) OVER (PARTITION BY request_no ORDER BY busy_start_ns) AS part_no FROM marked)
        GROUP BY request_no, part_no
    ),
    victims AS (
        SELECT request_no AS victim_no, busy_start_ns, busy_end_ns, count(*) OVER (PARTITION BY request_no) = 1 AS is_whole
        FROM query_table(streams) WHERE busy_end_ns > busy_start_ns
    ),
    moments AS (
        SELECT NULL AS request_no, unnest([busy_end_ns, busy_start_ns]) AS at_ns, unnest([1, 4]) AS turn FROM victims WHERE is_whole
        UNION ALL
        SELECT request_no, unnest([from_ns, to_ns]), unnest([2, 3]) FROM joined WHERE is_whole
    ),
    counted AS (
        SELECT request_no, if(turn = 3, sum((turn = 4)::INT) OVER so_far, -sum((turn = 1)::INT) OVER so_far) AS number
        FROM moments WINDOW so_far AS (ORDER BY at_ns, turn) QUALIFY request_no IS NOT NULL
    ),
    paired AS (
        SELECT request_no, victim_no FROM (FROM joined WHERE NOT is_whole)
        JOIN victims ON from_ns < busy_end_ns AND to_ns > busy_start_ns
        UNION
        SELECT request_no, victim_no FROM (FROM joined WHERE is_whole)
        JOIN (FROM victims WHERE NOT is_whole) ON from_ns < busy_end_ns AND to_ns > busy_start_ns
    )
SELECT request_no, sum(number)::BIGINT AS victims
FROM (FROM counted UNION ALL SELECT request_no, count(*) FROM paired GROUP BY request_no)
GROUP BY request_no;

-- Cuts each request into pieces, and gives each piece to the claim of the lowest rank that covers it.
--   all_claims(request_no, rank, state, start_ns, end_ns), where each rank has one state
CREATE TEMP MACRO _winning_claims(all_claims) AS TABLE
WITH
    claims AS (FROM query_table(all_claims) WHERE end_ns > start_ns),
    edges AS (SELECT DISTINCT request_no, unnest([start_ns, end_ns]) AS at_ns FROM claims),
    pieces AS (
        SELECT
            request_no,
            at_ns AS start_ns,
            lead(at_ns) OVER (PARTITION BY request_no ORDER BY at_ns) AS end_ns,
            at_ns >= first_token_ns IS TRUE AS is_streaming
        FROM edges JOIN _requests AS request USING (request_no)
        WHERE at_ns BETWEEN request.start_ns AND request.end_ns
    ),
    won AS (
        SELECT piece.*, min(rank) AS rank
        FROM pieces AS piece JOIN claims AS claim USING (request_no)
        WHERE piece.start_ns >= claim.start_ns AND piece.end_ns <= claim.end_ns
        GROUP BY ALL
    )
SELECT request_no, start_ns, end_ns, if(is_streaming, 'stream', 'ttft') AS stage, state
FROM won JOIN (SELECT DISTINCT rank, state FROM claims) USING (rank);
