-- Gives each nanosecond that a request waited to a delay, and says whether it is in excess of what is ordinary.

-- What a step means to a request that shared it, or that it passed over. `reason` is '' but for a wait.
CREATE TEMP TABLE _step_effects AS
WITH
    -- Where the engine gives no reason that we know, a limit that the step had reached is the reason.
    reasoned AS (
        SELECT step.* REPLACE (CASE
            WHEN wait_reason IN ('max_seqs', 'token_budget', 'kv_blocks', 'policy') THEN wait_reason
            WHEN coalesce(wait_reason, 'none') = 'none' AND coalesce(num_waiting = 0, wait_reason = 'none') THEN 'none'
            WHEN decode_seqs + prompt_seqs >= max_seqs THEN 'max_seqs'
            WHEN wait_reason != 'none' THEN wait_reason
            WHEN decode_tokens + prompt_tokens >= token_budget THEN 'token_budget'
            WHEN _is_full_pool(kv_blocks_used, num_blocks) THEN 'kv_blocks'
            WHEN max_seqs IS NOT NULL THEN 'not_given'
        END AS wait_reason)
        FROM _step_costs AS step JOIN _instances USING (instance)
    ),
    step AS (
        SELECT
            *,
            -- Waiting for a slot or the budget, it matters only that some prompt was unusually long.
            if(has_outsized_prompt, stall_ns, 0) AS blocking_ns,
            CASE
                WHEN wait_reason IS NULL THEN 'unrecorded_queue'
                WHEN wait_reason = 'token_budget' AND is_starved THEN 'behind_rounds'
                WHEN wait_reason = 'token_budget' AND has_outsized_prompt AND cuts_prompt THEN 'behind_long_prompt'
                WHEN wait_reason IN ('max_seqs', 'token_budget', 'policy') THEN 'queue'
                WHEN wait_reason = 'kv_blocks' THEN 'no_blocks'
                ELSE 'held_back'
            END AS wait,
            -- Whatever else filled the step, a request that lacked blocks or was held back would have waited as long.
            wait NOT IN ('no_blocks', 'held_back') OR wait_reason = 'none' AS waits_its_turn
        FROM reasoned
    )
SELECT
    audience, delay, if(delay IN ('queue', 'held_back'), wait_reason, '') AS reason, is_excess, step_no, busy_start_ns,
    busy_end_ns, ns
FROM (
    SELECT step_no, wait_reason, busy_start_ns, busy_end_ns, effect.*
    FROM step, (VALUES
        ('sharing', 'others_prompts', true, stall_ns),
        ('sharing', 'others_prompts', false, fresh_ns - stall_ns + if(skips_streams, overhead_ns, 0)),
        ('passed_over', 'others_prompts', true, if(waits_its_turn, blocking_ns, 0)),
        ('passed_over', wait, true, CASE
            WHEN NOT waits_its_turn THEN busy_ns WHEN wait_reason = 'none' THEN 0 ELSE overhead_ns + fresh_ns - blocking_ns
        END)
    ) AS effect(audience, delay, is_excess, ns)
    UNION ALL
    SELECT
        step_no, wait_reason, busy_start_ns, busy_end_ns, unnest(if(waits_its_turn, ['sharing', 'passed_over'], ['sharing'])),
        delay, true, ns
    FROM (FROM step WHERE overhead_ns + fresh_ns < busy_ns), (VALUES
        ('others_recompute', recompute_ns),
        ('avoidable_prefill', avoidable_ns),
        ('slow_step', surprise_ns),
        ('slow_period', slow_period_ns),
        ('slow_instance', slow_instance_ns),
        ('past_cliff', cliff_ns),
        ('rejected_drafts', rejected_ns)
    ) AS waste(delay, ns)
    WHERE ns > 0
)
WHERE ns > 0;

-- Numbers sort faster than names.
CREATE TEMP TABLE _effect_labels AS
SELECT row_number() OVER ()::INT AS label, * FROM (SELECT DISTINCT audience, delay, reason, is_excess FROM _step_effects);

CREATE TEMP VIEW _labelled_effects AS FROM _step_effects JOIN _effect_labels USING (audience, delay, reason, is_excess);

CREATE TEMP TABLE _step_delays AS
WITH
    sharing_effects AS (FROM _labelled_effects WHERE audience = 'sharing'),
    passing_effects AS (FROM _labelled_effects WHERE audience = 'passed_over'),
    sharing AS (
        SELECT state_no AS window_no, busy_start_ns, busy_end_ns FROM _states WHERE state IN ('prefilling', 'streaming')
        UNION ALL SELECT state_no, busy_start_ns, passed_over_from_ns FROM _queue_waits
    ),
    passed_over AS (
        SELECT state_no AS window_no, passed_over_from_ns AS busy_start_ns, busy_end_ns FROM _queue_waits
    ),
    accrued AS (FROM _accrued('sharing', 'sharing_effects') UNION ALL FROM _accrued('passed_over', 'passing_effects')),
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
SELECT request_no, stage, delay, reason, is_excess, ns
FROM accrued JOIN _effect_labels USING (label) JOIN _states ON state_no = window_no
WHERE ns != 0
UNION ALL
SELECT request_no, 'ttft', delay, '', is_excess, ns
FROM own_chunks, (VALUES
    -- A prompt does not interfere with itself.
    ('others_prompts', true, -own_stall_ns),
    ('others_prompts', false, own_stall_ns - fresh_ns - if(skips_streams, overhead_ns, 0)),
    ('rounds', is_starved, if(is_cut_short, overhead_ns, 0))
) AS effect(delay, is_excess, ns)
WHERE ns != 0;

