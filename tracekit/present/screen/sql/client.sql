-- Each prompt that froze streams stands in for a step. Its number is below those of overlap.sql.

CREATE OR REPLACE TEMP VIEW _client_shown_states AS
SELECT request_no, instance, phase AS state, piece.start_ns, piece.end_ns, 1.0::DOUBLE AS confirmed, is_estimate
FROM _client_pieces AS piece JOIN _requests USING (request_no);

CREATE OR REPLACE TEMP VIEW _client_shown_steps AS
SELECT
    -culprit_no - 1_000_000_000 AS step_no, instance, until_ns AS end_ns, true AS is_estimate,
    greatest(since_ns, lag(until_ns) OVER (PARTITION BY instance ORDER BY until_ns)) AS start_ns,
    end_ns - start_ns AS prompt_ns
FROM _client_prompt_runs;

CREATE OR REPLACE TEMP VIEW _client_shown_shares AS
SELECT step_no, -step_no - 1_000_000_000 AS request_no, 'prefill' AS kind, prompt_ns AS share_ns FROM _client_shown_steps;
