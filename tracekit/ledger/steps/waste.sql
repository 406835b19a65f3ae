-- The part of each step that a sound engine would not have needed for the same work, by what it went to.

-- Drafts pay if they make a step yield more tokens than they make it longer. Both are taken over the steps around it.
CREATE TEMP TABLE _drafting_steps AS
WITH
    first_tokens AS (SELECT step_no, sum(output_tokens) AS tokens FROM _prompt_shares GROUP BY step_no),
    priced AS (
        SELECT instance, bool_or(draft_ns > 0) AS is_priced FROM _steps JOIN _step_estimates USING (step_no)
        WHERE draft_tokens > 0 GROUP BY instance
    )
SELECT
    step_no,
    instance,
    draft_tokens,
    greatest(sampled_tokens - coalesce(first_tokens.tokens, 0) - decode_seqs, 0) AS accepted_tokens,
    is_priced,
    if(is_priced, usual_base_ns / greatest(usual_base_ns - draft_ns, 1), _assumed_draft_cost(draft_tokens / decode_seqs))
        AS cost_ratio,
    1 + sum(accepted_tokens) OVER nearby / sum(decode_seqs) OVER nearby AS yield_ratio
FROM _steps JOIN priced USING (instance) JOIN _step_estimates USING (step_no) LEFT JOIN first_tokens USING (step_no)
WHERE draft_tokens > 0
WINDOW nearby AS (PARTITION BY instance ORDER BY step_no ROWS BETWEEN 50 PRECEDING AND 50 FOLLOWING);

CREATE TEMP TABLE _step_waste AS
WITH paced AS (
    SELECT
        step.*, usual_base_ns, typical_prompt_pairs, typical_step_ns,
        coalesce(estimate.cliff_ns / nullif(step.predicted_ns, 0), 0) AS cliff_share,
        coalesce(greatest(1 - yield_ratio / cost_ratio, 0), 0) AS rejected_share,
        coalesce(slowdown, 1) AS slowdown,
        greatest(if(is_slow, if(prompt_seqs > 0, coalesce(prompt_ratio, decode_ratio), decode_ratio), 1), 1) AS peer_ratio
    FROM _steps AS step JOIN _step_fits USING (instance) LEFT JOIN _peer_paces USING (instance)
    LEFT JOIN _step_estimates AS estimate USING (step_no) LEFT JOIN _drafting_steps USING (step_no)
)
SELECT
    step_no,
    -- A step far slower than its like is not its prompts' fault. One with unusual work has no like.
    if(
        _is_surprise(busy_ns, predicted_ns * slowdown) AND _is_usual_work(prompt_pairs, typical_prompt_pairs)
            AND decode_seqs + prompt_seqs > 0,
        busy_ns - (predicted_ns * slowdown)::BIGINT, 0
    ) AS surprise_ns,
    ((busy_ns - surprise_ns) * (1 - 1 / slowdown))::BIGINT AS slow_period_ns,
    ((busy_ns - surprise_ns - slow_period_ns) * (1 - 1 / peer_ratio))::BIGINT AS slow_instance_ns,
    busy_ns - surprise_ns - slow_period_ns - slow_instance_ns AS paced_ns,
    (paced_ns * cliff_share)::BIGINT AS cliff_ns,
    CASE
        WHEN prompt_seqs = 0 THEN paced_ns - cliff_ns
        ELSE _clamp((if(surprise_ns > 0, usual_base_ns, base_ns / slowdown) / peer_ratio)::BIGINT - cliff_ns, 0, paced_ns - cliff_ns)
    END AS decode_part_ns,
    (decode_part_ns * rejected_share)::BIGINT AS rejected_ns,
    decode_part_ns - rejected_ns AS overhead_ns,
    paced_ns - cliff_ns - decode_part_ns AS work_ns,
    _tolerated_prompt_ns(greatest(base_ns, typical_step_ns)) AS tolerated_ns
FROM paced;
