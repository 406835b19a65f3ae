-- Reads the steps that the requests in scope met, and splits each into its decode part and its prompts' shares.

CREATE TEMP VIEW _step_instances AS SELECT instance FROM _scoped_instances WHERE method = 'steps';

CREATE TEMP VIEW _pipelines AS SELECT instance, pipeline_stages FROM _step_fits WHERE pipeline_stages > 1;

-- With one more step on each side, which says whether the time up to it is a gap or a hole.
CREATE TEMP TABLE _step_ranges AS
WITH
    reach AS (
        SELECT least(min(start_ns), (SELECT since_ns FROM _window)) AS since_ns,
            greatest(max(end_ns), (SELECT until_ns FROM _window)) AS until_ns
        FROM _context WHERE method = 'steps'
    ),
    ranges AS (
        SELECT
            instance,
            coalesce(max(step_no) FILTER (end_ns < since_ns), min(step_no)) AS first_no,
            coalesce(min(step_no) FILTER (start_ns > until_ns), max(step_no)) AS last_no
        FROM _all_steps SEMI JOIN _step_instances USING (instance), reach
        GROUP BY instance
        UNION ALL
        SELECT instance, min(first_step_no), max(last_step_no)
        FROM _all_stretches JOIN _keys USING (instance, key) SEMI JOIN _context USING (request_no)
        GROUP BY instance
    )
SELECT instance, min(first_no) AS first_no, max(last_no) AS last_no FROM ranges GROUP BY instance;

INSERT INTO _stretches BY NAME
SELECT
    stretch.* REPLACE (
        greatest(first_step_no, first_no) AS first_step_no,
        least(last_step_no, last_no) AS last_step_no,
        context_tokens + greatest(first_no - first_step_no, 0) AS context_tokens
    ),
    request_no
FROM _all_stretches AS stretch JOIN _step_ranges USING (instance) LEFT JOIN _keys USING (instance, key)
WHERE first_step_no <= last_no AND last_step_no >= first_no;

INSERT INTO _typical_steps SELECT instance, typical_step_ns FROM _step_fits SEMI JOIN _step_instances USING (instance);

INSERT INTO _steps BY NAME
WITH clocked AS (
    SELECT
        step_no,
        (sum(busy_ns) OVER (ORDER BY step_no ROWS UNBOUNDED PRECEDING))::BIGINT AS busy_end_ns,
        end_ns - lag(end_ns) OVER (ORDER BY step_no) AS gap_ns
    FROM _all_steps JOIN _step_ranges USING (instance)
    WHERE step_no BETWEEN first_no AND last_no
),
-- In a pipeline, streams go on beside a step of prompts alone.
beside_streams AS (
    SELECT step_no, true AS is_beside FROM _all_steps JOIN _pipelines USING (instance) SEMI JOIN _step_instances USING (instance)
    QUALIFY step_no - max(if(decode_seqs > 0, step_no, NULL)) OVER (PARTITION BY instance ORDER BY step_no) <= pipeline_stages
),
priced AS (
    SELECT
        step.*,
        busy_end_ns,
        gap_ns,
        predicted_ns,
        -- In a pipeline, all but the last stage may have run before the step's own time began.
        coalesce(if(pipeline_stages IS NULL, estimate.base_ns, least(busy_ns, greatest(
            coalesce(estimate.base_ns, 0) - (start_ns - span_start_ns), estimate.base_ns // pipeline_stages
        ))), 0) AS own_base_ns,
        decode_seqs > 0 OR is_beside IS TRUE AS has_streams,
        CASE WHEN prompt_seqs = 0 THEN busy_ns WHEN has_streams THEN own_base_ns ELSE 0 END AS decode_ns
    FROM _all_steps AS step JOIN clocked USING (step_no) LEFT JOIN _step_estimates AS estimate USING (step_no)
    LEFT JOIN _pipelines USING (instance) LEFT JOIN beside_streams USING (step_no)
)
SELECT
    * EXCLUDE has_streams RENAME own_base_ns AS base_ns,
    busy_ns - decode_ns AS prompt_ns,
    prompt_seqs > 1 OR prompt_seqs > 0 AND has_streams OR (SELECT bool_or(is_predicted) FROM _instances) AS is_estimate,
    busy_end_ns - busy_ns AS busy_start_ns
FROM priced;

-- Shares are differences of a rounded running total, so they sum to the prompt part exactly.
INSERT INTO _prompt_shares
WITH
    weighed AS (
        SELECT
            step_no, request_no, key, kind, new_tokens, context_tokens, output_tokens, prompt_ns,
            -- The small constant leaves tokens as the measure when the fit found no cost for prompts.
            (coalesce(prompt_token_ns, 0) + 1e-6) * greatest(new_tokens, 1)
                + coalesce(prompt_pair_ns, 0) * new_tokens * (context_tokens + new_tokens / 2) AS work
        FROM _stretches LEFT JOIN _step_fits USING (instance) JOIN _steps ON step_no = first_step_no
        WHERE kind != 'decode'
    ),
    running AS (SELECT *, sum(work) OVER (PARTITION BY step_no ORDER BY key) AS work_so_far FROM weighed),
    rounded AS (
        SELECT *, round(prompt_ns * (work_so_far / max(work_so_far) OVER (PARTITION BY step_no)))::BIGINT AS ns_so_far
        FROM running
    )
SELECT
    step_no, request_no, key, kind, new_tokens, context_tokens, output_tokens,
    ns_so_far - lag(ns_so_far, 1, 0) OVER (PARTITION BY step_no ORDER BY key) AS share_ns
FROM rounded;

-- The stretches of the requests in scope, in time and on the busy clock.
CREATE TEMP TABLE _own_stretches AS
SELECT stretch.*, first.start_ns, last.end_ns, first.busy_start_ns, last.busy_end_ns, first.steps_missing_before
FROM _stretches AS stretch SEMI JOIN _context USING (request_no)
JOIN _steps AS first ON first.step_no = first_step_no
JOIN _steps AS last ON last.step_no = last_step_no;
