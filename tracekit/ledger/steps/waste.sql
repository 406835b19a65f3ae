-- The part of each step that a sound engine would not have needed for the same work, by what it went to.

-- Drafts pay if they make a step yield more tokens than they make it longer. Both are taken over the steps around it.
CREATE TEMP TABLE _drafting_steps AS
WITH
    first_tokens AS (SELECT step_no, sum(output_tokens) AS tokens FROM _prompt_shares GROUP BY step_no),
    -- Drafts that are looked up in the text need no model, so what is assumed of one does not hold for them.
    looking_up AS (
        SELECT instance FROM _run_resources WHERE _text(attributes, 'tracekit.engine.speculation') ~ 'ngram.*|suffix'
    ),
    priced AS (
        SELECT instance, bool_or(draft_ns > 0) AS is_priced FROM _steps JOIN _step_estimates USING (step_no)
        WHERE draft_tokens > 0 GROUP BY instance HAVING is_priced OR instance NOT IN (FROM looking_up)
    )
SELECT
    step_no,
    instance,
    draft_tokens,
    greatest(sampled_tokens - coalesce(first_tokens.tokens, 0) - decode_seqs, 0) AS accepted_tokens,
    is_priced,
    if(is_priced, usual_base_ns / greatest(usual_base_ns - draft_ns, 1),
        _assumed_draft_cost(draft_tokens / decode_seqs))
        AS cost_ratio,
    1 + sum(accepted_tokens) OVER nearby / sum(decode_seqs) OVER nearby AS yield_ratio
FROM _steps JOIN priced USING (instance) JOIN _step_estimates USING (step_no) LEFT JOIN first_tokens USING (step_no)
WHERE draft_tokens > 0
WINDOW nearby AS (PARTITION BY instance ORDER BY step_no ROWS BETWEEN 50 PRECEDING AND 50 FOLLOWING);

-- Each part is taken from what the one before it left.
CREATE TEMP TABLE _step_waste AS
WITH
    judged AS (
        SELECT
            step_no, busy_ns, prompt_seqs,
            coalesce(estimate.cliff_ns / nullif(step.predicted_ns, 0), 0) AS cliff_share,
            coalesce(greatest(1 - yield_ratio / cost_ratio, 0), 0) AS rejected_share,
            coalesce(slowdown, 1) AS period_ratio,
            greatest(if(is_slow, if(prompt_seqs > 0, coalesce(prompt_ratio, decode_ratio), decode_ratio), 1), 1)
                AS peer_ratio,
            -- A step far slower than its like is not its prompts' fault. One with unusual work has no like.
            if(
                _is_surprise(busy_ns, step.predicted_ns * slowdown)
                    AND _is_usual_work(prompt_pairs, typical_prompt_pairs)
                    AND decode_seqs + prompt_seqs > 0,
                busy_ns - (step.predicted_ns * slowdown)::BIGINT, 0
            ) AS surprise_ns,
            step.base_ns,
            usual_base_ns,
            -- In a full pipeline, several steps make up one gap between tokens, and share what it tolerates.
            if(pipeline_stages > 1, least(busy_ns / greatest(step.predicted_ns, 1), 1), 1) AS gap_share,
            (_tolerated_prompt_ns(greatest(step.base_ns, typical_step_ns)) * gap_share)::BIGINT AS tolerated_ns
        FROM _steps AS step JOIN _step_fits USING (instance) LEFT JOIN _peer_paces USING (instance)
        LEFT JOIN _step_estimates AS estimate USING (step_no) LEFT JOIN _drafting_steps USING (step_no)
    ),
    paced AS (
        SELECT
            *,
            ((busy_ns - surprise_ns) / period_ratio)::BIGINT AS steady_ns,
            (steady_ns / peer_ratio)::BIGINT AS sound_ns,
            (sound_ns * cliff_share)::BIGINT AS cliff_ns,
            (if(surprise_ns > 0, usual_base_ns, base_ns / period_ratio) / peer_ratio)::BIGINT AS sound_base_ns
        FROM judged
    ),
    split AS (
        SELECT *, if(prompt_seqs = 0, sound_ns - cliff_ns, greatest(least(sound_base_ns, sound_ns) - cliff_ns, 0))
            AS decode_ns
        FROM paced
    )
SELECT
    step_no,
    surprise_ns,
    busy_ns - surprise_ns - steady_ns AS slow_period_ns,
    steady_ns - sound_ns AS slow_instance_ns,
    cliff_ns,
    (decode_ns * rejected_share)::BIGINT AS rejected_ns,
    decode_ns - rejected_ns AS overhead_ns,
    sound_ns - cliff_ns - decode_ns AS work_ns,
    tolerated_ns
FROM split;
