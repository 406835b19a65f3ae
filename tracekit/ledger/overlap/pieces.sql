-- Infers what the engine was doing from where requests overlap. See docs/engines.md.

CREATE TEMP VIEW _overlap_requests AS FROM _context WHERE method = 'overlap';
CREATE TEMP VIEW _own_tokens AS FROM _timed_tokens WHERE NOT is_borrowed;

-- One clock for all instances, laid end to end, so that a reading also implies its instance.
CREATE TEMP TABLE _offsets AS
SELECT instance, row_number() OVER (ORDER BY instance)::HUGEINT << 64 AS offset_ns FROM _scoped_instances WHERE method = 'overlap';

-- When each prompt may have been running: its batches, or else from being scheduled to its first token.
CREATE TEMP TABLE _prompt_windows AS
WITH
    batches AS (
        SELECT request_no, instance, start_ns, end_ns, new_tokens AS tokens, kind, decode_seqs = 0 AS is_pure
        FROM _batch_members JOIN _steps USING (step_no, instance) WHERE kind != 'decode'
    ),
    others AS (FROM _overlap_requests ANTI JOIN batches USING (request_no)),
    windows AS (
        FROM batches
        UNION ALL
        SELECT request_no, instance, scheduled_ns, first_token_ns, input_tokens - coalesce(cached_tokens, 0), 'prefill', false
        FROM others
        UNION ALL
        SELECT request_no, stream_instance, wait.start_ns, wait.end_ns, input_tokens, 'recompute', false
        FROM _waits AS wait JOIN others USING (request_no) WHERE state = 'recompute'
    )
SELECT
    row_number() OVER () AS prompt_no,
    request_no, kind, is_pure,
    offset_ns + start_ns AS busy_start_ns,
    offset_ns + end_ns AS busy_end_ns,
    greatest(tokens, 1) / (end_ns - start_ns) AS token_rate
FROM windows JOIN _offsets USING (instance)
WHERE end_ns > start_ns;

CREATE TEMP TABLE _streams AS
SELECT request_no, stream_instance AS instance, output_tokens,
    offset_ns + first_token_ns AS busy_start_ns, offset_ns + last_token_ns AS busy_end_ns
FROM _overlap_requests JOIN _offsets ON stream_instance = _offsets.instance
WHERE last_token_ns > first_token_ns;

-- Time, cut wherever a step is known to have begun or ended.
CREATE TEMP TABLE _cut_time AS
WITH
    moments AS (
        SELECT unnest([busy_start_ns, busy_end_ns]) AS at_ns, unnest([1, -1]) AS prompts, 0 AS streams, false AS shows_step
        FROM _prompt_windows
        UNION ALL SELECT unnest([busy_start_ns, busy_end_ns]), 0, unnest([1, -1]), unnest([false, true]) FROM _streams
        UNION ALL
        SELECT offset_ns + queued_ns, 0, 0, mixes_steps FROM _overlap_requests JOIN _offsets USING (instance)
        WHERE is_queued_between_steps AND queued_ns IS NOT NULL
        UNION ALL
        SELECT offset_ns + time_ns, 0, 0, true
        FROM _own_tokens JOIN _streams USING (request_no) JOIN _offsets USING (instance) WHERE token_no > 1
        UNION ALL SELECT offset_ns, 0, 0, false FROM _offsets
    ),
    cuts AS (
        SELECT
            at_ns AS busy_start_ns,
            lead(at_ns) OVER in_order AS busy_end_ns,
            sum(sum(prompts)) OVER in_order AS prompts,
            sum(sum(streams)) OVER in_order AS streams,
            bool_or(moments.prompts != 0) AS is_prompt_edge,
            bool_or(shows_step) AS shows_step
        FROM moments GROUP BY at_ns WINDOW in_order AS (ORDER BY at_ns)
    )
SELECT
    row_number() OVER (ORDER BY busy_start_ns) AS piece_no,
    instance,
    cuts.*,
    if(prompts + streams > 0, busy_end_ns - busy_start_ns, 0)::BIGINT AS length_ns
FROM cuts ASOF JOIN _offsets ON busy_start_ns >= offset_ns;

