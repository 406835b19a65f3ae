-- Books every nanosecond of every request to one phase. See docs/ledger.md.

-- For each interval in which a request was admitted, the parts of its own steps that were its own.
CREATE TABLE _own_time AS
WITH own_steps AS (
    SELECT
        state_no,
        member.kind,
        is_estimate,
        busy_ns,
        if(member.kind = 'decode', decode_ns, share_ns) AS own_ns,
        least(state.busy_end_ns, step.busy_end_ns) - greatest(state.busy_start_ns, step.busy_start_ns) AS inside_ns
    FROM _members AS member
    JOIN _steps AS step USING (step_no)
    JOIN _states AS state USING (request_no)
    LEFT JOIN _prompt_shares USING (step_no, key)
    WHERE state IN ('prefilling', 'streaming')
        AND step.busy_start_ns < state.busy_end_ns AND step.busy_end_ns > state.busy_start_ns
)
SELECT
    state_no,
    sum(_prorate(own_ns, inside_ns, busy_ns)) FILTER (kind = 'prefill') AS prefill_ns,
    sum(_prorate(own_ns, inside_ns, busy_ns)) FILTER (kind = 'decode') AS decode_ns,
    bool_or(is_estimate) AS is_estimate
FROM own_steps
GROUP BY state_no;

CREATE TABLE _ledger AS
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
CREATE TABLE _queue_waits AS
SELECT
    state.*,
    if(state.start_ns < step.end_ns, least(step.busy_end_ns, state.busy_end_ns), state.busy_start_ns)
        AS passed_over_from_ns
FROM _states AS state
ASOF LEFT JOIN _steps AS step ON state.instance = step.instance AND state.start_ns > step.start_ns
WHERE state = 'queue';

CREATE TABLE _queue_reasons AS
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
        SELECT window_no AS state_no, label AS reason, ns FROM _accrued(windows, amounts)
        UNION ALL SELECT state_no, 'running_step', passed_over_from_ns - busy_start_ns FROM _queue_waits
        UNION ALL SELECT state_no, 'host', host_ns FROM _queue_waits
        UNION ALL SELECT state_no, 'unknown', unknown_ns FROM _queue_waits
    )
SELECT request_no, reason, sum(ns)::BIGINT AS ns
FROM entries JOIN _queue_waits USING (state_no)
WHERE ns != 0
GROUP BY request_no, reason;

-- A phase that the source cannot see is null, not zero. Its time is in a phase that `may_hide` it.
CREATE TABLE _phases AS
SELECT unnest(names) AS phase, generate_subscripts(names, 1) AS position, true AS is_seen, []::VARCHAR[] AS may_hide
FROM (SELECT [
    'frontend', 'queue', 'prefill', 'prefill_wait', 'decode', 'interference',
    'preempted', 'recompute', 'kv_transfer', 'host', 'delivery', 'unexplained'
] AS names);
