-- Splits each step's busy time into its decode part and its members' shares of the prompt part.

CREATE TABLE _steps AS
SELECT
    work.*,
    step_id,
    span_id,
    num_waiting,
    wait_reason,
    kv_blocks_used,
    schedule_ns,
    device_ns,
    sample_ns,
    launch_ns,
    is_replayed,
    -- What the step would have cost with no prompt in it. For a step of prompts alone, its overhead.
    least(busy_ns, round(coalesce(
        step_ns + decode_seq_ns * decode_seqs + decode_context_ns * decode_context_tokens, 0
    )))::BIGINT AS base_ns,
    round(
        step_ns + decode_seq_ns * decode_seqs + decode_context_ns * decode_context_tokens
        + prompt_token_ns * prompt_tokens + prompt_pair_ns * prompt_pairs
    )::BIGINT AS predicted_ns,
    CASE WHEN prompt_seqs = 0 THEN busy_ns WHEN decode_seqs = 0 THEN 0 ELSE base_ns END AS decode_ns,
    busy_ns - decode_ns AS prompt_ns,
    prompt_seqs > 0 AND decode_seqs + prompt_seqs > 1 OR (SELECT bool_or(is_predicted) FROM _instances) AS is_estimate
FROM _step_work AS work
JOIN _step_spans USING (step_no, instance)
LEFT JOIN cost_models USING (instance)
ORDER BY step_no;

-- Shares are differences of a rounded running total, so they sum to the prompt part exactly.
CREATE TABLE _prompt_shares AS
WITH
    weighed AS (
        SELECT
            member.*,
            prompt_ns,
            -- The small constant leaves tokens as the measure when the fit found no cost for prompts.
            (coalesce(prompt_token_ns, 0) + 1e-6) * greatest(new_tokens, 1)
                + coalesce(prompt_pair_ns, 0) * new_tokens * (context_tokens + new_tokens / 2) AS work
        FROM _members AS member JOIN _steps USING (step_no) LEFT JOIN cost_models USING (instance)
        WHERE kind != 'decode'
    ),
    running AS (SELECT *, sum(work) OVER (PARTITION BY step_no ORDER BY key) AS work_so_far FROM weighed),
    rounded AS (
        SELECT *, round(prompt_ns * (work_so_far / max(work_so_far) OVER (PARTITION BY step_no)))::BIGINT AS ns_so_far
        FROM running
    )
SELECT
    step_no,
    request_no,
    key,
    kind,
    new_tokens,
    context_tokens,
    output_tokens,
    ns_so_far - lag(ns_so_far, 1, 0) OVER (PARTITION BY step_no ORDER BY key) AS share_ns
FROM rounded;
