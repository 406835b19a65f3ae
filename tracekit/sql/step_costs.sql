-- What each step's time was spent on, in the terms that the diagnosis needs. See docs/diagnosis.md.
--   busy_ns = overhead_ns + surprise_ns + recompute_ns + avoidable_ns + fresh_ns

-- The yardstick for "long", so that no rule holds a number of milliseconds.
CREATE TABLE _yardsticks AS
SELECT
    instance,
    coalesce(median(base_ns) FILTER (decode_seqs > 0), nullif(median(base_ns), 0), min(busy_ns))::BIGINT
        AS typical_step_ns,
    coalesce(median(prompt_pairs) FILTER (prompt_seqs > 0), 0) AS typical_prompt_pairs
FROM _steps
WHERE decode_seqs + prompt_seqs > 0
GROUP BY instance;

-- Streams are expected to put up with this much prompt work between two tokens.
CREATE MACRO _tolerated_prompt_ns(decode_step_ns) AS 4 * decode_step_ns;

CREATE TABLE _step_overheads AS
SELECT
    step_no,
    -- A step far slower than its like is not its prompts' fault. One with unusual work has no like.
    if(
        busy_ns > 2 * predicted_ns AND prompt_pairs <= 4 * typical_prompt_pairs AND decode_seqs + prompt_seqs > 0,
        busy_ns - predicted_ns, 0
    ) AS surprise_ns,
    if(prompt_seqs = 0, busy_ns - surprise_ns, base_ns) AS overhead_ns,
    busy_ns - surprise_ns - overhead_ns AS work_ns,
    _tolerated_prompt_ns(greatest(base_ns, typical_step_ns)) AS tolerated_ns
FROM _steps JOIN _yardsticks USING (instance);

-- Each prompt's work in each step: repeated after preemption, avoidable by reuse, or fresh.
CREATE TABLE _prompt_costs AS
WITH
    prompts AS (
        SELECT
            request_no,
            greatest(input_tokens - coalesce(cached_tokens, 0), 1) AS computed_tokens,
            least(greatest(coalesce(lost_tokens, 0), 0), computed_tokens) AS avoidable_tokens,
            computed_tokens >= 4 * median(computed_tokens) OVER () AS is_outsized
        FROM _requests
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

CREATE TABLE _step_costs AS
WITH
    totals AS (
        SELECT
            step_no,
            coalesce(sum(recompute_ns), 0)::BIGINT AS recompute_ns,
            coalesce(sum(avoidable_ns), 0)::BIGINT AS avoidable_ns,
            coalesce(sum(fresh_ns), 0)::BIGINT AS fresh_ns,
            coalesce(bool_or(is_cut_short), false) AS cuts_prompt,
            coalesce(bool_or(is_outsized), false) AS has_outsized_prompt
        FROM _steps LEFT JOIN _prompt_costs USING (step_no)
        GROUP BY step_no
    ),
    -- Steps that skip the streams one after another add up to one gap between tokens.
    gaps AS (
        SELECT
            *,
            decode_seqs = 0 AND coalesce(streaming_ns, 0) > 0 AS skips_streams,
            sum((NOT skips_streams)::INT) OVER (ORDER BY step_no) AS gap_no
        FROM _steps JOIN _step_overheads USING (step_no) JOIN totals USING (step_no)
        LEFT JOIN _step_audience USING (step_no)
    ),
    skipping AS (
        SELECT step_no, sum(fresh_ns) OVER (PARTITION BY gap_no ORDER BY step_no) AS gap_fresh_ns
        FROM gaps WHERE skips_streams
    )
SELECT
    * EXCLUDE (gap_no, gap_fresh_ns),
    -- The part of `fresh_ns` beyond what streams tolerate.
    least(fresh_ns, greatest(coalesce(gap_fresh_ns, fresh_ns) - tolerated_ns, 0))::BIGINT AS stall_ns,
    -- The budget stopped it while its fixed cost still outweighed its prompt work.
    (cuts_prompt OR wait_reason = 'token_budget') AND overhead_ns > work_ns AS is_starved
FROM gaps LEFT JOIN skipping USING (step_no);
