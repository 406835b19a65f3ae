-- One diagnosis's working tables, for the targets in the variables slo_ttft_ns, slo_tpot_ns and slo_itl_ns.

CREATE TEMP MACRO _target(name) AS getvariable('slo_' || name || '_ns')::DOUBLE;

-- How far each request is past each target. One that gave up counts for the wait it had by then.
CREATE TEMP TABLE _overshoots AS
WITH long_gaps AS (
    SELECT
        request_no,
        sum(gap_ns - _target('itl')) AS over_ns,
        sum(greatest(if(decode_seqs > 0, overhead_ns, 0) - _target('itl'), 0)) AS decode_over_ns
    FROM _tokens LEFT JOIN _step_costs USING (step_no)
    WHERE gap_ns > _target('itl')
    GROUP BY request_no
)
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

CREATE TEMP TABLE _stages AS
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
            sum(excess_ns) FILTER (detail = 'slow_step') AS surprise_ns
        FROM _engine_delays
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

CREATE TEMP TABLE _charges AS
WITH charges AS (
    SELECT
        request_no, stage, cause, detail,
        excess_ns + ordinary_ns * uncovered_ns / greatest(stage_ordinary_ns, 1) AS ns
    FROM _engine_delays JOIN _stages USING (request_no, stage)
    UNION ALL
    SELECT request_no, stage, if(stage = 'ttft', 'long_prompts', 'slow_decode'), 'own', own_over_ns FROM _stages
    UNION ALL
    FROM _outside_delays SEMI JOIN _selected USING (request_no)
)
SELECT * REPLACE (floor(ns)::BIGINT AS ns) FROM charges WHERE ns >= 1;

-- What the bars in diagnosis/significance.py are applied to.
CREATE TEMP TABLE _harms AS
WITH
    stages AS (
        SELECT
            request_no,
            stage,
            length_ns + coalesce(outside.excess_ns, 0) AS length_ns,
            if(stage = 'ttft', seen_ttft_over_ns, over_ns) AS over_ns,
            -- Where prompts are long, so is any wait behind one, and that is no news.
            greatest(typical_step_ns, if(stage = 'ttft', median(own_ns) OVER (PARTITION BY stage) / 3, 0)) AS unit_ns,
            if(stage = 'ttft', _target('ttft'), coalesce(_target('tpot'), _target('itl'))) IS NOT NULL AS has_target,
            worst_gap_ns,
            longest_stall_ns
        FROM _stages
        JOIN _overshoots USING (request_no)
        LEFT JOIN _outside_delays AS outside USING (request_no, stage)
        JOIN _requests USING (request_no)
        LEFT JOIN _yardsticks USING (instance)
    ),
    costs AS (SELECT request_no, stage, cause, sum(ns) AS cost_ns FROM _charges GROUP BY ALL),
    totals AS (
        SELECT
            sum(length_ns) AS all_ns,
            sum(length_ns) FILTER (stage = 'ttft') AS all_ttft_ns,
            nullif(sum(over_ns), 0) AS all_over_ns
        FROM stages
    )
SELECT
    request_no,
    cause,
    cost_ns,
    cost_ns / all_ns AS time_share,
    if(stage = 'ttft', cost_ns / all_ttft_ns, 0) AS ttft_share,
    -- Its part of the overshoot, in proportion to its part of the charges.
    coalesce(over_ns * cost_ns / sum(cost_ns) OVER (PARTITION BY request_no, stage) / all_over_ns, 0) AS overshoot_share,
    -- How many steps' worth of it the user would have noticed. Within a target, none.
    CASE
        WHEN has_target AND over_ns = 0 THEN 0
        WHEN stage = 'ttft' THEN if(2 * cost_ns >= length_ns, cost_ns, 0)
        ELSE if(4 * cost_ns >= length_ns, cost_ns, least(cost_ns, coalesce(worst_gap_ns, longest_stall_ns, 0)))
    END / nullif(unit_ns, 0) AS felt_steps
FROM costs JOIN stages USING (request_no, stage) CROSS JOIN totals;
