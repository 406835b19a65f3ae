-- Outlines as requests, tokens, steps and members.

CREATE MACRO _clamp(at_ns, from_ns, to_ns) AS CASE WHEN at_ns IS NOT NULL THEN least(greatest(at_ns, from_ns), to_ns) END;

-- Moments come from several clocks, so they are put in order here. With no first token, it never got past the queue.
CREATE TABLE _outlines AS
WITH
    firsts AS (
        SELECT * REPLACE (_clamp(first_token_ns, start_ns, end_ns) AS first_token_ns)
        FROM _raw_outlines QUALIFY row_number() OVER (PARTITION BY span_id ORDER BY start_ns) = 1
    ),
    middles AS (
        SELECT * REPLACE (
            _clamp(scheduled_ns, start_ns, least(first_token_ns, end_ns)) AS scheduled_ns,
            if(first_token_ns IS NULL, NULL, _clamp(last_token_ns, first_token_ns, end_ns)) AS last_token_ns
        )
        FROM firsts
    )
SELECT
    row_number() OVER (ORDER BY start_ns, instance, span_id) AS request_no,
    * REPLACE (
        _clamp(queued_ns, start_ns, least(scheduled_ns, first_token_ns, end_ns)) AS queued_ns,
        coalesce(stream_instance, instance) AS stream_instance,
        _count(input_tokens) AS input_tokens,
        _count(output_tokens) AS output_tokens,
        _count(cached_tokens) AS cached_tokens
    )
FROM middles;

INSERT INTO _instances BY NAME
SELECT
    instance,
    (SELECT first(run ORDER BY own.instance != seen.instance, run) FROM _run_resources AS own) AS run,
    nullif((FROM _dialect), 'client') AS engine,
    false AS is_predicted,
    coalesce(mode(model), (SELECT min(_text(attributes, 'gen_ai.request.model')) FROM _run_resources)) AS model,
    max(end_ns) AS last_record_ns
FROM (SELECT unnest([instance, stream_instance]) AS instance, model, end_ns FROM _outlines) AS seen
GROUP BY instance;

-- With overlap scheduling a batch is scheduled while the one before it runs, so it counts from that one's end.
CREATE TABLE _batches AS
WITH extents AS (
    SELECT instance, batch_id, min(start_ns) AS scheduled_ns, min(end_ns) AS done_ns FROM _raw_members GROUP BY ALL
)
SELECT
    row_number() OVER (ORDER BY instance, scheduled_ns) AS step_no,
    row_number() OVER in_order - 1 AS step_id,
    instance,
    batch_id,
    greatest(scheduled_ns, max(done_ns) OVER (in_order ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)) AS start_ns,
    greatest(done_ns, start_ns) AS end_ns
FROM extents
WINDOW in_order AS (PARTITION BY instance ORDER BY scheduled_ns);

-- No span says how many tokens a chunk had, so a prompt is divided evenly.
INSERT INTO _members BY NAME
WITH counted AS (
    SELECT
        step_no, request_no, kind, has_token, input_tokens, cached_tokens,
        sum(has_token::INT) OVER (PARTITION BY request_no ORDER BY member.end_ns) - has_token::INT AS tokens_before
    FROM _raw_members AS member JOIN _batches USING (instance, batch_id) JOIN _outlines USING (span_id)
)
SELECT
    step_no,
    request_no,
    request_no AS key,
    kind,
    if(kind = 'decode', 1, (input_tokens + tokens_before - coalesce(cached_tokens, 0)) // count(*) OVER same_token)
        AS new_tokens,
    if(kind = 'decode', input_tokens + tokens_before - 1, NULL) AS context_tokens,
    has_token::INT AS output_tokens
FROM counted
WINDOW same_token AS (PARTITION BY request_no, tokens_before);

INSERT INTO _steps BY NAME
SELECT
    step_no, step_id, instance, start_ns, end_ns,
    end_ns - start_ns AS busy_ns,
    count(*) FILTER (kind = 'decode') AS decode_seqs,
    decode_seqs AS decode_tokens,
    coalesce(sum(context_tokens), 0) AS decode_context_tokens,
    count(*) - decode_seqs AS prompt_seqs,
    coalesce(sum(new_tokens) FILTER (kind != 'decode'), 0) AS prompt_tokens,
    if(prompt_seqs = 0, busy_ns, 0) AS decode_ns,
    busy_ns - decode_ns AS prompt_ns,
    prompt_seqs > 0 AS is_estimate
FROM _batches JOIN _members USING (step_no)
GROUP BY step_no, step_id, instance, start_ns, end_ns;

INSERT INTO _tokens BY NAME
SELECT
    request_no,
    row_number() OVER in_order AS token_no,
    step_no,
    time_ns,
    if(follows, time_ns - lag(time_ns) OVER in_order, NULL) AS gap_ns,
    token_no = 1 AS is_first
FROM _raw_tokens JOIN _outlines USING (span_id) LEFT JOIN (SELECT batch_id, step_no FROM _batches) USING (batch_id)
WINDOW in_order AS (PARTITION BY request_no ORDER BY time_ns);

INSERT INTO _requests BY NAME
WITH gaps AS (
    SELECT request_no, max(gap_ns) AS worst_gap_ns, arg_max(step_no, gap_ns) AS worst_gap_step_no FROM _tokens GROUP BY ALL
)
SELECT
    request_no, request_id, instance, trace_id, span_id, status, finish_reason, start_ns, end_ns,
    input_tokens, cached_tokens, queued_ns, tokenized_ns, first_token_ns, last_token_ns, worst_gap_ns, worst_gap_step_no,
    request_no AS key,
    outline.output_tokens AS reported_tokens,
    coalesce(outline.output_tokens, if(first_token_ns IS NULL AND status != 'ok', 0, NULL)) AS output_tokens,
    outline.output_tokens AS seen_tokens,
    first_token_ns IS NOT NULL AS saw_first_token,
    false AS lacks_tokens,
    first_token_ns - start_ns AS ttft_ns,
    if(outline.output_tokens > 1, (last_token_ns - first_token_ns) / (outline.output_tokens - 1), NULL) AS tpot_ns,
    end_ns - start_ns AS e2e_ns
FROM _outlines AS outline LEFT JOIN gaps USING (request_no);

CREATE TABLE _outline_waits AS
SELECT request_no, state, wait.start_ns, wait.end_ns
FROM _raw_waits AS wait JOIN _outlines USING (span_id) WHERE wait.end_ns >= wait.start_ns;

INSERT INTO _preemptions BY NAME
SELECT request_no, stream_instance AS instance, span_id, wait.start_ns, wait.end_ns
FROM _outline_waits AS wait JOIN _outlines USING (request_no) WHERE state = 'preempted';

INSERT INTO _raw_problems
SELECT 'request', 'with no time to first token', count(*)
FROM _outlines WHERE first_token_ns IS NULL AND status = 'ok' AND output_tokens IS DISTINCT FROM 0;
