-- What the methods fill, for the requests in `_context`. Each method also defines, with its name in front:
--   stalls                            a view, as the public one
--   blame                             a view, as the public one
--   harm(victims, since_ns, until_ns) what each prompt cost the requests in the table `victims`, in that time
--   waterfall(request_no)             as the public macro

-- `output_tokens` is the request's own word if it has one; `seen_tokens` counts those that the trace shows.
CREATE TEMP TABLE _requests AS
SELECT
    *,
    NULL::BIGINT AS seen_tokens,
    NULL::BOOLEAN AS lacks_tokens,
    NULL::BOOLEAN AS saw_first_token,
    NULL::BIGINT AS first_step_ns,
    NULL::BIGINT AS last_step_ns,
    NULL::BIGINT AS ttft_ns,
    NULL::DOUBLE AS tpot_ns,
    NULL::BIGINT AS worst_gap_ns,
    NULL::BIGINT AS e2e_ns,
    -- What the overlaps have in place of gaps: the longest that one prompt held it up, and its wait for the running step.
    NULL::BIGINT AS longest_stall_ns,
    NULL::BIGINT AS step_wait_ns
FROM _context LIMIT 0;

CREATE TEMP VIEW _selected AS FROM _requests SEMI JOIN _picked USING (request_no);

-- `gap_ns` is from the end of the step before. `base_ns` is what the step would have cost with no prompt in it.
CREATE TEMP TABLE _steps AS
SELECT
    *,
    NULL::BIGINT AS busy_start_ns,
    NULL::BIGINT AS busy_end_ns,
    NULL::BIGINT AS gap_ns,
    NULL::BIGINT AS base_ns,
    NULL::BIGINT AS predicted_ns,
    NULL::BIGINT AS decode_ns,
    NULL::BIGINT AS prompt_ns,
    NULL::BOOLEAN AS is_estimate
FROM _all_steps LIMIT 0;

-- `request_no` is null for a member whose request is not in the trace.
CREATE TEMP TABLE _stretches AS SELECT *, NULL::BIGINT AS request_no FROM _all_stretches LIMIT 0;

CREATE TEMP TABLE _prompt_shares (
    step_no BIGINT, request_no BIGINT, key BIGINT, kind VARCHAR, new_tokens BIGINT, context_tokens BIGINT,
    output_tokens BIGINT, share_ns BIGINT
);

-- Tokens that a request got in consecutive steps, one in each. `token_no`, `step_no`, `time_ns` and `gap_ns` are the first's.
-- A run of one step may have `extra_tokens` more, from accepted drafts.
CREATE TEMP TABLE _token_runs (
    request_no BIGINT, token_no BIGINT, num_tokens BIGINT, step_no BIGINT, time_ns BIGINT, gap_ns BIGINT, is_first BOOLEAN,
    extra_tokens BIGINT DEFAULT 0
);

-- The unit for "long", so that no rule holds a number of milliseconds.
CREATE TEMP TABLE _typical_steps (instance VARCHAR, typical_step_ns BIGINT);

CREATE TEMP TABLE _preemptions (
    request_no BIGINT, instance VARCHAR, span_id VARCHAR, step_id BIGINT, start_ns BIGINT, end_ns BIGINT, by_key BIGINT,
    discarded_tokens BIGINT
);

CREATE TEMP TABLE _ledger (request_no BIGINT, stage VARCHAR, phase VARCHAR, ns BIGINT, is_estimate BOOLEAN);
CREATE TEMP TABLE _queue_reasons (request_no BIGINT, reason VARCHAR, ns BIGINT);

-- Only the method for steps fills these two: see steps/timeline.sql and steps/states.sql.
CREATE TEMP TABLE _timeline (
    instance VARCHAR, start_ns BIGINT, length_ns BIGINT, step_no BIGINT, piece VARCHAR,
    busy_ns BIGINT, host_ns BIGINT, pause_ns BIGINT, unknown_ns BIGINT
);
CREATE TEMP TABLE _states (
    state_no BIGINT, request_no BIGINT, instance VARCHAR, stage VARCHAR, state VARCHAR, start_ns BIGINT, end_ns BIGINT,
    busy_start_ns BIGINT, busy_end_ns BIGINT, host_ns BIGINT, pause_ns BIGINT, unknown_ns BIGINT
);
