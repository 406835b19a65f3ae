-- What a client saw directly, and the tables that inference.py fills from it.

CREATE TEMP TABLE _client_requests AS
SELECT request.*, timing.* EXCLUDE span_id, start_ns + send_delay_ns AS sent_ns
FROM _requests AS request JOIN _client_timings AS timing USING (span_id) WHERE method = 'client';

-- Its tokens all arrived in a sliver of the time that it took. Null if it had too few to tell.
CREATE TEMP MACRO _is_buffered(first_token_ns, last_token_ns, e2e_ns, tokens) AS
    if(tokens >= 4, last_token_ns - first_token_ns < 0.002 * e2e_ns, NULL);

-- A typical gap stands in for a decode step. Tokens that arrived together, or all but, say nothing of the pace.
INSERT INTO _typical_steps
SELECT instance, coalesce(
    median(gap_ns) FILTER (gap_ns > least(tpot_ns / 20, 1e6) AND buffered_ns = 0),
    median(tpot_ns + buffered_ns / greatest(output_tokens - 1, 1)),
    min(ttft_ns),
    0
)::BIGINT
FROM _client_requests LEFT JOIN _timed_tokens USING (request_no)
GROUP BY instance;

-- A stream's gaps, and the wait that it was in if it broke off, which lasted at least that long.
CREATE TEMP VIEW _client_gaps AS
SELECT request_no, time_ns, gap_ns, true AS has_token FROM _timed_tokens
UNION ALL
SELECT request_no, end_ns, end_ns - last_token_ns, false FROM _client_requests WHERE status != 'ok';

-- The part of each beyond what a stream tolerates.
CREATE TEMP TABLE _client_freezes AS
SELECT
    request_no, instance, time_ns, gap_ns, has_token,
    gap_ns - typical_step_ns - _tolerated_prompt_ns(typical_step_ns) AS stall_ns
FROM _client_gaps JOIN _client_requests USING (request_no) JOIN _typical_steps USING (instance)
WHERE stall_ns > 0;

-- The fields of `SlotLimit`, and when a slot came free for each request that had to wait for one.
CREATE TEMP TABLE _client_limits (
    instance VARCHAR, slots BIGINT, full_share DOUBLE, strays BIGINT, needed_share DOUBLE, is_passing BOOLEAN
);
CREATE TEMP TABLE _client_handovers (request_no BIGINT, freed_ns BIGINT);

-- Each prompt's part in the freeze that ended at `time_ns`.
CREATE TEMP TABLE _client_stall_parts (victim_no BIGINT, time_ns BIGINT, culprit_no BIGINT, ns BIGINT);
