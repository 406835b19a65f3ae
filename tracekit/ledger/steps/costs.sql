-- What each step's time was spent on, in the terms that the diagnosis needs. See docs/diagnosis.md.
--   busy_ns = overhead_ns + recompute_ns + avoidable_ns + fresh_ns + the parts of waste.sql

-- An eviction is the router's doing too if another instance had the prefix and its cache does serve hits. Then every
-- instance is made to hold every prefix.
INSERT INTO _misses
WITH judged AS (
    SELECT
        request_no, miss_reason, greatest(coalesce(lost_tokens, 0), 0) AS lost, elsewhere.tokens AS held,
        held > 2 * lost OR held > 0 AND miss_reason = 'evicted' AND max(cached_tokens) OVER () > 0 AS is_routed
    FROM _context LEFT JOIN _held_elsewhere AS elsewhere USING (request_no)
)
SELECT request_no, if(is_routed, 'routing', coalesce(miss_reason, 'unknown')), if(is_routed, greatest(held, lost), lost) AS tokens
FROM judged WHERE tokens > 0;

-- Each prompt's work in each step: repeated after preemption, avoidable by reuse, or fresh.
INSERT INTO _prompt_costs
WITH
    prompts AS (
        SELECT
            request_no,
            greatest(input_tokens - coalesce(cached_tokens, 0) - coalesce(remote_tokens, 0), 1) AS computed_tokens,
            least(greatest(coalesce(miss.tokens, lost_tokens, 0), 0), computed_tokens) AS avoidable_tokens,
            _is_outsized(computed_tokens, median(computed_tokens) OVER ()) AS is_outsized
        FROM _all_requests LEFT JOIN _misses AS miss USING (request_no)
    ),
    shares AS (
        SELECT *, _prorate(work_ns, share_ns, prompt_ns) AS own_work_ns
        FROM _prompt_shares JOIN _step_waste USING (step_no) JOIN _steps USING (step_no)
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
    without_streams AS (
        FROM _steps SEMI JOIN _step_instances USING (instance) ANTI JOIN _pipelines USING (instance)
        WHERE prompt_ns > 0 AND decode_seqs = 0
    ),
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
    slow_period_ns,
    slow_instance_ns,
    cliff_ns,
    rejected_ns,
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
FROM _step_waste JOIN (SELECT step_no, wait_reason FROM _steps) USING (step_no)
LEFT JOIN totals USING (step_no) LEFT JOIN skipping USING (step_no);
