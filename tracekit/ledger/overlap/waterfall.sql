-- One request's ledger laid out in time. Within a piece, the prompt's part is drawn first.

CREATE TEMP MACRO _overlap_waterfall(wanted_no) AS TABLE
WITH
    states AS (FROM _overlap_shares JOIN _offsets USING (instance) WHERE request_no = wanted_no),
    marked AS (
        SELECT
            window_no,
            greatest(share.busy_start_ns, states.busy_start_ns) AS from_ns,
            least(share.busy_end_ns, states.busy_end_ns) AS to_ns,
            sum(share_ns * confirmed / share.length_ns) AS share
        FROM states JOIN _piece_shares AS share
            ON share.busy_start_ns < states.busy_end_ns AND share.busy_end_ns > states.busy_start_ns
        WHERE state = 'streaming' AND share.request_no != wanted_no OR state = 'prefilling' AND share.request_no = wanted_no
        GROUP BY ALL
    ),
    edges AS (
        SELECT window_no, from_ns AS at_ns, true AS is_prompt FROM marked WHERE floor(share * (to_ns - from_ns)) > 0
        UNION ALL SELECT window_no, from_ns + floor(least(share, 1) * (to_ns - from_ns))::BIGINT, false FROM marked
        UNION ALL SELECT window_no, busy_start_ns, false FROM states
    ),
    segments AS (
        SELECT
            CASE state
                WHEN 'prefilling' THEN if(is_prompt, 'prefill', 'prefill_wait')
                WHEN 'streaming' THEN if(is_prompt, 'interference', 'decode')
                WHEN 'running_step' THEN 'queue'
                ELSE state
            END AS phase,
            (at_ns - offset_ns)::BIGINT AS from_ns,
            (lead(at_ns, 1, busy_end_ns) OVER (PARTITION BY window_no ORDER BY at_ns, is_prompt) - offset_ns)::BIGINT AS to_ns,
            state IN ('prefilling', 'streaming', 'running_step') AS is_estimate
        FROM edges JOIN states USING (window_no)
    )
SELECT phase, from_ns AS start_ns, to_ns AS end_ns, NULL::BIGINT AS step_no, is_estimate FROM segments WHERE to_ns > from_ns;