-- A decode step is a recorded gap, or else the pace of the streams that met the fewest prompts.
INSERT INTO _typical_steps
WITH
    windows AS (SELECT request_no AS window_no, * FROM _streams WHERE output_tokens > 1),
    amounts AS (SELECT 1 AS label, *, length_ns AS ns FROM _cut_time WHERE prompts > 0),
    paces AS (
        SELECT
            instance,
            least(coalesce(ns, 0) / (busy_end_ns - busy_start_ns), _most_prompt_share()) AS prompt_share,
            (1 - prompt_share) * (busy_end_ns - busy_start_ns) / (output_tokens - 1) AS step_ns
        FROM _accrued('windows', 'amounts') RIGHT JOIN windows AS stream USING (window_no)
        QUALIFY prompt_share <= quantile_disc(prompt_share, _calm_stream_quantile()) OVER (PARTITION BY instance)
    ),
    gaps AS (SELECT instance, median(gap_ns) AS gap_ns FROM _own_tokens JOIN _streams USING (request_no) GROUP BY ALL),
    means AS (SELECT instance, median(step_ns) AS step_ns FROM paces GROUP BY ALL),
    prefills AS (SELECT instance, min(first_token_ns - coalesce(scheduled_ns, start_ns)) AS least_ns FROM _overlap_requests GROUP BY ALL)
SELECT instance, greatest(coalesce(gap_ns, step_ns, least_ns), 1)::BIGINT AS typical_step_ns
FROM _offsets LEFT JOIN gaps USING (instance) LEFT JOIN means USING (instance) LEFT JOIN prefills USING (instance);

-- A request is taken in only between steps. So what came just before `queued_ns` was the step then running,
-- back to the last known cut; and what came before that, or with the engine idle, was the frontend.
CREATE TEMP TABLE _step_waits AS
WITH
    handed AS (
        SELECT
            *,
            offset_ns + queued_ns - typical_step_ns // 2 AS probe_ns,
            coalesce(tokenized_ns, start_ns + min(queued_ns - start_ns) OVER (PARTITION BY instance)) AS ready_ns
        FROM _overlap_requests JOIN _offsets USING (instance) JOIN _typical_steps USING (instance)
        WHERE is_queued_between_steps AND queued_ns IS NOT NULL
    ),
    -- Where the queue runs from arrival, the running step is its first part.
    direct AS (
        SELECT *, offset_ns + queued_ns AS probe_ns FROM _overlap_requests JOIN _offsets USING (instance) JOIN _typical_steps USING (instance)
        WHERE NOT is_queued_between_steps AND scheduled_ns IS NOT NULL
    )
SELECT
    request_no,
    _clamp(CASE
        WHEN prompts > 0 THEN busy_start_ns - offset_ns
        WHEN streams > 0 THEN queued_ns - _ordinary_wait_ns(typical_step_ns)
        ELSE queued_ns
    END, ready_ns, queued_ns)::BIGINT AS start_ns,
    queued_ns AS end_ns
FROM handed ASOF JOIN _cut_time ON probe_ns >= busy_start_ns
UNION ALL
SELECT request_no, queued_ns, least(scheduled_ns, if(prompts > 0, busy_end_ns - offset_ns, queued_ns) + typical_step_ns)::BIGINT
FROM direct ASOF JOIN _cut_time ON probe_ns >= busy_start_ns;

UPDATE _requests SET step_wait_ns = wait.end_ns - wait.start_ns
FROM _step_waits AS wait
WHERE _requests.request_no = wait.request_no AND is_queued_between_steps;

-- Steps that ended well inside a prompt's window prove that prompts are chunked.
-- Those who arrived meanwhile waited for one chunk at most, which shows how long a chunk takes. If nobody did, so does
-- the time until the first of those steps.
CREATE TEMP TABLE _chunking AS
WITH
    placed AS (
        SELECT
            *,
            max(busy_start_ns) FILTER (is_prompt_edge) OVER (ORDER BY piece_no) AS edge_before_ns,
            min(busy_start_ns) FILTER (is_prompt_edge) OVER (ORDER BY piece_no DESC) AS edge_after_ns
        FROM _cut_time
    ),
    inside AS (
        FROM placed JOIN _typical_steps USING (instance)
        WHERE shows_step AND prompts > 0
            AND least(busy_start_ns - edge_before_ns, edge_after_ns - busy_start_ns) > _ordinary_wait_ns(typical_step_ns)
    ),
    waits AS (
        SELECT offset_ns + queued_ns AS busy_start_ns, step_wait_ns FROM _requests JOIN _offsets USING (instance)
    )
SELECT instance, coalesce(
    max(step_wait_ns) * (1 + 1 / count(step_wait_ns)), quantile_disc((busy_start_ns - edge_before_ns)::BIGINT, 0.25)
) AS chunk_ns
FROM inside LEFT JOIN waits USING (busy_start_ns)
GROUP BY instance HAVING count(*) >= 2;

