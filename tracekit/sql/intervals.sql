-- Interval algebra, written once.

-- The whole-number part of `amount` that falls in the first `part` of `whole`. Exact at both ends.
CREATE MACRO _prorate(amount, part, whole) AS CASE
    WHEN part >= whole THEN amount
    WHEN part <= 0 THEN 0
    ELSE (amount::HUGEINT * part // whole)::BIGINT
END;

-- How much of each label's amounts falls in each window, without pairing every window with every amount.
--   windows(window_no, busy_start_ns, busy_end_ns)
--   amounts(label, busy_start_ns, busy_end_ns, ns), spread evenly; those of one label must not overlap
-- A running total is read at both edges of the window.
CREATE MACRO _accrued(windows, amounts) AS TABLE
WITH
    running AS (
        SELECT *, sum(ns) OVER (PARTITION BY label ORDER BY busy_start_ns) - ns AS before_ns
        FROM query_table(amounts)
        WHERE busy_end_ns > busy_start_ns AND ns > 0
    ),
    edges AS (
        SELECT window_no, label, sign, if(sign = 1, busy_end_ns, busy_start_ns) AS edge_ns
        FROM query_table(windows), (SELECT DISTINCT label FROM running), (VALUES (1), (-1)) AS signs(sign)
    )
SELECT
    window_no,
    edges.label,
    sum(sign * (before_ns + _prorate(ns, edge_ns - busy_start_ns, busy_end_ns - busy_start_ns)))::BIGINT AS ns
FROM edges ASOF JOIN running ON edges.label = running.label AND edge_ns >= busy_start_ns
GROUP BY window_no, edges.label;
