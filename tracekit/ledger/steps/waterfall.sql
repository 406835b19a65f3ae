-- One request's ledger laid out in time. Within a step, its own part is drawn first.

CREATE TEMP MACRO _steps_waterfall(wanted_no) AS TABLE
WITH
    own_states AS (FROM _states WHERE request_no = wanted_no),
    admitted AS (FROM own_states WHERE state IN ('prefilling', 'streaming', 'recomputing')),
    own_steps AS (
        SELECT step_no, is_estimate, busy_ns, member.kind, if(member.kind = 'decode', decode_ns, share_ns) AS own_ns
        FROM (
            SELECT kind, unnest(range(first_step_no, last_step_no + 1)) AS step_no FROM _own_stretches
            WHERE request_no = wanted_no AND kind != 'recompute'
                AND NOT (kind = 'decode' AND instance IN (SELECT instance FROM _pipelines))
            UNION
            SELECT 'decode', step_no FROM admitted AS stream SEMI JOIN _pipelines USING (instance)
            JOIN _steps AS step ON step.busy_start_ns < stream.busy_end_ns AND step.busy_end_ns > stream.busy_start_ns
            WHERE state = 'streaming'
        ) AS member
        JOIN _steps USING (step_no)
        LEFT JOIN (SELECT step_no, share_ns FROM _prompt_shares WHERE request_no = wanted_no) USING (step_no)
    ),
    nearby AS (
        SELECT *, if(length_ns = 0, (SELECT max(end_ns) FROM admitted), start_ns + length_ns) AS end_ns
        FROM _timeline
        WHERE start_ns < (SELECT max(end_ns) FROM admitted) AND end_ns > (SELECT min(start_ns) FROM admitted)
    ),
    pieces AS (
        SELECT
            state,
            piece,
            kind,
            if(piece = 'unknown', NULL, step_no) AS step_no,
            greatest(nearby.start_ns, admitted.start_ns) AS from_ns,
            least(nearby.end_ns, admitted.end_ns) AS to_ns,
            from_ns + CASE
                WHEN piece = 'step' AND state != 'recomputing' AND kind IS NOT NULL
                    THEN _prorate(own_ns, to_ns - from_ns, own_steps.busy_ns)
                ELSE 0
            END AS own_until_ns,
            coalesce(is_estimate AND piece = 'step', false) AS is_estimate
        FROM nearby JOIN admitted USING (instance) LEFT JOIN own_steps USING (step_no)
        WHERE nearby.start_ns < admitted.end_ns AND nearby.end_ns > admitted.start_ns
    ),
    -- A wait points at the step that evicted it, or else at the longest that it waited out.
    waited_out AS (
        SELECT state_no, if(state = 'preempted', min(step_no), arg_max(step_no, busy_ns)) AS step_no
        FROM own_states AS wait
        JOIN _steps AS step ON step.busy_start_ns < wait.busy_end_ns AND step.busy_end_ns > wait.busy_start_ns
        WHERE state IN ('queue', 'preempted')
        GROUP BY state_no, state
    ),
    segments AS (
        SELECT state AS phase, start_ns, end_ns, step_no, false AS is_estimate
        FROM own_states ANTI JOIN admitted USING (state_no) LEFT JOIN waited_out USING (state_no)
        UNION ALL
        SELECT kind, from_ns, own_until_ns, step_no, is_estimate FROM pieces
        UNION ALL
        SELECT
            CASE
                WHEN piece = 'unknown' THEN 'unexplained'
                WHEN piece != 'step' THEN 'host'
                WHEN state = 'prefilling' THEN 'prefill_wait'
                WHEN state = 'streaming' THEN 'interference'
                ELSE 'recompute'
            END,
            own_until_ns, to_ns, step_no, is_estimate
        FROM pieces
    )
FROM segments WHERE end_ns > start_ns;
