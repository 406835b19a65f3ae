-- What each step's time was spent on, in the terms that the diagnosis needs. See docs/diagnosis.md.
--   busy_ns = overhead_ns + surprise_ns + recompute_ns + avoidable_ns + fresh_ns

CREATE TEMP TABLE _step_overheads AS
SELECT
    step_no,
    wait_reason,
    -- A step far slower than its like is not its prompts' fault. One with unusual work has no like.
    if(
        _is_surprise(busy_ns, predicted_ns) AND _is_usual_work(prompt_pairs, typical_prompt_pairs)
            AND decode_seqs + prompt_seqs > 0,
        busy_ns - predicted_ns, 0
    ) AS surprise_ns,
    CASE WHEN prompt_seqs = 0 THEN busy_ns - surprise_ns WHEN surprise_ns > 0 THEN usual_base_ns ELSE base_ns END AS overhead_ns,
    busy_ns - surprise_ns - overhead_ns AS work_ns,
    _tolerated_prompt_ns(greatest(base_ns, typical_step_ns)) AS tolerated_ns
FROM _steps JOIN _step_fits USING (instance) LEFT JOIN (SELECT step_no, usual_base_ns FROM _step_estimates) USING (step_no);

-- Each prompt's work in each step: repeated after preemption, avoidable by reuse, or fresh.
INSERT INTO _prompt_costs
WITH
    prompts AS (
        SELECT
            request_no,
            greatest(input_tokens - coalesce(cached_tokens, 0), 1) AS computed_tokens,
            least(greatest(coalesce(lost_tokens, 0), 0), computed_tokens) AS avoidable_tokens,
            _is_outsized(computed_tokens, median(computed_tokens) OVER ()) AS is_outsized
        FROM _all_requests
    ),
    shares AS (
        SELECT *, _prorate(work_ns, share_ns, prompt_ns) AS own_work_ns
        FROM _prompt_shares JOIN _step_overheads USING (step_no) JOIN _steps USING (step_no)
    )
SELECT
    step_no,
    request_no,
    kind,
    new_tokens,
    output_tokens = 0 AS is_cut_short,
    coalesce(is_outsized, false) AS is_outsized,
    if(kind = 'recompute', own_work_ns, 0) AS recompute_ns,
    if(kind = 'prefill', coalesce(_prorate(own_work_ns, avoidable_tokens, computed_tokens), 0), 0) AS avoidable_ns,
    own_work_ns - recompute_ns - avoidable_ns AS fresh_ns
FROM shares LEFT JOIN prompts USING (request_no);

INSERT INTO _step_parts BY NAME
WITH
    totals AS (
        SELECT
            step_no,
            sum(recompute_ns)::BIGINT AS recompute_ns,
            sum(avoidable_ns)::BIGINT AS avoidable_ns,
            sum(fresh_ns)::BIGINT AS fresh_ns,
            bool_or(is_cut_short) AS cuts_prompt,
            bool_or(is_outsized) AS has_outsized_prompt
        FROM _prompt_costs
        GROUP BY step_no
    ),
    without_streams AS (FROM _steps SEMI JOIN _step_instances USING (instance) WHERE prompt_ns > 0 AND decode_seqs = 0),
    -- Steps that skip the streams one after another add up to one gap between tokens.
    skipping AS (
        SELECT step_no, sum(fresh_ns) OVER (PARTITION BY gap_no ORDER BY step_no) AS gap_fresh_ns
        FROM (
            SELECT step_no, step_no - row_number() OVER (ORDER BY step_no) AS gap_no
            FROM _step_audience('without_streams', '_requests') WHERE streaming_ns > 0
        ) JOIN totals USING (step_no)
    )
SELECT
    step_no,
    overhead_ns,
    surprise_ns,
    work_ns,
    coalesce(recompute_ns, 0) AS recompute_ns,
    coalesce(avoidable_ns, 0) AS avoidable_ns,
    coalesce(totals.fresh_ns, 0) AS fresh_ns,
    cuts_prompt IS TRUE AS cuts_prompt,
    has_outsized_prompt IS TRUE AS has_outsized_prompt,
    gap_fresh_ns IS NOT NULL AS skips_streams,
    -- The part of `fresh_ns` beyond what streams tolerate.
    least(totals.fresh_ns, greatest(coalesce(gap_fresh_ns, totals.fresh_ns) - tolerated_ns, 0)) AS stall_ns,
    -- The budget stopped it while its fixed cost still outweighed its prompt work.
    (totals.cuts_prompt OR wait_reason = 'token_budget') IS TRUE AND overhead_ns > work_ns AS is_starved
FROM _step_overheads LEFT JOIN totals USING (step_no) LEFT JOIN skipping USING (step_no);
