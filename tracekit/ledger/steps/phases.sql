-- Books every nanosecond of every request to one phase. See docs/ledger.md.

-- For each interval in which a request was admitted, the parts of its own steps that were its own.
-- A stretch's decode time is the difference of two readings of a running total, however many steps it has.
CREATE TEMP TABLE _own_time AS
WITH
    inside AS (
        SELECT
            state_no, request_no, key, kind, first_step_no,
            greatest(state.busy_start_ns, stretch.busy_start_ns) AS busy_start_ns,
            least(state.busy_end_ns, stretch.busy_end_ns) AS busy_end_ns
        FROM _own_stretches AS stretch JOIN _states AS state USING (request_no)
        WHERE state IN ('prefilling', 'streaming')
            AND stretch.busy_start_ns < state.busy_end_ns AND stretch.busy_end_ns > state.busy_start_ns
    ),
    -- In a pipeline, a stream is on its way through the stages while other batches leave the last.
    piped AS (FROM _states SEMI JOIN _pipelines USING (instance) WHERE state = 'streaming'),
    decoding AS (
        SELECT state_no AS window_no, busy_start_ns, busy_end_ns FROM inside ANTI JOIN piped USING (state_no)
        WHERE kind = 'decode'
        UNION ALL SELECT state_no, busy_start_ns, busy_end_ns FROM piped
    ),
    step_parts AS (
        SELECT is_marker AS label, busy_start_ns, busy_end_ns, ns
        FROM _steps, (VALUES (false, decode_ns), (true, if(is_estimate, busy_ns, 0))) AS part(is_marker, ns)
    ),
    parts AS (
        SELECT window_no AS state_no, 0 AS prefill_ns, if(label, 0, ns) AS decode_ns, label AND ns > 0 AS is_estimate
        FROM _accrued('decoding', 'step_parts')
        UNION ALL
        SELECT
            state_no, if(inside.kind = 'prefill', _prorate(share_ns, inside.busy_end_ns - inside.busy_start_ns, busy_ns), 0), 0,
            is_estimate
        FROM inside JOIN _prompt_shares AS share ON share.step_no = first_step_no AND share.key = inside.key
        JOIN _steps USING (step_no)
    )
SELECT state_no, sum(prefill_ns) AS prefill_ns, sum(decode_ns) AS decode_ns, bool_or(is_estimate) AS is_estimate
FROM parts
GROUP BY state_no;

INSERT INTO _ledger
WITH
    admitted AS (
        SELECT
            state.*,
            coalesce(prefill_ns, 0) AS prefill_ns,
            coalesce(decode_ns, 0) AS decode_ns,
            coalesce(is_estimate, false) AS is_estimate,
            CASE state WHEN 'prefilling' THEN 'prefill_wait' WHEN 'streaming' THEN 'interference' ELSE 'recompute' END
                AS rest_phase
        FROM _states AS state LEFT JOIN _own_time USING (state_no)
        WHERE state IN ('prefilling', 'streaming', 'recomputing')
    ),
    entries AS (
        -- vLLM does not say when a request reached it, so its plug-in has to estimate where the queue begins.
        SELECT request_no, stage, state AS phase, end_ns - start_ns AS ns,
            engine = 'vllm' AND state IN ('frontend', 'queue') AS is_estimate
        FROM _states ANTI JOIN admitted USING (state_no) JOIN _instances USING (instance)
        UNION ALL SELECT request_no, stage, 'host', host_ns, false FROM admitted
        UNION ALL SELECT request_no, stage, 'unexplained', unknown_ns, false FROM admitted
        UNION ALL SELECT request_no, stage, 'prefill', prefill_ns, is_estimate FROM admitted
        UNION ALL SELECT request_no, stage, 'decode', decode_ns, is_estimate FROM admitted
        UNION ALL
        SELECT request_no, stage, rest_phase, busy_end_ns - busy_start_ns - prefill_ns - decode_ns, is_estimate
        FROM admitted
    )
SELECT request_no, stage, phase, sum(ns)::BIGINT AS ns, bool_or(is_estimate) OR (SELECT bool_or(is_predicted) FROM _instances) AS is_estimate
FROM entries
WHERE ns != 0
GROUP BY request_no, stage, phase;

-- Each wait in the queue, cut where the step that was running when it began comes to an end.
CREATE TEMP TABLE _queue_waits AS
SELECT
    state.*,
    if(state.start_ns < step.end_ns, least(step.busy_end_ns, state.busy_end_ns), state.busy_start_ns)
        AS passed_over_from_ns
FROM _states AS state
ASOF LEFT JOIN _steps AS step ON state.instance = step.instance AND state.start_ns > step.start_ns
WHERE state = 'queue';

INSERT INTO _queue_reasons
WITH
    windows AS (
        SELECT state_no AS window_no, passed_over_from_ns AS busy_start_ns, busy_end_ns FROM _queue_waits
    ),
    -- A step that left it waiting for no reason was scheduled before the engine saw it.
    amounts AS (
        SELECT
            if(wait_reason = 'none', 'running_step', coalesce(wait_reason, 'unknown')) AS label,
            busy_start_ns,
            busy_end_ns,
            busy_ns AS ns
        FROM _steps
    ),
    entries AS (
        SELECT window_no AS state_no, label AS reason, ns FROM _accrued('windows', 'amounts')
        UNION ALL SELECT state_no, 'running_step', passed_over_from_ns - busy_start_ns FROM _queue_waits
        UNION ALL SELECT state_no, 'host', host_ns FROM _queue_waits
        UNION ALL SELECT state_no, 'unknown', unknown_ns FROM _queue_waits
    )
SELECT request_no, reason, sum(ns)::BIGINT AS ns
FROM entries JOIN _queue_waits USING (state_no)
WHERE ns != 0
GROUP BY request_no, reason;
