-- SGLang's tree: a root, a span for each thread that handled the request, and stages under those.

-- Separate pools give a request two roots. The decode side's has the output, so it stands for both.
CREATE TABLE _sglang_roots AS
WITH roots AS (
    SELECT *, coalesce(_text(attributes, 'bootstrap_room'), span_id) AS room, starts_with(name, 'prefill') AS is_prefill
    FROM _own_requests
)
SELECT
    trace_id,
    span_id AS root_id,
    if(
        bool_or(is_prefill) OVER in_room AND count(*) OVER in_room = 2,
        first(span_id ORDER BY is_prefill, span_id) OVER in_room,
        span_id
    ) AS span_id
FROM roots
WINDOW in_room AS (PARTITION BY room);

-- Every rank of a scheduler has its own copy of the spans, so only the lowest is kept.
CREATE TABLE _sglang_threads AS
WITH threads AS (
    SELECT
        root.span_id,
        thread.trace_id,
        thread.span_id AS thread_id,
        _text(attributes, 'thread_label') AS label,
        contains(label, 'Scheduler') AS is_scheduler,
        concat(left(_text(attributes, 'host_id'), 8), ':', _text(attributes, 'pid')) AS instance,
        (_int(attributes, 'pp_rank'), _int(attributes, 'tp_rank')) AS rank,
        root_id,
        status_code,
        end_ns
    FROM _spans AS thread JOIN _sglang_roots AS root ON thread.trace_id = root.trace_id AND parent_span_id = root_id
    WHERE label IS NOT NULL
)
FROM threads QUALIFY row_number() OVER (PARTITION BY root_id, label ORDER BY rank, thread_id) = 1;

CREATE TABLE _sglang_stages AS
WITH RECURSIVE tree AS (
    SELECT span_id, instance, label, trace_id, thread_id AS node_id, 0 AS depth FROM _sglang_threads
    UNION ALL
    SELECT tree.span_id, tree.instance, label, tree.trace_id, child.span_id, depth + 1
    FROM tree JOIN _spans AS child ON child.trace_id = tree.trace_id AND parent_span_id = node_id
    WHERE depth < 4
)
SELECT tree.span_id, tree.instance, label, name, start_ns, end_ns, events,
    _count(_int(attributes, 'decode_ct')) AS loop_no
FROM tree JOIN _spans AS node ON node.trace_id = tree.trace_id AND node.span_id = node_id
WHERE start_ns > 0;

-- An event may hang on any stage that holds its time, or on the thread.
CREATE TABLE _sglang_events AS
SELECT span_id, instance, event.time_ns, event.name, _text(event.attributes, 'bid') AS batch_id,
    _text(event.attributes, 'forward_mode') AS mode, _int(event.attributes, 'batch_size') AS batch_size
FROM (SELECT span_id, instance, unnest(events) AS event FROM _sglang_stages)
WHERE event.time_ns > 0;

CREATE TABLE _sglang_moments AS
SELECT
    span_id,
    arg_min(instance, start_ns) FILTER (name = 'prefill_forward') AS prefill_instance,
    max(instance) FILTER (label = 'Decode Scheduler') AS decode_instance,
    max(instance) FILTER (contains(label, 'Scheduler')) AS any_instance,
    max(end_ns) FILTER (name = 'tokenize') AS tokenized_ns,
    min(start_ns) FILTER (name = 'prefill_waiting') AS queued_ns,
    min(start_ns) FILTER (name = 'prefill_forward') AS scheduled_ns,
    min(end_ns) FILTER (name = 'prefill_forward') AS prefilled_ns,
    max(end_ns) FILTER (name = 'decode_transferred') AS transferred_ns,
    min(start_ns) FILTER (name = 'decode_forward') AS decoding_ns,
    max(end_ns) FILTER (name IN ('prefill_forward', 'decode_forward')) AS forwarded_ns,
    max(end_ns) FILTER (name = 'decode_loop') AS looped_ns,
    max(loop_no) + 1 - count(DISTINCT loop_no) AS missing_loops
FROM _sglang_stages
GROUP BY span_id;

-- The root's own latencies are the frontend's, which hears of an unstreamed request only every 50 tokens.
INSERT INTO _source_requests BY NAME
SELECT
    root.* EXCLUDE (attributes, events) REPLACE (
        coalesce(prefill_instance, any_instance, instance) AS instance,
        if(span_id IN (SELECT span_id FROM _sglang_threads WHERE status_code = 2 AND is_scheduler)
            AND finish_reason IS NULL, 'aborted', status) AS status,
        coalesce(prefilled_ns, first_token_ns) AS first_token_ns,
        coalesce(greatest(looped_ns, forwarded_ns), last_token_ns) AS last_token_ns
    ),
    decode_instance AS stream_instance,
    tokenized_ns,
    coalesce(queued_ns, scheduled_ns) AS queued_ns,
    scheduled_ns,
    true AS is_queued_between_steps
FROM _genai_requests AS root
SEMI JOIN _sglang_roots USING (span_id)
LEFT JOIN _sglang_moments USING (span_id);

