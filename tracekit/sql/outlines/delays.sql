-- As delays.sql does for steps: the root cause that each of an outline's nanoseconds would count toward.

-- A stream far slower than those that started beside it, prompts aside. Preemption looks like that.
CREATE TABLE _slow_streams AS
WITH paces AS (
    SELECT request_no, instance, min(start_ns) AS start_ns, output_tokens - 1 AS gaps, sum(length_ns - lost_ns) / gaps AS pace_ns
    FROM _outline_shares JOIN (SELECT request_no, output_tokens FROM _outlines) USING (request_no)
    WHERE state = 'streaming' AND output_tokens > 1
    GROUP BY request_no, instance, output_tokens
)
SELECT
    request_no,
    median(pace_ns) OVER (PARTITION BY instance ORDER BY start_ns ROWS BETWEEN 3 PRECEDING AND 3 FOLLOWING) AS peers_ns,
    pace_ns / nullif(peers_ns, 0) AS ratio,
    ((pace_ns - peers_ns) * gaps)::BIGINT AS lost_ns
FROM paces
QUALIFY ratio > 1.25 AND lost_ns > 10 * peers_ns;

INSERT INTO _engine_delays
WITH
    met AS (
        SELECT
            request_no, stage, state, window_no, sort, met.own_ns,
            confirmed * met.prompt_ns AS prompt_ns,
            confirmed * stall_ns AS stall_ns,
            whole_ns,
            instance IN (SELECT instance FROM _chunking) OR EXISTS (FROM _members) AS is_chunked
        FROM _outline_shares JOIN _met_prompts AS met USING (window_no)
    ),
    by_prompts AS (
        SELECT request_no, stage, state, window_no, effect.*
        FROM met, (VALUES
            ('kv_pressure', 'others_recompute', sort = 'recompute', prompt_ns, 0),
            ('unknown', 'slow_prefill', sort = 'odd', prompt_ns + own_ns, 0),
            ('prefill_interference', 'prompt', state != 'queue' AND sort IN ('ordinary', 'outsized'), stall_ns, prompt_ns - stall_ns),
            ('prefill_interference', 'prompt', state = 'queue' AND sort = 'outsized' AND NOT is_chunked, stall_ns, 0),
            ('small_token_budget', 'behind_long_prompt', state = 'queue' AND sort = 'outsized' AND is_chunked, whole_ns, 0)
        ) AS effect(cause, detail, applies, excess_ns, ordinary_ns)
        WHERE applies
    ),
    by_state AS (
        SELECT request_no, stage, effect.cause, effect.detail, greatest(ns - allowed_ns, 0) AS excess_ns, least(ns, allowed_ns) AS ordinary_ns
        FROM _outline_states
        JOIN _yardsticks USING (instance)
        LEFT JOIN (SELECT window_no, sum(excess_ns) AS charged_ns FROM by_prompts GROUP BY ALL) USING (window_no), (VALUES
            ('queueing', 'queue', state = 'queue', greatest(length_ns - coalesce(charged_ns, 0), 0), 0),
            ('kv_pressure', state, state IN ('preempted', 'recompute'), length_ns, 0),
            ('kv_transfer', 'copy', state = 'kv_transfer', length_ns, typical_step_ns),
            ('frontend', state, state IN ('frontend', 'delivery'), length_ns, typical_step_ns),
            ('unknown', 'missing', state = 'unexplained', length_ns, length_ns)
        ) AS effect(cause, detail, applies, ns, allowed_ns)
        WHERE applies
    )
SELECT request_no, stage, cause, detail, sum(excess_ns), sum(ordinary_ns)
FROM (
    FROM by_state
    UNION ALL SELECT request_no, stage, cause, detail, excess_ns, ordinary_ns FROM by_prompts
    UNION ALL SELECT request_no, 'stream', 'unknown', 'slow_stream', lost_ns, 0 FROM _slow_streams WHERE ratio > 2
)
GROUP BY ALL;

-- How many requests were running while others were passed over, and for how long.
CREATE VIEW _crowding AS
WITH
    changes AS (
        SELECT unnest([busy_start_ns, busy_end_ns]) AS at_ns, unnest([1, -1]) AS change, state, instance
        FROM _outline_states JOIN (SELECT request_no, scheduled_ns FROM _outlines) USING (request_no)
        WHERE state IN ('queue', 'prefilling', 'streaming', 'recompute') OR state = 'unexplained' AND start_ns >= scheduled_ns
    ),
    pieces AS (
        SELECT
            instance,
            lead(at_ns) OVER in_order - at_ns AS ns,
            sum(sum(if(state = 'queue', change, 0))) OVER in_order AS waiting,
            sum(sum(if(state = 'queue', 0, change))) OVER in_order AS running
        FROM changes GROUP BY instance, at_ns WINDOW in_order AS (ORDER BY at_ns)
    )
SELECT instance, running::BIGINT AS running, sum(ns)::BIGINT AS ns FROM pieces WHERE waiting > 0 GROUP BY ALL;