-- Time that is a delay by its very state. `allowed_ns` of it is ordinary.
CREATE TEMP TABLE _state_delays AS
WITH
    totals AS (
        SELECT
            request_no,
            stage,
            state,
            sum(end_ns - start_ns)::BIGINT AS length_ns,
            sum(busy_end_ns - busy_start_ns)::BIGINT AS busy_ns,
            sum(host_ns)::BIGINT AS host_ns,
            sum(pause_ns)::BIGINT AS pause_ns,
            sum(unknown_ns)::BIGINT AS unknown_ns,
            max(typical_step_ns) AS step_ns
        FROM _states LEFT JOIN _typical_steps USING (instance)
        GROUP BY request_no, stage, state
    ),
    transfers AS (
        SELECT
            request_no,
            sum(transfer_wait_ns) AS room_ns,
            max(transfer_wait_reason) AS room_reason,
            max(typical_step_ns) AS receiver_step_ns
        FROM _waits LEFT JOIN _typical_steps AS receiver ON receiver.instance = to_instance
        WHERE state = 'kv_transfer'
        GROUP BY ALL
    ),
    facts AS MATERIALIZED (
        SELECT
            totals.*,
            state IN ('queue', 'prefilling', 'streaming', 'recomputing') AS is_in_engine,
            least(greatest(coalesce(room_ns, 0), 0), length_ns)::BIGINT AS room_ns,
            coalesce(room_reason, 'kv_blocks') AS room_reason,
            -- A copy holds up a stream, and a prefill worker's step can be many times a stream's.
            coalesce(receiver_step_ns, step_ns) AS ordinary_copy_ns,
            -- The steps that are missing were due anyway, for the tokens that are missing.
            if(status = 'unfinished' OR stage = 'ttft' AND NOT coalesce(saw_first_token, false), NULL,
                _ordinary_wait_ns(step_ns) * (1 + greatest(output_tokens - coalesce(seen_tokens, 0), 0))) AS missing_steps_ns
        FROM totals JOIN _requests USING (request_no) LEFT JOIN transfers USING (request_no)
    ),
    effects(request_no, stage, delay, ns, allowed_ns) AS (
        SELECT request_no, stage, 'preempted', length_ns, 0 FROM facts WHERE state = 'preempted'
        UNION ALL SELECT request_no, stage, 'recompute', busy_ns, 0 FROM facts WHERE state = 'recomputing'
        UNION ALL
        SELECT request_no, stage, effect.* FROM (FROM facts WHERE state = 'kv_transfer'), (VALUES
            ('transfer_room', if(room_reason = 'kv_blocks', room_ns, 0), 0),
            ('queue', if(room_reason = 'max_seqs', room_ns, 0), 0),
            -- With nothing in its way, it waited only for the decode worker's running step.
            ('kv_copy', if(room_reason = 'none', room_ns, 0), room_ns),
            ('kv_copy', length_ns - room_ns, ordinary_copy_ns)
        ) AS effect
        UNION ALL
        SELECT request_no, stage, 'host', host_ns, _ordinary_host_ns(busy_ns) + coalesce(_ordinary_host_ns(step_ns), 0)
        FROM facts WHERE is_in_engine
        -- A collection stops the frontend's thread along with the engine's.
        UNION ALL SELECT request_no, stage, 'host', pause_ns, 0 FROM facts WHERE state IN ('frontend', 'delivery')
        UNION ALL SELECT request_no, stage, state, length_ns - pause_ns, step_ns FROM facts WHERE state IN ('frontend', 'delivery')
        UNION ALL SELECT request_no, stage, 'unrecorded_queue', unknown_ns, _ordinary_wait_ns(step_ns) FROM facts WHERE state = 'queue'
        UNION ALL
        SELECT request_no, stage, 'missing_spans', if(is_in_engine, unknown_ns, length_ns), missing_steps_ns
        FROM facts WHERE is_in_engine AND state != 'queue' OR state = 'unexplained'
    )
SELECT
    request_no, stage, delay, if(delay = 'queue', 'max_seqs', '') AS reason,
    greatest(ns - coalesce(allowed_ns, ns), 0) AS excess_ns,
    least(ns, coalesce(allowed_ns, ns)) AS ordinary_ns
