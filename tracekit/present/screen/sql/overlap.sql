-- With no steps, each stretch of time in which the same prompts ran stands in for one. Its number is negative.
-- A source may also record batches, which can be shown and clicked, though no phase is booked from them.

CREATE OR REPLACE TEMP VIEW _overlap_shown_states AS
SELECT
    request_no, instance, if(state = 'running_step', 'queue', state) AS state, start_ns, end_ns, confirmed,
    state = 'running_step' AS is_estimate
FROM _overlap_shares;

CREATE OR REPLACE TEMP VIEW _overlap_shown_steps AS
SELECT
    -piece_no - 1 AS step_no, instance, (busy_start_ns - offset_ns)::BIGINT AS start_ns,
    (busy_end_ns - offset_ns)::BIGINT AS end_ns, sum(share_ns)::BIGINT AS prompt_ns, true AS is_estimate
FROM _piece_shares JOIN _offsets USING (instance) GROUP BY ALL
UNION ALL BY NAME
SELECT step_no, instance, step_id, start_ns, end_ns, prompt_ns, prompt_tokens, decode_seqs, is_estimate, true AS is_batch
FROM _steps SEMI JOIN _offsets USING (instance);

CREATE OR REPLACE TEMP VIEW _overlap_shown_shares AS
SELECT -piece_no - 1 AS step_no, request_no, kind, share_ns::BIGINT AS share_ns FROM _piece_shares
UNION ALL BY NAME
SELECT first_step_no AS step_no, request_no, kind, new_tokens FROM _stretches SEMI JOIN _offsets USING (instance)
WHERE kind != 'decode';
