-- Stretches and runs as a row per token, for whoever asks; and the selection's gaps, without a row per token.

CREATE TEMP VIEW _members AS
WITH expanded AS (SELECT *, unnest(range(first_step_no, last_step_no + 1)) AS step_no FROM _stretches)
SELECT step_no, request_no, key, kind, new_tokens, context_tokens + step_no - first_step_no AS context_tokens, output_tokens
FROM expanded;

CREATE TEMP VIEW _tokens AS
WITH expanded AS (
    SELECT *, unnest(range(num_tokens + extra_tokens)) AS nth, least(nth, num_tokens - 1) AS steps_on FROM _token_runs
)
SELECT
    request_no,
    token_no + nth AS token_no,
    run.step_no + steps_on AS step_no,
    if(steps_on = 0, time_ns, step.end_ns) AS time_ns,
    CASE WHEN nth = 0 THEN run.gap_ns WHEN steps_on = 0 THEN 0 ELSE step.gap_ns END AS gap_ns
FROM expanded AS run LEFT JOIN _steps AS step ON step.step_no = run.step_no + steps_on;

-- How many of ranges(first_step_no, last_step_no) hold each step, without pairing them.
-- A range is closed at its own last step, since a selection may leave out the next.
CREATE TEMP MACRO _covered_steps(ranges) AS TABLE
WITH changes AS (
    SELECT if(opens, first_step_no, last_step_no) AS step_no, count_if(opens) AS opened, count_if(NOT opens) AS closed
    FROM query_table(ranges), (VALUES (true), (false)) AS edges(opens)
    GROUP BY 1
)
SELECT
    step_no, end_ns AS time_ns, gap_ns,
    (sum(opened - closed) OVER (ORDER BY step_no) + coalesce(closed, 0))::BIGINT AS number
FROM _steps LEFT JOIN changes USING (step_no)
QUALIFY number > 0;

-- The steps that had one of those requests as a member.
CREATE TEMP MACRO _steps_of(some_requests) AS TABLE
WITH their_stretches AS (FROM _stretches SEMI JOIN query_table(some_requests) AS request USING (request_no))
SELECT step_no FROM _covered_steps('their_stretches');

-- Those requests' tokens that are not the first of a run.
-- All the streams that decode in a step and the one before it have the same gap. `number` counts them.
CREATE TEMP MACRO _later_tokens(some_requests) AS TABLE
WITH rests AS (
    SELECT step_no + 1 AS first_step_no, step_no + num_tokens - 1 AS last_step_no
    FROM _token_runs SEMI JOIN query_table(some_requests) AS request USING (request_no)
    WHERE num_tokens > 1
)
FROM _covered_steps('rests');

CREATE TEMP TABLE _gaps AS
WITH runs AS (SELECT run.*, method FROM _token_runs AS run JOIN _selected USING (request_no))
SELECT 'steps' AS method, * FROM _later_tokens('_selected')
UNION ALL
SELECT method, step_no, time_ns, gap_ns, 1 FROM runs WHERE gap_ns IS NOT NULL AND method != 'steps'
UNION ALL
SELECT method, step_no, time_ns, gap_ns, count(*) FROM runs WHERE gap_ns IS NOT NULL AND method = 'steps' GROUP BY ALL
UNION ALL
SELECT method, step_no, time_ns, 0, sum(extra_tokens)::BIGINT FROM runs WHERE extra_tokens > 0 GROUP BY method, step_no, time_ns;

-- For each `part` of gaps(part, gap_ns, number), as `quantile_cont` would give if every gap had its own row.
CREATE TEMP MACRO _gap_percentiles(gaps) AS TABLE
WITH
    ranked AS (
        SELECT
            part, gap_ns,
            sum(sum(number)) OVER (PARTITION BY part ORDER BY gap_ns) AS rank,
            sum(sum(number)) OVER (PARTITION BY part) AS total
        FROM query_table(gaps) GROUP BY part, gap_ns
    ),
    picked AS (
        SELECT
            part, q, q * (total - 1) AS place,
            min(gap_ns) FILTER (rank > floor(q * (total - 1))) AS low_ns,
            min(gap_ns) FILTER (rank > ceil(q * (total - 1))) AS high_ns,
            low_ns + (place - floor(place)) * (high_ns - low_ns) AS ns
        FROM ranked, unnest([0.5, 0.9, 0.99]::DOUBLE[]) AS quantiles(q)
        GROUP BY part, q, total
    )
SELECT part, min(ns) AS p50_ns, median(ns) AS p90_ns, max(ns) AS p99_ns FROM picked GROUP BY part;

CREATE TEMP MACRO _in_ms(p50_ns, p90_ns, p99_ns) AS {'p50': p50_ns / 1e6, 'p90': p90_ns / 1e6, 'p99': p99_ns / 1e6};
