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
    request.status = 'ok' AND client.status IS DISTINCT FROM 'aborted' AND NOT violates AND NOT lacks_tokens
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
            sum(excess_ns) FILTER (delay IN ('slow_step', 'slow_period', 'slow_instance', 'past_cliff', 'rejected_drafts'))
                AS wasted_ns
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
            decode_ns - coalesce(wasted_ns, 0) - least(_target('tpot'), _target('itl')) * (seen_tokens - 1),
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
    waits AS (
        SELECT request_no, stage, delay, reason, excess_ns + ordinary_ns * uncovered_ns / greatest(stage_ordinary_ns, 1) AS ns
        FROM _delays JOIN _stages USING (request_no, stage)
        UNION ALL
        SELECT request_no, stage, if(stage = 'ttft', 'own_prefill', 'own_decode'), NULL, own_over_ns FROM _stages
    ),
    -- What is left of a stream beyond the fixed cost of its steps grows with the company that it keeps.
    crowding AS (
        SELECT
            request_no, stage, 'crowding' AS delay, NULL AS reason,
            routed_excess * (length_ns - stage_excess_ns - own_over_ns - uncovered_ns - fixed_ns * (seen_tokens - 1)) AS ns
        FROM _stages JOIN _balance USING (request_no) JOIN _requests USING (request_no) JOIN _fixed_costs USING (instance)
        WHERE stage = 'stream' AND ns > 0
    ),
    -- Once its client has gone, a request's time is all one waste, whatever it was waiting for.
    gone AS (
        SELECT
            request_no, stage, length_ns,
            least(if(stage = 'ttft', coalesce(first_token_ns, request.end_ns), request.end_ns) - left_ns, length_ns) AS gone_ns
        FROM _hang_ups JOIN _stages USING (request_no) JOIN _requests AS request USING (request_no) WHERE gone_ns > 0
    ),
    charges AS (
        SELECT request_no, stage, delay, reason, ns * coalesce(1 - gone_ns / length_ns, 1) AS ns
        FROM (FROM waits UNION ALL FROM crowding) LEFT JOIN gone USING (request_no, stage)
        UNION ALL
        SELECT request_no, stage, 'abandoned', NULL, gone_ns FROM gone
        UNION ALL
        SELECT request_no, stage, delay, NULL, excess_ns FROM _outside_delays SEMI JOIN _selected USING (request_no)
    ),
    whole AS (SELECT * REPLACE (floor(ns)::BIGINT AS ns) FROM charges WHERE ns >= 1)
SELECT *, false AS is_symptom FROM _claimed('whole');
