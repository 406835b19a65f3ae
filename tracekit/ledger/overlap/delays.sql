-- Gives each nanosecond that a request waited to a delay, as far as the overlaps show it.

-- A stream far slower than those that started beside it, prompts aside. Preemption looks like that.
CREATE TEMP TABLE _slow_streams AS
WITH paces AS (
    SELECT request_no, instance, min(start_ns) AS start_ns, output_tokens - 1 AS gaps, sum(length_ns - lost_ns) / gaps AS pace_ns
    FROM _overlap_shares JOIN (SELECT request_no, output_tokens FROM _overlap_requests) USING (request_no)
    WHERE state = 'streaming' AND output_tokens > 1 AND instance NOT IN (FROM _sampled_instances)
    GROUP BY request_no, instance, output_tokens
)
SELECT
    request_no,
    median(pace_ns) OVER (PARTITION BY instance ORDER BY start_ns ROWS BETWEEN 3 PRECEDING AND 3 FOLLOWING) AS peers_ns,
    pace_ns / nullif(peers_ns, 0) AS ratio,
    ((pace_ns - peers_ns) * gaps)::BIGINT AS lost_ns
FROM paces
QUALIFY _is_slower_stream(ratio, lost_ns, peers_ns);

-- In a sample, a gap that no wait and no known prompt explains may be another's prompt, or a pause.
CREATE TEMP VIEW _unexplained_gaps AS
WITH
    long_gaps AS (
        SELECT
            request_no, token_no, step_no, offset_ns, time_ns - gap_ns AS from_ns, time_ns, gap_ns,
            typical_step_ns + _tolerated_prompt_ns(typical_step_ns) AS allowed_ns
        FROM _own_tokens JOIN _streams USING (request_no) JOIN _typical_steps USING (instance) JOIN _offsets USING (instance)
        WHERE instance IN (FROM _sampled_instances) AND gap_ns > allowed_ns
    ),
    -- Pieces are cut at each token.
    open_parts AS (
        SELECT gap.request_no, token_no, _overlap_ns(
            piece.busy_start_ns, piece.busy_end_ns, state.busy_start_ns, state.busy_end_ns
        ) AS ns
        FROM long_gaps AS gap
        JOIN _overlap_states AS state ON state.request_no = gap.request_no AND start_ns < time_ns AND end_ns > from_ns
        JOIN _cut_time AS piece ON piece.busy_start_ns >= gap.offset_ns + from_ns AND piece.busy_end_ns <= gap.offset_ns + time_ns
        WHERE state = 'streaming' AND prompts = 0
    )
SELECT request_no, token_no, step_no, gap_ns, (sum(ns) - allowed_ns)::BIGINT AS stall_ns
FROM long_gaps JOIN open_parts USING (request_no, token_no)
GROUP BY request_no, token_no, step_no, gap_ns, allowed_ns HAVING stall_ns > 0;

INSERT INTO _delays
WITH
    met AS (
        SELECT
            request_no, stage, state, window_no, sort, met.own_ns,
            confirmed * met.prompt_ns AS prompt_ns,
            confirmed * stall_ns AS stall_ns,
            whole_ns,
            instance IN (SELECT instance FROM _chunking UNION SELECT instance FROM _batches)
                AND instance NOT IN (SELECT instance FROM _instances WHERE NOT chunked_prefill) AS is_chunked
        FROM _overlap_shares JOIN _met_prompts AS met USING (window_no)
    ),
    by_prompts AS (
        SELECT request_no, stage, state, window_no, effect.*
        FROM met, (VALUES
            ('others_recompute', sort = 'recompute', prompt_ns, 0),
            ('slow_prefill', sort = 'odd', prompt_ns + own_ns, 0),
            ('others_prompts', state != 'queue' AND sort IN ('ordinary', 'outsized'), stall_ns, prompt_ns - stall_ns),
            ('others_prompts', state = 'queue' AND sort = 'outsized' AND NOT is_chunked, stall_ns, 0),
            ('behind_long_prompt', state = 'queue' AND sort = 'outsized' AND is_chunked, whole_ns, 0)
        ) AS effect(delay, applies, excess_ns, ordinary_ns)
        WHERE applies
    ),
    rooms AS (
        SELECT window_no, transfer_wait_reason AS room_reason, _clamp(transfer_wait_ns, 0, length_ns) AS room_ns
        FROM _overlap_states AS state JOIN _waits AS wait USING (request_no, state, start_ns)
        WHERE state = 'kv_transfer'
    ),
    by_host AS (
        SELECT request_no, stage, sum(length_ns) FILTER (state = 'host') AS ns,
            least(ns, _ordinary_host_ns(sum(length_ns) FILTER (state IN ('prefilling', 'streaming', 'recompute')))) AS ordinary_ns
        FROM _overlap_states GROUP BY request_no, stage HAVING ns > 0
    ),
    by_state AS (
        SELECT request_no, stage, delay, greatest(ns - allowed_ns, 0) AS excess_ns, least(ns, allowed_ns) AS ordinary_ns
        FROM _overlap_states
        JOIN _typical_steps USING (instance)
        LEFT JOIN rooms USING (window_no)
        LEFT JOIN (SELECT window_no, sum(excess_ns) AS charged_ns FROM by_prompts GROUP BY ALL) USING (window_no), (VALUES
            ('queue', state = 'queue', greatest(length_ns - coalesce(charged_ns, 0), 0), 0),
            (state, state IN ('preempted', 'recompute'), length_ns, 0),
            ('kv_copy', state = 'kv_transfer', length_ns - coalesce(room_ns, 0), typical_step_ns),
            (if(room_reason = 'max_seqs', 'queue', 'transfer_room'), room_ns > 0 AND room_reason IS DISTINCT FROM 'none', room_ns, 0),
            (state, state = 'delivery' OR state = 'frontend' AND instance IN (FROM _sampled_instances), length_ns, typical_step_ns),
            ('missing_spans', state = 'unexplained', length_ns, length_ns)
        ) AS effect(delay, applies, ns, allowed_ns)
        WHERE applies
    )
