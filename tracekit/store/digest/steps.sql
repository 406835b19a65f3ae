-- Steps, and their members as stretches. A step's `position` counts from 1 within its process.

CREATE TEMP MACRO are_counts(items, length, most) AS
    len(items) = length AND list_count(items) = length
    AND (length = 0 OR list_min(items) >= 0 AND list_max(items) <= most);

-- A step that is malformed, cannot be decoded, or repeats an id, is left out. It then counts as missing.
-- A step counts from its start or its predecessor's end, whichever is later.
CREATE TEMP TABLE sound_steps AS
WITH distinct_steps AS (
    SELECT rowid AS typed_no, * EXCLUDE (keys, kinds, new_tokens, context_tokens, output_tokens, is_full, text)
    FROM typed_steps
    WHERE rowid IN (SELECT typed_no FROM change_lists ANTI JOIN unreadable_steps USING (no))
        OR step_id >= 0
        AND end_ns >= start_ns
        AND list_unique(keys) = len(keys)
        AND len(kinds) = len(keys) AND list_count(kinds) = len(keys)
        AND are_counts(new_tokens, len(keys), 1e9)
        AND are_counts(context_tokens, len(keys), 1e9)
        AND are_counts(output_tokens, len(keys), 1e3)
    QUALIFY row_number() OVER (PARTITION BY process_id, step_id ORDER BY start_ns, span_id) = 1
)
SELECT
    * REPLACE (
        greatest(start_ns, max(end_ns) OVER earlier) AS start_ns, greatest(end_ns, max(end_ns) OVER earlier) AS end_ns
    ),
    start_ns AS span_start_ns,
    row_number() OVER by_id AS position,
    coalesce(lead(step_id) OVER by_id - 1 = step_id, false) AS has_successor,
    step_id - (position - 1) AS steps_missing_before
FROM distinct_steps
WINDOW
    by_id AS (PARTITION BY process_id ORDER BY step_id),
    earlier AS (PARTITION BY process_id ORDER BY step_id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);

-- While a request decodes a token a step, its context less the step's position stays the same. That names its stretch.
CREATE TEMP VIEW step_members AS
WITH flat AS (
    SELECT
        step.process_id,
        position,
        steps_missing_before,
        unnest(keys) AS key,
        unnest(kinds) AS kind,
        unnest(new_tokens) AS new_tokens,
        unnest(context_tokens) AS context_tokens,
        unnest(output_tokens) AS output_tokens
    FROM typed_steps AS typed JOIN sound_steps AS step ON typed.rowid = typed_no
    WHERE keys IS NOT NULL
)
SELECT
    * EXCLUDE context_tokens,
    context_tokens - position AS context_lead,
    if(kind = 'decode' AND new_tokens = 1 AND output_tokens = 1, 0, position) AS alone_at
FROM flat;

-- The same from detail `changes`, where a row may already stand for many steps.
CREATE TEMP VIEW piece_members AS
SELECT
    process_id,
    position,
    steps_missing_before,
    key,
    (['prefill', 'decode', 'recompute']::ENUM('prefill', 'decode', 'recompute')[])[kind_no] AS kind,
    new_tokens::INTEGER AS new_tokens,
    output_tokens::SMALLINT AS output_tokens,
    context_tokens - position AS context_lead,
    if(kind_no = 2 AND new_tokens = 1 AND output_tokens = 1, 0, position) AS alone_at,
    steps
FROM decoded_pieces JOIN change_lists ON no = first_no JOIN sound_steps USING (typed_no);

CREATE TEMP VIEW groupable_members AS
SELECT *, 1 AS steps FROM step_members UNION ALL BY NAME FROM piece_members WHERE alone_at = 0;

CREATE TEMP TABLE member_groups AS
SELECT
    * EXCLUDE (position, steps),
    min(position) AS first_position,
    max(position + steps - 1) AS last_position,
    sum(steps)::BIGINT AS steps
FROM groupable_members
GROUP BY ALL;

-- A group can have a hole, where a skipped step and a jump in context happen to cancel. Its steps then stand alone.
CREATE TEMP TABLE new_stretches AS
WITH
    with_holes AS (FROM member_groups WHERE steps <= last_position - first_position),
    stretches AS (
        FROM member_groups WHERE steps > last_position - first_position
        UNION ALL BY NAME
        SELECT *, position AS first_position, position AS last_position FROM piece_members WHERE alone_at > 0
        UNION ALL BY NAME
        SELECT *, first_position AS last_position FROM (
            SELECT *, unnest(range(position, position + steps)) AS first_position
            FROM groupable_members SEMI JOIN with_holes USING (process_id, key, steps_missing_before, context_lead, alone_at)
        )
    )