-- An instance that happened to give no such proof is taken to be set up as its peers are.
INSERT INTO _chunking
WITH proofs AS (
    SELECT peer_group, median(chunk_ns) AS chunk_ns FROM _chunking JOIN _peer_groups USING (instance)
    GROUP BY peer_group HAVING count(*) >= 2
)
SELECT instance, chunk_ns
FROM _offsets ANTI JOIN _chunking USING (instance) JOIN _peer_groups USING (instance) JOIN proofs USING (peer_group);

-- `freeze_ns` is the time for which streams may have had no token.
CREATE TEMP TABLE _pieces AS
WITH
    mixing AS (
        SELECT instance, bool_or(mixes_steps) AS mixes_steps
        FROM (SELECT unnest([instance, stream_instance]) AS instance, mixes_steps FROM _overlap_requests) GROUP BY ALL
    ),
    opened AS (
        SELECT *, sum((shows_step OR mixes_steps OR prompts = 0 OR prompts_before = 0)::INT)
            OVER (ORDER BY piece_no) AS freeze_no
        FROM (SELECT *, lag(prompts, 1, 0) OVER (ORDER BY piece_no) AS prompts_before FROM _cut_time) JOIN mixing USING (instance)
    ),
    measured AS (
        SELECT *, greatest(least(sum(length_ns) OVER (PARTITION BY freeze_no), chunk_ns), 1) AS freeze_ns
        FROM opened JOIN _typical_steps USING (instance) LEFT JOIN _chunking USING (instance)
        WHERE prompts > 0
    )
SELECT
    piece_no, instance, busy_start_ns, busy_end_ns, length_ns, streams, freeze_ns,
    least(typical_step_ns / freeze_ns, _most_decode_share(mixes_steps)) AS decode_share,
    greatest(1 - (typical_step_ns + _tolerated_prompt_ns(typical_step_ns)) / freeze_ns, 0) AS stall_share
FROM measured;

-- Prompts that run together share a piece by the rate at which each got through its tokens.
CREATE TEMP TABLE _piece_shares AS
WITH
    -- A window's edges are cuts, so its pieces are a range of numbers.
    held AS (
        SELECT prompt_no, request_no, kind, is_pure, token_rate, unnest(range(first.piece_no, next.piece_no)) AS piece_no
        FROM _prompt_windows AS prompt
        JOIN _cut_time AS first ON first.busy_start_ns = prompt.busy_start_ns
        JOIN _cut_time AS next ON next.busy_start_ns = prompt.busy_end_ns
    ),
    shares AS (
        SELECT
            piece.*, prompt_no, request_no, kind,
            token_rate / sum(token_rate) OVER (PARTITION BY piece_no) AS weight,
            weight * length_ns * if(streams > 0 AND NOT is_pure, 1 - decode_share, 1) AS share_ns
        FROM _pieces AS piece JOIN held USING (piece_no)
    ),
    totals AS (
        SELECT request_no, instance, sum(share_ns) AS own_ns, greatest(input_tokens - coalesce(cached_tokens, 0), 1) AS tokens
        FROM shares JOIN (SELECT request_no, input_tokens, cached_tokens FROM _overlap_requests) USING (request_no) WHERE kind = 'prefill' GROUP BY ALL
    ),
    judged AS (
        SELECT
            request_no,
            -- An ordinary prompt that took far longer than its like was held up by something else.
            NOT _is_outsized(tokens, median(tokens) OVER same)
                AND _is_odd_prefill(own_ns, typical_step_ns + tokens * quantile_disc(own_ns / tokens, 0.9) OVER same) AS is_odd,
            _is_outsized(own_ns, greatest(median(own_ns) OVER same, typical_step_ns)) AS is_outsized
        FROM totals JOIN _typical_steps USING (instance)
        WINDOW same AS (PARTITION BY instance)
    )
SELECT
    * EXCLUDE (is_odd, is_outsized),
    CASE WHEN kind = 'recompute' THEN kind WHEN is_odd THEN 'odd' WHEN is_outsized THEN 'outsized' ELSE 'ordinary' END
        ::ENUM('recompute', 'odd', 'outsized', 'ordinary') AS sort,
    least(weight * length_ns * stall_share, share_ns) AS stall_ns
FROM shares LEFT JOIN judged USING (request_no);
