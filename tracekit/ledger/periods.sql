-- The time that a rate is taken over. It leaves out long stretches in which no request was open.

-- A gap that steady arrivals could leave by chance is part of a light load, and stays in. Null means every instance.
-- prediction/outcome.py applies the same rule to replays.
CREATE TEMP MACRO _idle_ns(only_instance) AS (
    WITH gaps AS (
        SELECT
            start_ns - max(end_ns) OVER (in_order ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS idle_ns,
            nullif(start_ns - lag(start_ns) OVER in_order, 0) AS arrival_gap_ns
        FROM _selected
        WHERE coalesce(instance = only_instance, true)
        WINDOW in_order AS (ORDER BY start_ns, request_no)
    )
    SELECT coalesce(sum(idle_ns), 0)::BIGINT FROM gaps
    WHERE idle_ns > (SELECT _least_idle_ns(quantile_disc(arrival_gap_ns, 0.5)) FROM gaps)
);

CREATE TEMP VIEW _period AS
SELECT
    idle_ns,
    nullif(max(end_ns) - min(start_ns) - idle_ns, 0) AS served_ns,
    nullif(max(start_ns) - min(start_ns) - idle_ns, 0) AS arrivals_ns
FROM _selected, (SELECT _idle_ns(NULL::VARCHAR) AS idle_ns)
GROUP BY idle_ns;
