-- Gives each nanosecond of a request to the root cause that it would count toward, and says whether
-- it is in excess of the baseline. A request's own work is what remains. See docs/diagnosis.md.

-- What a step means to a request, by how the request met it.
CREATE VIEW _step_effects AS
WITH step AS (
    SELECT
        *,
        -- Waiting for a slot or the budget, it matters only that some prompt was unusually long.
        if(has_outsized_prompt, stall_ns, 0) AS blocking_ns,
        wait_reason IS DISTINCT FROM 'kv_blocks' AS has_blocks,
        wait_reason = 'token_budget' AND (is_starved OR has_outsized_prompt AND cuts_prompt) AS is_behind_chunks
    FROM _step_costs
)
SELECT audience, {'cause': cause, 'detail': detail, 'is_excess': is_excess} AS label, busy_start_ns, busy_end_ns, ns
FROM step, (VALUES
    ('sharing', 'kv_pressure', 'others_recompute', true, recompute_ns),
    ('sharing', 'prefix_cache_miss', 'prefill', true, avoidable_ns),
    ('sharing', 'unknown', 'slow_step', true, surprise_ns),
    ('sharing', 'prefill_interference', 'prompt', true, stall_ns),
    ('sharing', 'prefill_interference', 'prompt', false, fresh_ns - stall_ns + if(skips_streams, overhead_ns, 0)),
    ('passed_over', 'kv_pressure', 'admission', true, if(has_blocks, 0, busy_ns)),
    ('passed_over', 'kv_pressure', 'others_recompute', true, if(has_blocks, recompute_ns, 0)),
    ('passed_over', 'prefix_cache_miss', 'prefill', true, if(has_blocks, avoidable_ns, 0)),
    ('passed_over', 'unknown', 'slow_step', true, if(has_blocks, surprise_ns, 0)),
    ('passed_over', 'prefill_interference', 'prompt', true, if(has_blocks, blocking_ns, 0)),
    (
        'passed_over',
        CASE WHEN wait_reason IS NULL THEN 'unknown' WHEN is_behind_chunks THEN 'small_token_budget' ELSE 'queueing' END,
        CASE
            WHEN is_behind_chunks THEN if(is_starved, 'behind_rounds', 'behind_long_prompt')
            ELSE coalesce(wait_reason, 'queue')
        END,
        true,
        if(has_blocks AND wait_reason IS DISTINCT FROM 'none', overhead_ns + fresh_ns - blocking_ns, 0)
    )
) AS effect(audience, cause, detail, is_excess, ns)
WHERE ns > 0;

CREATE TABLE _step_delays AS
WITH
    sharing_effects AS (FROM _step_effects WHERE audience = 'sharing'),
    passing_effects AS (FROM _step_effects WHERE audience = 'passed_over'),
    sharing AS (
        SELECT state_no AS window_no, busy_start_ns, busy_end_ns FROM _states WHERE state IN ('prefilling', 'streaming')
        UNION ALL SELECT state_no, busy_start_ns, passed_over_from_ns FROM _queue_waits
    ),
    passed_over AS (
        SELECT state_no AS window_no, passed_over_from_ns AS busy_start_ns, busy_end_ns FROM _queue_waits
    ),
    accrued AS (FROM _accrued(sharing, sharing_effects) UNION ALL FROM _accrued(passed_over, passing_effects)),
    own_chunks AS (
        SELECT
            own.request_no,
            own.is_cut_short,
            own.fresh_ns,
            _prorate(stall_ns, own.fresh_ns, greatest(step.fresh_ns, 1)) AS own_stall_ns,
            overhead_ns,
            skips_streams,
            is_starved
        FROM _prompt_costs AS own JOIN _step_costs AS step USING (step_no)
        WHERE kind = 'prefill' AND request_no IS NOT NULL
    )
SELECT request_no, stage, label.cause, label.detail, label.is_excess, ns
FROM accrued JOIN _states ON state_no = window_no
UNION ALL
SELECT request_no, 'ttft', effect.*
FROM own_chunks, (VALUES
    -- A prompt does not interfere with itself.
    ('prefill_interference', 'prompt', true, -own_stall_ns),
    ('prefill_interference', 'prompt', false, own_stall_ns - fresh_ns - if(skips_streams, overhead_ns, 0)),
    ('small_token_budget', 'rounds', is_starved, if(is_cut_short, overhead_ns, 0))
) AS effect(cause, detail, is_excess, ns);

