-- With no steps, each stretch of time in which the same prompts ran stands in for one. Its number is negative.

CREATE OR REPLACE TEMP VIEW _overlap_shown_states AS
SELECT
    request_no, instance, if(state = 'running_step', 'queue', state) AS state, start_ns, end_ns, confirmed,
    state = 'running_step' AS is_estimate
FROM _overlap_shares;

CREATE OR REPLACE TEMP VIEW _overlap_shown_steps AS
SELECT
    -piece_no - 1 AS step_no, instance, (busy_start_ns - offset_ns)::BIGINT AS start_ns,
    (busy_end_ns - offset_ns)::BIGINT AS end_ns, sum(share_ns)::BIGINT AS prompt_ns, true AS is_estimate
FROM _piece_shares JOIN _offsets USING (instance) GROUP BY ALL;

CREATE OR REPLACE TEMP VIEW _overlap_shown_shares AS
SELECT -piece_no - 1 AS step_no, request_no, kind, share_ns::BIGINT AS share_ns FROM _piece_shares;
