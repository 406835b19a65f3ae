CREATE OR REPLACE TEMP VIEW _steps_shown_states AS
SELECT request_no, instance, state, start_ns, end_ns, 1.0::DOUBLE AS confirmed, false AS is_estimate, unknown_ns > 0 AS has_hole
FROM _states;

CREATE OR REPLACE TEMP VIEW _steps_shown_steps AS
SELECT
    step_no, instance, step_id, start_ns, end_ns, prompt_ns, prompt_tokens, decode_seqs, num_waiting, wait_reason,
    has_successor, is_estimate
FROM _steps;

CREATE OR REPLACE TEMP VIEW _steps_shown_shares AS
SELECT step_no, request_no, kind, new_tokens, share_ns FROM _prompt_shares;