-- Time that is a delay by its very state. `allowed_ns` of it is ordinary.
CREATE TABLE _state_delays AS
WITH
    totals AS (
        SELECT
            request_no,
            stage,
            state,
            sum(end_ns - start_ns) AS length_ns,
            sum(busy_end_ns - busy_start_ns) AS busy_ns,
            sum(host_ns) AS host_ns,
            sum(pause_ns) AS pause_ns,
            sum(unknown_ns) AS unknown_ns,
            max(typical_step_ns) AS step_ns
        FROM _states LEFT JOIN _yardsticks USING (instance)
        GROUP BY request_no, stage, state
    ),
    transfers AS (
        SELECT
            request_no,
            sum(transfer_wait_ns) AS room_ns,
            max(transfer_wait_reason) AS room_reason,
            max(typical_step_ns) AS receiver_step_ns
        FROM _child_spans LEFT JOIN _yardsticks AS receiver ON receiver.instance = to_instance
        WHERE name = 'kv_transfer'
        GROUP BY ALL
    ),
    facts AS (
        SELECT
            totals.*,
            state IN ('queue', 'prefilling', 'streaming', 'recomputing') AS is_in_engine,
            least(greatest(coalesce(room_ns, 0), 0), length_ns) AS room_ns,
            coalesce(room_reason, 'kv_blocks') AS room_reason,
            -- A copy holds up a stream, and a prefill worker's step can be many times a stream's.
            coalesce(receiver_step_ns, step_ns) AS ordinary_copy_ns,
            -- The steps that are missing were due anyway, for the tokens that are missing.
            if(status = 'unfinished' OR stage = 'ttft' AND NOT coalesce(saw_first_token, false), NULL,
                2 * step_ns * (1 + greatest(output_tokens - coalesce(seen_tokens, 0), 0))) AS missing_steps_ns
        FROM totals JOIN _requests USING (request_no) LEFT JOIN transfers USING (request_no)
    ),
    effects AS (
        SELECT request_no, stage, effect.*
        FROM facts, (VALUES
            ('kv_pressure', 'preempted', state = 'preempted', length_ns, 0),
            ('kv_pressure', 'recompute', state = 'recomputing', busy_ns, 0),
            ('kv_pressure', 'transfer_room', state = 'kv_transfer' AND room_reason = 'kv_blocks', room_ns, 0),
            ('queueing', 'max_seqs', state = 'kv_transfer' AND room_reason = 'max_seqs', room_ns, 0),
            -- With nothing in its way, it waited only for the decode worker's running step.
            ('kv_transfer', 'copy', state = 'kv_transfer' AND room_reason = 'none', room_ns, room_ns),
            ('kv_transfer', 'copy', state = 'kv_transfer', length_ns - room_ns, ordinary_copy_ns),
            ('host_stall', 'host', is_in_engine, host_ns, busy_ns // 10 + coalesce(step_ns // 10, 0)),
            -- A collection stops the frontend's thread along with the engine's.
            ('host_stall', 'host', state IN ('frontend', 'delivery'), pause_ns, 0),
            ('frontend', state, state IN ('frontend', 'delivery'), length_ns - pause_ns, step_ns),
            ('unknown', 'queue', state = 'queue', unknown_ns, 2 * step_ns),
            ('unknown', 'missing', is_in_engine AND state != 'queue', unknown_ns, missing_steps_ns),
            ('unknown', 'missing', state = 'unexplained', length_ns, missing_steps_ns)
        ) AS effect(cause, detail, applies, ns, allowed_ns)
        WHERE applies AND ns > 0
    )
SELECT request_no, stage, cause, detail, part.*
FROM effects, (VALUES
    (true, greatest(ns - coalesce(allowed_ns, ns), 0)),
    (false, least(ns, coalesce(allowed_ns, ns)))
) AS part(is_excess, ns);

-- While a backlog lasts, time that the engine lost before a request arrived still delays it by as much.
-- That part of its queueing goes back to whatever lost the time.
CREATE TABLE _inherited_delays AS
WITH
    edges AS (
        SELECT *, start_ns > max(end_ns) OVER (
            PARTITION BY instance ORDER BY start_ns, state_no ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS opens_backlog
        FROM _queue_waits
    ),
    backlogs AS (
        SELECT *, count(*) FILTER (opens_backlog) OVER (PARTITION BY instance ORDER BY start_ns, state_no) AS backlog_no
        FROM edges
    ),
    lead_ups AS (
        SELECT
            state_no AS window_no,
            instance,
            min(backlogs.start_ns) OVER (PARTITION BY instance, backlog_no) AS start_ns,
            backlogs.start_ns AS end_ns
        FROM backlogs
    ),
    windows AS (FROM _on_clocks(lead_ups)),
    wasted AS (
        FROM _step_effects
        WHERE audience = 'passed_over' AND label.cause IN ('prefix_cache_miss', 'prefill_interference', 'unknown')
    ),
    losses AS (
        SELECT window_no, label.cause, label.detail, ns FROM _accrued(windows, wasted)
        UNION ALL
        SELECT window_no, 'host_stall', 'host', host_ns - (busy_end_ns - busy_start_ns) // 10 FROM windows
    ),
    lost AS (
        SELECT
            request_no, stage, cause, detail,
            sum(ns) AS ns, sum(sum(ns)) OVER (PARTITION BY request_no, stage) AS all_ns
        FROM losses JOIN _states ON state_no = window_no WHERE ns > 0 GROUP BY request_no, stage, cause, detail
    ),
    queueing AS (
        SELECT
            request_no, stage, detail AS reason,
            sum(ns) AS queued_ns, sum(sum(ns)) OVER (PARTITION BY request_no, stage) AS all_queued_ns
        FROM _step_delays WHERE cause = 'queueing' GROUP BY request_no, stage, detail
    ),
    moved AS (
        SELECT *, _prorate(queued_ns, ns, greatest(all_ns, all_queued_ns)) AS moved_ns
        FROM lost JOIN queueing USING (request_no, stage)
    )
SELECT request_no, stage, cause, detail, true AS is_excess, moved_ns AS ns FROM moved
UNION ALL
SELECT request_no, stage, 'queueing', reason, true, -moved_ns FROM moved;

CREATE TABLE _engine_delays AS
WITH summed AS (
    SELECT request_no, stage, cause, detail, is_excess, greatest(sum(ns), 0) AS ns
    FROM (FROM _step_delays UNION ALL FROM _state_delays UNION ALL FROM _inherited_delays)
    GROUP BY ALL
)
SELECT
    request_no,
    stage,
    cause,
    detail,
    coalesce(sum(ns) FILTER (is_excess), 0)::BIGINT AS excess_ns,
    coalesce(sum(ns) FILTER (NOT is_excess), 0)::BIGINT AS ordinary_ns
FROM summed
WHERE ns > 0
GROUP BY ALL;