FROM effects
WHERE ns > 0;

-- While a backlog lasts, time that the engine lost before a request arrived still delays it by as much.
-- That part of its queueing goes back to whatever lost the time.
CREATE TEMP TABLE _inherited_delays AS
WITH
    queueing AS (
        SELECT
            request_no, stage, reason,
            sum(ns) AS queued_ns, sum(sum(ns)) OVER (PARTITION BY request_no, stage) AS all_queued_ns
        FROM _step_delays WHERE delay = 'queue' GROUP BY request_no, stage, reason
    ),
    edges AS (
        SELECT state_no, request_no, instance, start_ns, start_ns > max(end_ns) OVER (
            PARTITION BY instance ORDER BY start_ns, request_no ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) IS NOT FALSE AS opens_backlog
        FROM _queue_waits
    ),
    lead_ups AS (
        SELECT
            state_no AS window_no,
            instance,
            max(if(opens_backlog, edges.start_ns, NULL)) OVER (PARTITION BY instance ORDER BY edges.start_ns, request_no) AS start_ns,
            edges.start_ns AS end_ns
        FROM edges
        QUALIFY request_no IN (SELECT request_no FROM queueing)
    ),
    windows AS (FROM _on_clocks('lead_ups')),
    wasted AS (
        FROM _labelled_effects
        WHERE audience = 'passed_over' AND delay IN (
            'avoidable_prefill', 'others_prompts', 'slow_step', 'unrecorded_queue', 'slow_period', 'slow_instance',
            'past_cliff', 'rejected_drafts'
        )
    ),
    losses AS (
        SELECT window_no, delay, ns FROM _accrued('windows', 'wasted') JOIN _effect_labels USING (label)
        UNION ALL
        SELECT window_no, 'host', host_ns - _ordinary_host_ns(busy_end_ns - busy_start_ns) FROM windows
    ),
    lost AS (
        SELECT request_no, stage, delay, sum(ns) AS ns, sum(sum(ns)) OVER (PARTITION BY request_no, stage) AS all_ns
        FROM losses JOIN _states ON state_no = window_no WHERE ns > 0 GROUP BY request_no, stage, delay
    ),
    moved AS (
        SELECT *, _prorate(queued_ns, ns, greatest(all_ns, all_queued_ns)) AS moved_ns
        FROM lost JOIN queueing USING (request_no, stage)
    )
SELECT request_no, stage, delay, '' AS reason, moved_ns AS ns FROM moved
UNION ALL
SELECT request_no, stage, 'queue', reason, -moved_ns FROM moved;

-- An engine with nothing to run but requests that it holds back takes no steps. That gap is no stall of the host's.
INSERT INTO _idle_holds
WITH
    held AS (
        SELECT request_no, stage, arg_max(reason, ns) FILTER (delay = 'held_back') AS reason
        FROM _step_delays WHERE is_excess GROUP BY ALL
        HAVING _is_most_of(sum(ns) FILTER (delay = 'held_back'), sum(ns))
    ),
    gaps AS (SELECT request_no, stage, sum(host_ns - pause_ns) AS gap_ns FROM _queue_waits GROUP BY ALL)
SELECT request_no, stage, held.reason, least(gap_ns, excess_ns) AS ns
FROM held JOIN gaps USING (request_no, stage) JOIN _state_delays USING (request_no, stage)
WHERE delay = 'host' QUALIFY row_number() OVER (PARTITION BY request_no, stage ORDER BY excess_ns DESC) = 1;

INSERT INTO _delays
SELECT
    request_no, stage, delay, nullif(reason, ''),
    greatest(sum(excess_ns), 0) AS all_excess_ns, greatest(sum(ordinary_ns), 0) AS all_ordinary_ns
FROM (
    FROM _state_delays
    UNION ALL SELECT request_no, stage, delay, reason, if(is_excess, ns, 0), if(is_excess IS FALSE, ns, 0) FROM _step_delays
    UNION ALL SELECT request_no, stage, delay, reason, ns, 0 FROM _inherited_delays
    UNION ALL SELECT request_no, stage, unnest(['held_back', 'host']), unnest([reason, '']), unnest([ns, -ns]), 0 FROM _idle_holds
)
SEMI JOIN _context USING (request_no)
GROUP BY request_no, stage, delay, reason
HAVING all_excess_ns + all_ordinary_ns > 0;

INSERT INTO _strikes
SELECT instance, delay, start_ns, end_ns, ns, is_excess
FROM _step_effects JOIN _met_steps USING (step_no) WHERE audience = 'sharing'
UNION ALL
SELECT instance, 'host', end_ns - gap_ns, end_ns, gap_ns - busy_ns - _ordinary_host_ns(busy_ns) AS ns, true
FROM _met_steps WHERE ns > 0 AND decode_seqs > 0 AND step_no IN (SELECT step_no + 1 FROM _steps WHERE has_successor);
