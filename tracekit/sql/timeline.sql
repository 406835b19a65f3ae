-- Cuts each instance's time into pieces that do not overlap, and keeps four clocks over them:
--   busy     runs during steps, less any pause
--   host     runs during pauses, and gaps between consecutive steps
--   pause    runs during pauses alone
--   unknown  runs where steps are missing, and after the last one
-- Any interval's make-up is then the difference of two readings, however many steps it spans.
-- The busy clock runs on from one instance to the next, so a reading also implies its instance.

-- A step counts from its start or its predecessor's end, whichever is later.
CREATE TABLE _step_extents AS
SELECT
    step_no,
    instance,
    step_id,
    greatest(start_ns, max(end_ns) OVER earlier) AS from_ns,
    greatest(end_ns, max(end_ns) OVER earlier) AS to_ns,
    coalesce(lead(step_id) OVER by_id = step_id + 1, false) AS has_successor,
    step_id - row_number() OVER by_id + 1 AS steps_missing_before
FROM _step_spans
WINDOW
    by_id AS (PARTITION BY instance ORDER BY step_id),
    earlier AS (PARTITION BY instance ORDER BY step_id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);

CREATE TABLE _timeline AS
WITH
    pauses AS (
        SELECT instance, start_ns, max(max(end_ns)) OVER (PARTITION BY instance ORDER BY start_ns) AS end_ns
        FROM _pauses
        GROUP BY instance, start_ns
    ),
    steps AS (
        FROM _step_extents QUALIFY row_number() OVER (PARTITION BY instance, from_ns ORDER BY step_id DESC) = 1
    ),
    cuts AS (
        SELECT instance, 0::BIGINT AS at_ns FROM _instances
        UNION SELECT instance, unnest([from_ns, to_ns]) FROM steps
        UNION SELECT instance, unnest([start_ns, end_ns]) FROM pauses
    ),
    pieces AS (
        SELECT
            cuts.instance,
            at_ns AS start_ns,
            coalesce(lead(at_ns) OVER (PARTITION BY cuts.instance ORDER BY at_ns) - at_ns, 0) AS length_ns,
            step_no,
            CASE
                WHEN at_ns < pauses.end_ns THEN 'pause'
                WHEN at_ns < to_ns THEN 'step'
                WHEN has_successor THEN 'gap'
                WHEN step_no IS NULL AND cuts.instance IN (SELECT instance FROM _step_extents WHERE step_id = 0)
                    THEN 'gap'
                ELSE 'unknown'
            END AS piece
        FROM cuts
        ASOF LEFT JOIN steps ON cuts.instance = steps.instance AND at_ns >= from_ns
        ASOF LEFT JOIN pauses ON cuts.instance = pauses.instance AND at_ns >= pauses.start_ns
    )
SELECT
    *,
    coalesce(sum(length_ns) FILTER (piece = 'step') OVER all_earlier, 0)::BIGINT AS busy_ns,
    coalesce(sum(length_ns) FILTER (piece IN ('pause', 'gap')) OVER earlier, 0)::BIGINT AS host_ns,
    coalesce(sum(length_ns) FILTER (piece = 'pause') OVER earlier, 0)::BIGINT AS pause_ns,
    coalesce(sum(length_ns) FILTER (piece = 'unknown') OVER earlier, 0)::BIGINT AS unknown_ns
FROM pieces
WINDOW
    earlier AS (PARTITION BY instance ORDER BY start_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING),
    all_earlier AS (ORDER BY instance, start_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);

CREATE MACRO _reading(clock_ns, is_running, since_ns, at_ns) AS clock_ns + if(is_running, at_ns - since_ns, 0);

-- Adds the clocks' readings to a table that has `instance`, `start_ns` and `end_ns`.
CREATE MACRO _on_clocks(intervals) AS TABLE
SELECT
    i.*,
    _reading(a.busy_ns, a.piece = 'step', a.start_ns, i.start_ns) AS busy_start_ns,
    _reading(b.busy_ns, b.piece = 'step', b.start_ns, i.end_ns) AS busy_end_ns,
    _reading(b.host_ns, b.piece IN ('pause', 'gap'), b.start_ns, i.end_ns)
        - _reading(a.host_ns, a.piece IN ('pause', 'gap'), a.start_ns, i.start_ns) AS host_ns,
    _reading(b.pause_ns, b.piece = 'pause', b.start_ns, i.end_ns)
        - _reading(a.pause_ns, a.piece = 'pause', a.start_ns, i.start_ns) AS pause_ns,
    _reading(b.unknown_ns, b.piece = 'unknown', b.start_ns, i.end_ns)
        - _reading(a.unknown_ns, a.piece = 'unknown', a.start_ns, i.start_ns) AS unknown_ns
FROM query_table(intervals) AS i
ASOF JOIN _timeline AS a ON i.instance = a.instance AND i.start_ns >= a.start_ns
ASOF JOIN _timeline AS b ON i.instance = b.instance AND i.end_ns >= b.start_ns;

-- Each step's busy time and its work. A query-key pair is the unit of attention's cost.
CREATE TABLE _step_work AS
WITH
    extents AS (
        SELECT step_no, instance, from_ns AS start_ns, to_ns AS end_ns, steps_missing_before FROM _step_extents
    ),
    work AS (
        SELECT
            step_no,
            count(*) FILTER (kind = 'decode') AS decode_seqs,
            sum(new_tokens) FILTER (kind = 'decode') AS decode_tokens,
            sum(context_tokens) FILTER (kind = 'decode') AS decode_context_tokens,
            count(*) FILTER (kind != 'decode') AS prompt_seqs,
            sum(new_tokens) FILTER (kind != 'decode') AS prompt_tokens,
            sum(new_tokens * (context_tokens + new_tokens / 2)) FILTER (kind != 'decode') AS prompt_pairs
        FROM _members
        GROUP BY step_no
    )
SELECT
    step.* EXCLUDE (host_ns, pause_ns, unknown_ns),
    busy_end_ns - busy_start_ns AS busy_ns,
    coalesce(decode_seqs, 0)::BIGINT AS decode_seqs,
    coalesce(decode_tokens, 0)::BIGINT AS decode_tokens,
    coalesce(decode_context_tokens, 0)::BIGINT AS decode_context_tokens,
    coalesce(prompt_seqs, 0)::BIGINT AS prompt_seqs,
    coalesce(prompt_tokens, 0)::BIGINT AS prompt_tokens,
    coalesce(prompt_pairs, 0)::BIGINT AS prompt_pairs
FROM _on_clocks(extents) AS step LEFT JOIN work USING (step_no);
