-- One diagnosis's working tables, for the targets in the variables slo_ttft_ns, slo_tpot_ns and slo_itl_ns.

CREATE OR REPLACE TEMP MACRO _target(name) AS getvariable('slo_' || name || '_ns')::DOUBLE;

-- How far each request is past each target. One that gave up counts for the wait it had by then.
CREATE OR REPLACE TEMP TABLE _overshoots AS
-- A run's later gaps are those of its steps, so they are summed by two readings of a running total.
WITH
    step_floors AS (
        SELECT step_no, overhead_ns FROM _step_costs WHERE decode_seqs > 0 AND overhead_ns > _target('itl')
    ),
    totals AS (
        SELECT
            step_no,
            sum(if(is_long, gap_ns, 0)) OVER so_far AS long_ns,
            sum(is_long::INT) OVER so_far AS long_gaps,
            sum(if(is_long, coalesce(overhead_ns, 0), 0)) OVER so_far AS floor_ns,
            sum((is_long AND overhead_ns IS NOT NULL)::INT) OVER so_far AS floors
        FROM (SELECT step_no, gap_ns, gap_ns > _target('itl') IS TRUE AS is_long FROM _steps)
        LEFT JOIN step_floors USING (step_no)
        WHERE _target('itl') IS NOT NULL
        WINDOW so_far AS (ORDER BY step_no)
    ),
    parts AS (
        SELECT request_no, gap_ns - _target('itl') AS over_ns, overhead_ns - _target('itl') AS decode_over_ns
        FROM _token_runs LEFT JOIN step_floors USING (step_no) WHERE gap_ns > _target('itl')
        UNION ALL
        SELECT
            request_no,
            last.long_ns - first.long_ns - (last.long_gaps - first.long_gaps) * _target('itl'),
            last.floor_ns - first.floor_ns - (last.floors - first.floors) * _target('itl')
        FROM _token_runs AS run
        JOIN totals AS first ON first.step_no = run.step_no
        JOIN totals AS last ON last.step_no = run.step_no + num_tokens - 1
    ),
    long_gaps AS (SELECT request_no, sum(over_ns) AS over_ns, sum(decode_over_ns) AS decode_over_ns FROM parts GROUP BY ALL)
SELECT
    request_no,
    greatest(coalesce(request.ttft_ns, if(output_tokens = 0, request.e2e_ns, NULL)) - _target('ttft'), 0) AS ttft_over_ns,
    -- A target is for the user, so the client's view counts; but only the engine's part is charged inside it.
    greatest(ttft_over_ns, client.ttft_ns - _target('ttft')) AS seen_ttft_over_ns,
    greatest((tpot_ns - _target('tpot')) * (seen_tokens - 1), 0) AS tpot_over_ns,
    greatest(
        long_gaps.over_ns,
        if(request.status IN ('aborted', 'failed') AND NOT lacks_tokens, end_ns - last_token_ns, NULL) - _target('itl'),
        -- Where single gaps are not known, a mean past the target still proves that some were.
        (tpot_ns - _target('itl')) * (seen_tokens - 1),
        0
    ) AS itl_over_ns,
    coalesce(decode_over_ns, 0) AS itl_decode_over_ns,
    request.status IN ('refused', 'failed') OR coalesce(client.status IN ('refused', 'failed'), false) AS is_unserved,
    is_unserved OR seen_ttft_over_ns + tpot_over_ns + itl_over_ns > 0 AS violates,
    -- Missing steps can hide a violation, and a request that gave up early proves nothing.
    request.status = 'ok' AND NOT violates AND NOT lacks_tokens
        AND (_target('ttft') IS NULL OR request.ttft_ns IS NOT NULL)
        AND (_target('tpot') IS NULL OR tpot_ns IS NOT NULL OR output_tokens < 2 IS TRUE)
        AND (_target('itl') IS NULL OR request.worst_gap_ns IS NOT NULL OR output_tokens < 2 IS TRUE) AS is_good
FROM _selected AS request LEFT JOIN long_gaps USING (request_no) LEFT JOIN _clients AS client USING (request_no);

CREATE OR REPLACE TEMP TABLE _stages AS
WITH
    lengths AS (
        SELECT request_no, stage, sum(ns) AS length_ns, coalesce(sum(ns) FILTER (phase = 'decode'), 0) AS decode_ns
        FROM ledger
        GROUP BY ALL
    ),
    delays AS (
        SELECT
            request_no,
            stage,
            sum(excess_ns) AS excess_ns,
            sum(ordinary_ns) AS ordinary_ns,
            sum(excess_ns) FILTER (delay = 'slow_step') AS surprise_ns
        FROM _delays
        GROUP BY ALL
    )