SELECT request_no, stage, delay, NULL, sum(excess_ns), sum(ordinary_ns)
FROM (
    FROM by_state
    UNION ALL SELECT request_no, stage, 'host', ns - ordinary_ns, ordinary_ns FROM by_host
    UNION ALL SELECT request_no, stage, delay, excess_ns, ordinary_ns FROM by_prompts
    UNION ALL SELECT request_no, 'stream', 'slow_stream', lost_ns, 0 FROM _slow_streams WHERE _is_far_slower_stream(ratio)
    UNION ALL SELECT request_no, 'stream', 'slow_step', stall_ns, 0 FROM _unexplained_gaps
)
GROUP BY request_no, stage, delay;

CREATE TEMP VIEW _met_pieces AS
SELECT piece.* FROM _cut_time AS piece JOIN _offsets USING (instance), _window
WHERE busy_end_ns > offset_ns + since_ns AND busy_start_ns < offset_ns + until_ns;

-- How many requests were running while selected ones were passed over, and how much waiting that was.
CREATE TEMP VIEW _crowding AS
WITH
    changes AS (
        SELECT unnest([busy_start_ns, busy_end_ns]) AS at_ns, unnest([1, -1]) AS change, state, instance
        FROM _overlap_states JOIN (SELECT request_no, scheduled_ns FROM _overlap_requests) USING (request_no)
        WHERE state = 'queue' AND request_no IN (SELECT request_no FROM _selected)
            OR state IN ('prefilling', 'streaming', 'recompute') OR state = 'unexplained' AND start_ns >= scheduled_ns
    ),
    pieces AS (
        SELECT
            instance,
            lead(at_ns) OVER in_order - at_ns AS ns,
            sum(sum(if(state = 'queue', change, 0))) OVER in_order AS waiting,
            sum(sum(if(state = 'queue', 0, change))) OVER in_order AS running
        FROM changes GROUP BY instance, at_ns WINDOW in_order AS (ORDER BY at_ns)
    )
SELECT instance, running::BIGINT AS running, sum(ns * waiting)::BIGINT AS ns FROM pieces WHERE waiting > 0 GROUP BY ALL;

-- A sample shows that a queue was for slots only if it holds enough requests to fill them. Otherwise, as where steps
-- are missing, an ordinary wait is allowed for: the running step has had its part of that.
UPDATE _delays
SET delay = 'unrecorded_queue', excess_ns = greatest(excess_ns - allowed_ns, 0), ordinary_ns = least(excess_ns, allowed_ns)
FROM (
    SELECT request_no, _ordinary_wait_ns(typical_step_ns) - typical_step_ns AS allowed_ns
    FROM _overlap_requests JOIN _typical_steps USING (instance) SEMI JOIN _sampled_instances USING (instance) ANTI JOIN (
        SELECT instance FROM _crowding JOIN _instances USING (instance) WHERE EXISTS (FROM _sampled_instances)
        GROUP BY instance HAVING _is_most_of(sum(ns) FILTER (running >= max_seqs), sum(ns))
    ) USING (instance)
) AS waiter
WHERE _delays.request_no = waiter.request_no AND delay = 'queue' AND stage = 'ttft';
