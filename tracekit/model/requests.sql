-- Numbers the whole run's requests, and ties their waits and clients to them.

CREATE MACRO _clamp(at_ns, from_ns, to_ns) AS CASE WHEN at_ns IS NOT NULL THEN least(greatest(at_ns, from_ns), to_ns) END;

-- Stages may come from several clocks, so they are put in order here. Steps need no such help.
CREATE TABLE _all_requests AS
WITH
    firsts AS (
        SELECT * REPLACE (_clamp(first_token_ns, start_ns, end_ns) AS first_token_ns)
        FROM _source_requests WHERE key IS NULL
        QUALIFY row_number() OVER (PARTITION BY span_id ORDER BY start_ns) = 1
    ),
    middles AS (
        SELECT * REPLACE (
            _clamp(scheduled_ns, start_ns, least(first_token_ns, end_ns)) AS scheduled_ns,
            if(first_token_ns IS NULL, NULL, _clamp(last_token_ns, first_token_ns, end_ns)) AS last_token_ns
        )
        FROM firsts
    ),
    sound AS (
        SELECT * REPLACE (
            _clamp(queued_ns, start_ns, least(scheduled_ns, first_token_ns, end_ns)) AS queued_ns,
            _count(input_tokens) AS input_tokens,
            _count(output_tokens) AS output_tokens,
            _count(cached_tokens) AS cached_tokens
        )
        FROM middles
        UNION ALL
        FROM _source_requests WHERE key IS NOT NULL
    )
SELECT
    row_number() OVER (ORDER BY start_ns, instance, key, span_id) AS request_no,
    * REPLACE (coalesce(stream_instance, instance) AS stream_instance)
FROM sound;

CREATE TABLE _origin AS SELECT least(min(start_ns), (SELECT origin_ns FROM _excerpt)) AS origin_ns FROM _all_requests;

-- Requests that a pull brought along for those that were asked for. Their own steps may not all be here.
CREATE TABLE _unasked AS
SELECT request_no FROM _all_requests AS request
WHERE EXISTS (FROM _pulls) AND NOT EXISTS (
    FROM _pulls AS pull WHERE start_ns >= since_ns AND start_ns < until_ns AND coalesce(pull.trace_id = request.trace_id, true)
);

CREATE TABLE _all_waits AS
SELECT
    request_no,
    wait.* EXCLUDE (request_span_id, trace_id) REPLACE (
        coalesce(wait.instance, stream_instance) AS instance, coalesce(wait.span_id, request.span_id) AS span_id
    )
FROM _source_waits AS wait JOIN _all_requests AS request ON request_span_id = request.span_id
WHERE wait.end_ns >= wait.start_ns AND coalesce(wait.trace_id = request.trace_id, true);

INSERT INTO _source_problems
SELECT instance, 'request', 'with no time to first token', count(*)
FROM _all_requests WHERE key IS NULL AND first_token_ns IS NULL AND status = 'ok' AND output_tokens IS DISTINCT FROM 0
GROUP BY instance;

-- What the client saw of each request. Its clock may differ from the engine's, so only durations are kept.
CREATE TABLE _all_clients AS
SELECT
    request_no,
    client.span_id,
    client.end_ns - client.start_ns AS e2e_ns,
    _int(attributes, 'tracekit.client.send_delay_ns') AS send_delay_ns,
    coalesce(
        _ints(attributes, 'tracekit.client.token_offsets_ns')[1], _int(attributes, 'tracekit.client.first_token_offset_ns')
    ) AS ttft_ns,
    _client_status(attributes, status_code) AS status,
    status_message AS error,
    _ints(attributes, 'tracekit.client.token_offsets_ns') AS offsets_ns,
    list_max([offsets_ns[n + 1] - offsets_ns[n] FOR n IN range(1, len(offsets_ns))]) AS worst_gap_ns
FROM _client_matches AS client
JOIN _all_requests AS request ON served_trace_id = request.trace_id AND served_span_id = request.span_id
QUALIFY row_number() OVER (PARTITION BY request_no ORDER BY distance_ns) = 1;

-- Requests that this run's clients sent and that no engine recorded: a gateway may have turned them away.
CREATE VIEW _unserved_clients AS
SELECT span_id, start_ns, _client_status(attributes, status_code) AS status, status_message AS error
FROM _client_matches
WHERE served_span_id IS NULL AND NOT EXISTS (FROM _excerpt WHERE lacks_instances)
    AND resource_id IN (SELECT resource_id FROM _client_matches SEMI JOIN _all_clients USING (span_id));

-- A load tool's warm-up is no part of its result. Those requests still count as members of steps.
CREATE TABLE _warm_ups AS
SELECT request_no FROM _all_clients
WHERE span_id IN (SELECT span_id FROM _client_matches JOIN _resources USING (resource_id) WHERE is_warm_up)
QUALIFY count(*) OVER () < (SELECT count(*) FROM _all_requests);
