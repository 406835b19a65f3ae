-- Times the requests of `untimed_instances` by their own chunk and decode spans.

-- A span does not count the tokens that it made. A chunk makes one if it gets further than any step before it.
CREATE TEMP TABLE own_steps AS
WITH
    typed AS (
        SELECT
            request.span_id AS request_span_id,
            request.trace_id,
            span.instance,
            span.start_ns,
            greatest(span.start_ns, span.end_ns) AS end_ns,
            input_tokens,
            _int(attributes, 'tracekit.step.id') AS step_id,
            _count(_int(attributes, 'tracekit.new_tokens')) AS new_tokens,
            _count(_int(attributes, 'tracekit.context_tokens')) AS context_tokens,
            CASE WHEN name = 'decode_step' THEN 'decode' WHEN _flag(attributes, 'tracekit.recompute') THEN 'recompute'
                ELSE 'prefill' END AS kind
        FROM _spans AS span
        JOIN _source_requests AS request ON span.trace_id = request.trace_id AND parent_span_id = request.span_id
        WHERE name IN ('prefill_chunk', 'decode_step') AND span.instance IN (FROM untimed_instances)
            AND step_id >= 0 AND new_tokens + context_tokens IS NOT NULL
            AND (status = 'ok' OR span.end_ns <= request.end_ns)
        QUALIFY row_number() OVER (PARTITION BY request.span_id, span.instance, step_id ORDER BY span.span_id) = 1
    ),
    -- Drafts may be thrown away.
    reached AS (SELECT *, context_tokens + if(kind = 'decode', 1, new_tokens) AS sure_tokens FROM typed)
SELECT
    *,
    instance || ' ' || step_id AS batch_id,
    kind = 'decode' OR sure_tokens >= input_tokens AND sure_tokens > max(sure_tokens) OVER earlier IS NOT FALSE IS TRUE
        AS has_token,
    lag(end_ns) OVER in_order AS last_end_ns,
    lag(instance) OVER in_order = instance AND lag(step_id) OVER in_order = step_id - 1 AS is_next,
    -- A jump in its context shows that spans are lost. After a preemption, the cache may explain one.
    coalesce(
        context_tokens > lag(context_tokens + new_tokens) OVER in_order AND kind != 'recompute', kind = 'decode'
    ) AS follows_hole
FROM reached
WINDOW
    in_order AS (PARTITION BY request_span_id ORDER BY end_ns, step_id),
    earlier AS (PARTITION BY request_span_id ORDER BY end_ns, step_id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING);

CREATE TEMP TABLE own_stages AS
SELECT
    request_span_id AS span_id,
    min(start_ns) AS scheduled_ns,
    min(end_ns) FILTER (has_token AND kind != 'decode' AND sure_tokens = input_tokens) AS first_token_ns,
    max(end_ns) FILTER (has_token) AS last_token_ns,
    max(end_ns) AS last_step_ns,
    arg_max(instance, end_ns) AS stream_instance,
    max(context_tokens + new_tokens) AS most_tokens,
    count(*) FILTER (has_token) AS tokens,
    bool_or(follows_hole) AS has_hole
FROM own_steps
GROUP BY ALL;

UPDATE _source_requests AS request SET
    scheduled_ns = stage.scheduled_ns,
    first_token_ns = least(stage.first_token_ns, if(stage.first_token_ns IS NULL, NULL, end_ns)),
    last_token_ns = least(stage.last_token_ns, if(stage.last_token_ns IS NULL, NULL, end_ns)),
    stream_instance = stage.stream_instance,
    output_tokens = coalesce(output_tokens, tokens)
FROM own_stages AS stage WHERE request.span_id = stage.span_id;

UPDATE _source_requests SET
    source = getvariable('source'),
    mixes_steps = true,
    queued_ns = coalesce(queued_ns, if(scheduled_ns IS NULL AND status IN ('refused', 'aborted', 'failed'), end_ns, NULL))
WHERE instance IN (FROM untimed_instances);

UPDATE _step_writers SET source = getvariable('source') WHERE instance IN (FROM untimed_instances);

-- The stages stand for its first wait, of which the step then running is an ordinary part.
DELETE FROM _source_waits AS wait USING _source_requests AS request
WHERE wait.request_span_id = request.span_id AND request.instance IN (FROM untimed_instances)
    AND state = 'queue' AND wait.start_ns = queued_ns AND abs(wait.end_ns - scheduled_ns) <= 1000;

CREATE TEMP TABLE short_requests AS
SELECT span_id, instance, last_step_ns, end_ns, has_hole, most_tokens < input_tokens + output_tokens - 1 AS lacks_end
FROM _source_requests JOIN own_stages USING (span_id);

INSERT INTO _source_waits (request_span_id, instance, state, start_ns, end_ns)
SELECT request_span_id, instance, 'recompute', start_ns, end_ns FROM own_steps WHERE kind = 'recompute'
UNION ALL
SELECT request_span_id, instance, if(follows_hole, 'unexplained', 'host'), last_end_ns, start_ns
FROM own_steps WHERE (follows_hole OR is_next) AND start_ns > last_end_ns
UNION ALL
SELECT span_id, instance, 'unexplained', last_step_ns, end_ns FROM short_requests WHERE lacks_end;

INSERT INTO _source_batch_members BY NAME
SELECT request_span_id, instance, batch_id, kind, start_ns, end_ns, has_token, step_id, new_tokens FROM own_steps;

INSERT INTO _source_tokens
SELECT request_span_id, end_ns, NOT follows_hole, batch_id FROM own_steps WHERE has_token;

-- Steps that are not read are not missed either.
DELETE FROM _source_problems WHERE instance IN (FROM untimed_instances) AND noun IN ('step', 'step span');

INSERT INTO _source_problems
SELECT instance, 'incomplete request', 'with chunk or decode spans missing', count(*)
FROM _source_requests LEFT JOIN short_requests USING (span_id, instance)
WHERE instance IN (FROM untimed_instances) AND coalesce(has_hole OR lacks_end, output_tokens > 0)
GROUP BY instance;

DROP TABLE own_steps;
DROP TABLE own_stages;
DROP TABLE short_requests;