SELECT
    request_no,
    stage,
    length_ns,
    coalesce(excess_ns, 0) AS stage_excess_ns,
    coalesce(ordinary_ns, 0) AS stage_ordinary_ns,
    if(stage = 'ttft', ttft_over_ns, greatest(tpot_over_ns, itl_over_ns)) AS over_ns,
    greatest(length_ns - stage_excess_ns - stage_ordinary_ns, 0) AS own_ns,
    -- How far its own work alone would have put it past the target.
    least(over_ns, own_ns, greatest(if(
        stage = 'ttft',
        own_ns - _target('ttft'),
        greatest(
            decode_ns - coalesce(surprise_ns, 0) - least(_target('tpot'), _target('itl')) * (seen_tokens - 1),
            itl_decode_over_ns
        )
    ), 0)) AS own_over_ns,
    -- Past a target, even ordinary delays count, as far as they are needed to explain the miss.
    least(greatest(over_ns - stage_excess_ns - own_over_ns, 0), stage_ordinary_ns) AS uncovered_ns
FROM lengths
LEFT JOIN delays USING (request_no, stage)
JOIN _overshoots USING (request_no)
JOIN _requests USING (request_no);

CREATE OR REPLACE TEMP TABLE _charges AS
WITH
    charges AS (
        SELECT request_no, stage, delay, reason, excess_ns + ordinary_ns * uncovered_ns / greatest(stage_ordinary_ns, 1) AS ns
        FROM _delays JOIN _stages USING (request_no, stage)
        UNION ALL
        SELECT request_no, stage, if(stage = 'ttft', 'own_prefill', 'own_decode'), NULL, own_over_ns FROM _stages
        UNION ALL
        SELECT request_no, stage, delay, NULL, excess_ns FROM _outside_delays SEMI JOIN _selected USING (request_no)
    ),
    whole AS (SELECT * REPLACE (floor(ns)::BIGINT AS ns) FROM charges WHERE ns >= 1)
FROM _claimed('whole');

-- A wait for the first token is felt if it is half of that stage, and one in a stream if it is a quarter.
CREATE OR REPLACE TEMP MACRO _is_felt(stage, cost_ns, length_ns) AS if(stage = 'ttft', 2, 4) * cost_ns >= length_ns;
-- Where prompts are long, so is any wait behind one, and that is no news.
CREATE OR REPLACE TEMP MACRO _unremarkable_wait_ns(typical_prefill_ns) AS typical_prefill_ns / 3;

-- What the bars in significance.py are applied to.
CREATE OR REPLACE TEMP TABLE _harms AS
WITH
    prefills AS (SELECT _unremarkable_wait_ns(median(own_ns)) FROM _stages WHERE stage = 'ttft'),
    stages AS (
        SELECT
            request_no,
            stage,
            length_ns + coalesce(outside.excess_ns, 0) AS length_ns,
            if(stage = 'ttft', seen_ttft_over_ns, over_ns) AS over_ns,
            greatest(typical_step_ns, if(stage = 'ttft', (FROM prefills), 0)) AS unit_ns,
            if(stage = 'ttft', _target('ttft'), coalesce(_target('tpot'), _target('itl'))) IS NOT NULL AS has_target,
            worst_gap_ns,
            longest_stall_ns
        FROM _stages
        JOIN _overshoots USING (request_no)
        LEFT JOIN _outside_delays AS outside USING (request_no, stage)
        JOIN _requests USING (request_no)
        LEFT JOIN _typical_steps USING (instance)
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
    -- Its part of its stage's overshoot, in proportion to its part of the charges. So a target on one stage hides no
    -- cause of the other's misses.
    coalesce(
        over_ns * cost_ns / sum(cost_ns) OVER (PARTITION BY request_no, stage)
            / nullif(if(stage = 'ttft', ttft_over_ns, stream_over_ns), 0),
        0
    ) AS overshoot_share,
    -- How many steps' worth of it the user would have noticed. Within a target, none.
    CASE
        WHEN has_target AND over_ns = 0 THEN 0
        WHEN _is_felt(stage, cost_ns, length_ns) THEN cost_ns
        WHEN stage = 'ttft' THEN 0
        ELSE least(cost_ns, coalesce(worst_gap_ns, longest_stall_ns, 0))
    END / nullif(unit_ns, 0) AS felt_steps
FROM costs JOIN stages USING (request_no, stage) CROSS JOIN totals;
