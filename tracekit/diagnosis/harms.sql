-- What the charges meant to the requests, once each has its final cause.

-- Each charge on the instance where it fell, over the stage in which it did.
CREATE OR REPLACE TEMP TABLE _placed_charges AS
SELECT
    charge.*,
    if(stage = 'ttft', request.instance, last_instance) AS instance,
    if(stage = 'ttft', request.start_ns, coalesce(first_token_ns, request.start_ns)) AS start_ns,
    if(stage = 'ttft', coalesce(first_token_ns, request.end_ns), request.end_ns) AS end_ns
FROM _charges AS charge JOIN _requests AS request USING (request_no)
JOIN (SELECT request_no, arg_max(instance, since_ns) AS last_instance FROM _stays
    GROUP BY request_no) USING (request_no);

-- A wait for the first token is felt if it is half of that stage, and one in a stream if it is a quarter.
CREATE OR REPLACE TEMP MACRO _is_felt(stage, cost_ns, length_ns) AS if(stage = 'ttft', 2, 4) * cost_ns >= length_ns;
-- Where prompts are long, so is any wait behind one, and that is no news.
CREATE OR REPLACE TEMP MACRO _unremarkable_wait_ns(typical_prefill_ns) AS typical_prefill_ns / 3;

-- What the bars in significance.py are applied to.
CREATE OR REPLACE TEMP TABLE _harms AS
WITH
    -- Of the requests around it, since one trace may hold several kinds of load.
    prefills AS (
        SELECT request_no, _unremarkable_wait_ns(median(own_ns) OVER nearby) AS wait_ns FROM _stages
        WHERE stage = 'ttft'
        WINDOW nearby AS (ORDER BY request_no ROWS BETWEEN 20 PRECEDING AND 20 FOLLOWING)
    ),
    stages AS (
        SELECT
            request_no,
            stage,
            length_ns + coalesce(outside.excess_ns, 0) AS length_ns,
            if(stage = 'ttft', seen_ttft_over_ns, over_ns) AS over_ns,
            greatest(typical_step_ns, if(stage = 'ttft', wait_ns, 0)) AS unit_ns,
            if(stage = 'ttft', _target('ttft'), coalesce(_target('tpot'), _target('itl'))) IS NOT NULL AS has_target,
            worst_gap_ns,
            longest_stall_ns
        FROM _stages
        JOIN _overshoots USING (request_no)
        LEFT JOIN _outside_delays AS outside USING (request_no, stage)
        JOIN _requests USING (request_no)
        LEFT JOIN _typical_steps USING (instance)
        LEFT JOIN prefills USING (request_no)
    ),
    costs AS (SELECT request_no, stage, cause, sum(ns) AS cost_ns FROM _charges GROUP BY ALL),
    totals AS (
        SELECT
            sum(length_ns) AS all_ns,
            sum(length_ns) FILTER (stage = 'ttft') AS all_ttft_ns,
            sum(over_ns) FILTER (stage = 'ttft') AS ttft_over_ns,
            sum(over_ns) FILTER (stage = 'stream') AS stream_over_ns
        FROM stages
    )
SELECT
    request_no,
    cause,
    cost_ns,
    cost_ns / all_ns AS time_share,
    if(stage = 'ttft', cost_ns / all_ttft_ns, 0) AS ttft_share,
    stage,
    cost_ns / nullif(length_ns, 0) AS stage_share,
    cost_ns = max(cost_ns) OVER (PARTITION BY request_no) AS is_largest,
    -- Its part of its stage's overshoot, in proportion to its part of the charges. So a target on one stage hides no
    -- cause of the other's misses.
    coalesce(
        over_ns * cost_ns / sum(cost_ns) OVER (PARTITION BY request_no, stage)
            / nullif(if(stage = 'ttft', ttft_over_ns, stream_over_ns), 0),
        0
    ) AS overshoot_share,
    cost_ns / nullif(unit_ns, 0) AS lost_steps,
    -- How many steps' worth of it the user would have noticed. Within a target, none.
    CASE
        WHEN has_target AND over_ns = 0 THEN 0
        WHEN _is_felt(stage, cost_ns, length_ns) THEN cost_ns
        WHEN stage = 'ttft' THEN 0
        ELSE least(cost_ns, coalesce(worst_gap_ns, longest_stall_ns, 0))
    END / nullif(unit_ns, 0) AS felt_steps
FROM costs JOIN stages USING (request_no, stage) CROSS JOIN totals;