-- Each forward pass that a request took part in, by when its result was handled.
CREATE TABLE _sglang_passes AS
WITH ends AS (
    SELECT
        span_id, instance, end_ns,
        min(start_ns) FILTER (name != 'decode_loop') AS start_ns,
        max(loop_no) AS loop_no,
        bool_or(name = 'decode_loop') AS is_decode,
        bool_or(name = 'prefill_forward') AS ends_prompt
    FROM _sglang_stages
    WHERE name IN ('chunked_prefill', 'prefill_forward', 'decode_loop')
    GROUP BY ALL
)
SELECT
    ends.*,
    CASE WHEN is_decode THEN 'decode' WHEN end_ns > prefilled_ns THEN 'recompute' ELSE 'prefill' END AS kind,
    -- A recomputation in chunks has no span around them, and its last chunk yields the token.
    is_decode OR ends_prompt OR end_ns > prefilled_ns AND coalesce(lead(is_decode) OVER in_order, true) AS has_token,
    coalesce(loop_no, 0) <= coalesce(max(loop_no) OVER earlier, -1) + 1 AS follows,
    row_number() OVER in_order AS pass_no
FROM ends JOIN _sglang_moments USING (span_id)
WINDOW
    in_order AS (PARTITION BY span_id, instance ORDER BY end_ns),
    earlier AS (PARTITION BY span_id, instance ORDER BY end_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);

-- A request's nth `schedule` event belongs to its nth pass. Overlap scheduling may add one at the end.
-- If the counts differ otherwise, spans are missing, and the other members must speak for those batches.
CREATE TABLE _sglang_scheduled AS
WITH scheduled AS (
    SELECT
        *,
        row_number() OVER (PARTITION BY span_id, instance ORDER BY time_ns) AS pass_no,
        count(*) OVER (PARTITION BY span_id, instance) AS num_scheduled
    FROM _sglang_events WHERE name = 'schedule' AND batch_id IS NOT NULL AND mode IS DISTINCT FROM 'prebuilt'
)
SELECT span_id, instance, pass_no, batch_id, time_ns
FROM scheduled JOIN _sglang_passes USING (span_id, instance, pass_no)
WINDOW own AS (PARTITION BY span_id, instance)
QUALIFY num_scheduled - count(*) OVER own <= 1 AND bool_and(time_ns <= end_ns AND follows) OVER own;

INSERT INTO _source_batch_members (request_span_id, instance, batch_id, kind, start_ns, end_ns, has_token)
SELECT span_id, instance, batch_id, kind, time_ns, end_ns, has_token
FROM _sglang_scheduled JOIN _sglang_passes USING (span_id, instance, pass_no);

-- Below level 3 there are no loops, and so no token times.
INSERT INTO _source_tokens
SELECT span_id, end_ns, follows, batch_id
FROM _sglang_passes LEFT JOIN _sglang_scheduled USING (span_id, instance, pass_no)
WHERE has_token AND EXISTS (FROM _sglang_passes WHERE is_decode);

-- There is no second waiting span after a retraction: the wait ends where the next prompt stage starts.
INSERT INTO _source_waits (request_span_id, state, start_ns, end_ns)
WITH
    retractions AS (
        SELECT span_id, time_ns, lead(time_ns) OVER (PARTITION BY span_id ORDER BY time_ns) AS next_ns
        FROM _sglang_events WHERE name = 'retract'
    ),
    returns AS (
        SELECT retraction.span_id, time_ns, min(start_ns) AS back_ns, max(end_ns) AS recomputed_ns
        FROM retractions AS retraction LEFT JOIN _sglang_passes AS pass
            ON pass.span_id = retraction.span_id AND start_ns >= time_ns AND coalesce(start_ns < next_ns, true)
        GROUP BY ALL
    )
SELECT span_id, wait.*
FROM returns JOIN _source_requests USING (span_id), (VALUES
    ('preempted', time_ns, coalesce(back_ns, if(status = 'ok', time_ns, end_ns))), ('recompute', back_ns, recomputed_ns)
) AS wait(state, from_ns, to_ns)
UNION ALL
SELECT span_id, 'kv_transfer', prefilled_ns, transferred_ns FROM _sglang_moments WHERE transferred_ns > prefilled_ns
UNION ALL
SELECT span_id, 'queue', transferred_ns, decoding_ns FROM _sglang_moments WHERE decoding_ns > transferred_ns;

INSERT INTO _source_problems
SELECT any_instance, 'decode_loop span', 'missing: decode_ct skips them, so the export queue may have overflowed',
    sum(missing_loops)
FROM _sglang_moments GROUP BY any_instance
UNION ALL
SELECT instance, 'request', 'with no scheduler stages, as when there are several tokenizer workers', count(*)
FROM _source_requests SEMI JOIN _sglang_roots USING (span_id) WHERE scheduled_ns IS NULL AND status = 'ok' GROUP BY instance
UNION ALL
SELECT instance, 'batch', 'with members that are not in the trace', count(*)
FROM (
    SELECT min(instance) AS instance FROM _sglang_events WHERE name = 'schedule'
    GROUP BY batch_id HAVING count(*) < max(batch_size)
)
GROUP BY instance;
