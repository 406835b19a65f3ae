-- Cuts each instance's time into pieces that do not overlap, and keeps four clocks over them:
--   busy     runs during steps, less any pause
--   host     runs during pauses, and gaps between consecutive steps
--   pause    runs during pauses alone
--   unknown  runs where steps are missing, and after the last one
-- Any interval's make-up is then the difference of two readings, however many steps it spans.
-- The busy clock runs on from one instance to the next, so a reading also implies its instance.

INSERT INTO _timeline
WITH
    pauses AS (
        SELECT instance, start_ns, max(max(end_ns)) OVER (PARTITION BY instance ORDER BY start_ns) AS end_ns
        FROM _pauses
        GROUP BY instance, start_ns
    ),
    steps AS (
        SELECT instance, step_no, has_successor, start_ns AS from_ns, end_ns AS to_ns
        FROM _steps QUALIFY row_number() OVER (PARTITION BY instance, start_ns ORDER BY step_no DESC) = 1
    ),
    cuts AS (
        SELECT instance, 0::BIGINT AS at_ns FROM _step_instances
        UNION SELECT instance, unnest([from_ns, to_ns]) FROM steps
        UNION SELECT instance, unnest([start_ns, end_ns]) FROM pauses
    ),
    pieces AS (
        SELECT
            cuts.instance,
            at_ns AS start_ns,
            coalesce(lead(at_ns) OVER (PARTITION BY cuts.instance ORDER BY at_ns) - at_ns, 0) AS length_ns,
            step_no,
            CASE
                WHEN at_ns < pauses.end_ns THEN 'pause'
                WHEN at_ns < to_ns THEN 'step'
                WHEN has_successor THEN 'gap'
                WHEN step_no IS NULL AND cuts.instance IN (SELECT instance FROM _steps WHERE step_id = 0)
                    THEN 'gap'
                ELSE 'unknown'
            END AS piece
        FROM cuts
        ASOF LEFT JOIN steps ON cuts.instance = steps.instance AND at_ns >= from_ns
        ASOF LEFT JOIN pauses ON cuts.instance = pauses.instance AND at_ns >= pauses.start_ns
    )
SELECT
    *,
    sum(if(piece = 'step', length_ns, 0)) OVER so_far - if(piece = 'step', length_ns, 0),
    sum(if(piece IN ('pause', 'gap'), length_ns, 0)) OVER own_so_far - if(piece IN ('pause', 'gap'), length_ns, 0),
    sum(if(piece = 'pause', length_ns, 0)) OVER own_so_far - if(piece = 'pause', length_ns, 0),
    sum(if(piece = 'unknown', length_ns, 0)) OVER own_so_far - if(piece = 'unknown', length_ns, 0)
FROM pieces
WINDOW
    own_so_far AS (PARTITION BY instance ORDER BY start_ns ROWS UNBOUNDED PRECEDING),
    so_far AS (ORDER BY instance, start_ns ROWS UNBOUNDED PRECEDING);

CREATE TEMP MACRO _reading(clock_ns, is_running, since_ns, at_ns) AS clock_ns + if(is_running, at_ns - since_ns, 0);

-- Adds the clocks' readings to a table that has `instance`, `start_ns` and `end_ns`.
CREATE TEMP MACRO _on_clocks(intervals) AS TABLE
WITH
    -- Two ASOF joins would hold every column twice, and two plain joins let the planner pair the readings first.
    timed AS MATERIALIZED (SELECT row_number() OVER () AS interval_no, * FROM query_table(intervals)),
    edges AS (SELECT interval_no, instance, unnest([start_ns, end_ns]) AS at_ns, unnest([-1, 1]) AS sign FROM timed),
    readings AS (
        SELECT
            interval_no,
            min(_reading(busy_ns, piece = 'step', start_ns, at_ns)) FILTER (sign = -1) AS busy_start_ns,
            min(_reading(busy_ns, piece = 'step', start_ns, at_ns)) FILTER (sign = 1) AS busy_end_ns,
            sum(sign * _reading(host_ns, piece IN ('pause', 'gap'), start_ns, at_ns))::BIGINT AS host_ns,
            sum(sign * _reading(pause_ns, piece = 'pause', start_ns, at_ns))::BIGINT AS pause_ns,
            sum(sign * _reading(unknown_ns, piece = 'unknown', start_ns, at_ns))::BIGINT AS unknown_ns
        FROM edges ASOF JOIN _timeline AS piece_of ON edges.instance = piece_of.instance AND at_ns >= start_ns
        GROUP BY interval_no HAVING count(*) = 2
    )
SELECT * EXCLUDE interval_no FROM timed JOIN readings USING (interval_no);
