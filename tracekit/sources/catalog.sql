-- The runs that a store holds, and which request each client span belongs to.

-- A client span goes to its own child if the store has one. Otherwise, since replayed workloads repeat
-- their ids, it goes to the request with its id that is nearest in time and has no client of its own.
-- `vllm bench serve` keeps no ids, but ends each with the request's index.
CREATE TABLE _client_matches AS
WITH
    clients AS (
        SELECT *, _bare_id(_text(attributes, 'gen_ai.response.id')) AS request_id
        FROM store.spans WHERE name = 'client_request' AND _is_about_llm(attributes)
    ),
    served AS (
        SELECT
            trace_id AS served_trace_id, span_id AS served_span_id, caller_span_id, start_ns AS served_ns,
            _bare_id(request_id) AS request_id, end_ns - start_ns AS served_e2e_ns, output_tokens
        FROM _digest_requests WHERE EXISTS (FROM clients)
        UNION ALL
        SELECT
            trace_id, span_id, parent_span_id, start_ns, _bare_foreign_id(request_id), end_ns - start_ns,
            _int(attributes, 'gen_ai.usage.completion_tokens')
        FROM _request_spans WHERE EXISTS (FROM clients)
    ),
    by_parent AS (
        SELECT trace_id, span_id, served_trace_id, served_span_id, 0 AS distance_ns
        FROM clients JOIN served ON trace_id = served_trace_id AND span_id = caller_span_id
    ),
    free_clients AS (FROM clients ANTI JOIN by_parent USING (trace_id, span_id)),
    free_served AS (FROM served ANTI JOIN by_parent USING (served_trace_id, served_span_id)),
    by_id AS (
        SELECT trace_id, span_id, served_trace_id, served_span_id, 1 + abs(start_ns - served_ns) AS distance_ns
        FROM free_clients JOIN free_served USING (request_id)
        UNION ALL
        SELECT trace_id, span_id, served_trace_id, served_span_id, 1 + abs(end_ns - start_ns - served_e2e_ns)
        FROM free_clients JOIN free_served
            ON _text(attributes, 'tracekit.client.index') = regexp_extract(free_served.request_id, '\d+$')
            AND _int(attributes, 'gen_ai.usage.output_tokens') = output_tokens
    ),
    nearest AS (FROM by_id QUALIFY row_number() OVER (PARTITION BY trace_id, span_id ORDER BY distance_ns) = 1)
FROM clients LEFT JOIN (FROM by_parent UNION ALL FROM nearest) USING (trace_id, span_id);

-- A client's spans belong to their requests' run. They are a run of their own only if none has a request.
CREATE TABLE _runs AS
WITH candidates AS (
    SELECT run, 'tracekit' AS source
    FROM _digest_processes SEMI JOIN _digest_requests USING (process_id) JOIN _resources USING (writer_id)
    UNION
    SELECT run, span.source FROM _request_spans AS span JOIN _resources USING (resource_id)
    UNION
    SELECT run, 'client' FROM _client_matches JOIN _resources USING (resource_id)
    GROUP BY run HAVING count(served_span_id) = 0
),
recorded AS (
    SELECT run, coalesce(list(source) FILTER (source != 'client'), ['client']) AS sources FROM candidates GROUP BY run
)
SELECT * REPLACE (if(list_contains(sources, 'tracekit'), fleet, NULL) AS fleet) FROM recorded JOIN _run_facts USING (run);
