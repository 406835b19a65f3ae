-- Batches and token times, for the instances whose steps are not recorded.

-- With overlap scheduling a batch is scheduled while the one before it runs, so it counts from that one's end.
CREATE TABLE _batches AS
WITH extents AS (
    SELECT member.instance, batch_id, min(member.start_ns) AS scheduled_ns, min(member.end_ns) AS done_ns,
        min(step_id) AS given_id
    FROM _source_batch_members AS member SEMI JOIN _instances USING (instance)
    GROUP BY ALL
)
SELECT
    (SELECT coalesce(sum(steps), 0) FROM _step_offsets)::BIGINT + row_number() OVER (ORDER BY instance, scheduled_ns) AS step_no,
    coalesce(given_id, row_number() OVER in_order - 1) AS step_id,
    instance,
    batch_id,
    greatest(scheduled_ns, max(done_ns) OVER (in_order ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)) AS start_ns,
    greatest(done_ns, start_ns) AS end_ns
FROM extents
WINDOW in_order AS (PARTITION BY instance ORDER BY scheduled_ns);

-- Where no span says how many tokens a chunk had, a prompt is divided evenly.
CREATE TABLE _batch_members AS
WITH counted AS (
    SELECT
        step_no, member.instance, request_no, kind, has_token, input_tokens, cached_tokens, new_tokens AS given_tokens,
        sum(has_token::INT) OVER (PARTITION BY request_no ORDER BY member.end_ns) - has_token::INT AS tokens_before
    FROM _source_batch_members AS member JOIN _batches USING (instance, batch_id)
    JOIN _all_requests ON span_id = request_span_id
)
SELECT
    step_no,
    instance,
    request_no,
    kind,
    coalesce(
        given_tokens,
        if(kind = 'decode', 1, (input_tokens + tokens_before - coalesce(cached_tokens, 0)) // count(*) OVER same_token)
    )::BIGINT AS new_tokens,
    if(kind = 'decode', input_tokens + tokens_before - 1, NULL)::BIGINT AS context_tokens,
    has_token::BIGINT AS output_tokens
FROM counted
WINDOW same_token AS (PARTITION BY request_no, tokens_before);

-- Where an instance's spans have no token times and its clients' do, the clients' gaps stand in.
CREATE TABLE _timed_tokens AS
WITH
    borrowers AS (
        SELECT request_no, first_token_ns, offsets_ns
        FROM _all_clients AS client JOIN _all_requests USING (request_no) JOIN _instances USING (instance)
        WHERE NOT list_contains(abilities, 'token_times') AND first_token_ns IS NOT NULL AND list_min(offsets_ns) >= 0
            AND list_max(offsets_ns) <= client.e2e_ns AND offsets_ns = list_sort(offsets_ns)
    ),
    tokens AS (
        SELECT request_no, step_no, time_ns, follows, false AS is_borrowed
        FROM _source_tokens JOIN _all_requests ON span_id = request_span_id
        LEFT JOIN (SELECT batch_id, step_no FROM _batches) USING (batch_id)
        ANTI JOIN borrowers USING (request_no)
        UNION ALL
        SELECT request_no, NULL, first_token_ns + unnest(offsets_ns) - offsets_ns[1], true, true FROM borrowers
    )
SELECT
    request_no,
    row_number() OVER in_order AS token_no,
    step_no,
    time_ns,
    if(follows, time_ns - lag(time_ns) OVER in_order, NULL) AS gap_ns,
    is_borrowed
FROM tokens
WINDOW in_order AS (PARTITION BY request_no ORDER BY time_ns);

DROP TABLE _source_requests;
DROP TABLE _source_waits;
DROP TABLE _source_tokens;
DROP TABLE _source_batch_members;