SELECT
    process_id,
    key,
    kind::VARCHAR AS kind,
    first_position,
    last_position,
    new_tokens::BIGINT AS new_tokens,
    context_lead + first_position AS context_tokens,
    output_tokens::BIGINT AS output_tokens
FROM stretches
ORDER BY process_id, first_position, key;

CREATE TEMP TABLE new_steps AS
WITH
    -- Of a stretch's steps, only its first and the one after its last change anything.
    changes AS (
        SELECT
            process_id,
            if(sign = 1, first_position, last_position + 1) AS position,
            sum(sign) AS streams,
            sum(sign * (context_tokens - first_position)) AS context_lead
        FROM new_stretches, (VALUES (1), (-1)) AS signs(sign)
        WHERE last_position > first_position
        GROUP BY ALL
    ),
    streaming AS (
        SELECT
            process_id,
            position,
            coalesce(sum(streams) OVER so_far, 0) AS num_streams,
            coalesce(sum(context_lead) OVER so_far, 0) + num_streams * position AS stream_context_tokens
        FROM sound_steps LEFT JOIN changes USING (process_id, position)
        WINDOW so_far AS (PARTITION BY process_id ORDER BY position)
    ),
    parts AS (
        SELECT
            process_id, position, true AS is_decode, num_streams AS seqs, num_streams AS new_tokens,
            stream_context_tokens AS context_tokens, num_streams AS output_tokens,
            stream_context_tokens + num_streams / 2 AS pairs
        FROM streaming
        UNION ALL
        SELECT
            process_id, first_position, kind = 'decode', 1, new_tokens, context_tokens, output_tokens,
            new_tokens * (context_tokens + new_tokens / 2)
        FROM new_stretches
        WHERE last_position = first_position
    ),
    -- A query-key pair is the unit of attention's cost.
    work AS (
        SELECT
            process_id,
            position,
            sum(if(is_decode, seqs, 0))::BIGINT AS decode_seqs,
            sum(if(is_decode, new_tokens, 0))::BIGINT AS decode_tokens,
            sum(if(is_decode, context_tokens, 0))::BIGINT AS decode_context_tokens,
            sum(if(is_decode, 0, seqs))::BIGINT AS prompt_seqs,
            sum(if(is_decode, 0, new_tokens))::BIGINT AS prompt_tokens,
            coalesce(try_cast(sum(if(is_decode, 0, pairs)) AS BIGINT), 9223372036854775807) AS prompt_pairs,
            sum(pairs) AS all_pairs,
            sum(context_tokens + new_tokens)::BIGINT AS kv_tokens,
            sum(output_tokens)::BIGINT AS sampled_tokens
        FROM parts
        GROUP BY ALL
    ),
    -- Pauses may overlap, so each counts from the end of those before it.
    pauses AS (
        SELECT
            process_id,
            greatest(start_ns, max(end_ns) OVER earlier) AS from_ns,
            end_ns - from_ns AS length_ns
        FROM new_pauses
        WINDOW earlier AS (PARTITION BY process_id ORDER BY start_ns, end_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
        QUALIFY length_ns > 0
    ),
    paused AS (SELECT *, sum(length_ns) OVER (PARTITION BY process_id ORDER BY from_ns) - length_ns AS before_ns FROM pauses),
    busy AS (
        SELECT step.process_id, position, sum(
            sign * (at_ns - coalesce(before_ns + least(at_ns - from_ns, length_ns), 0))
        )::BIGINT AS busy_ns
        FROM (SELECT process_id, position, unnest([start_ns, end_ns]) AS at_ns, unnest([-1, 1]) AS sign FROM sound_steps) AS step
        ASOF LEFT JOIN paused ON step.process_id = paused.process_id AND at_ns >= from_ns
        GROUP BY ALL
    )
SELECT * EXCLUDE typed_no
FROM sound_steps JOIN work USING (process_id, position) JOIN busy USING (process_id, position)
ORDER BY process_id, position;

DROP VIEW groupable_members;
DROP VIEW piece_members;
DROP VIEW step_members;
DROP VIEW changed_spans;
DROP TABLE typed_steps;
DROP TABLE change_lists;
DROP TABLE decoded_pieces;
DROP TABLE unreadable_steps;
DROP TABLE sound_steps;
DROP TABLE member_groups;
DROP TABLE changed_resources;
DROP TABLE restarts;
DROP TABLE process_periods;
DROP MACRO are_counts;
