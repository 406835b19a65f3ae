-- Reading attributes, and the runs that a store holds.

-- A value of the wrong type reads as null, like a missing one.
CREATE MACRO _text(attributes, name) AS attributes[name] ->> '$';
CREATE MACRO _int(attributes, name) AS try_cast(attributes[name] AS BIGINT);
CREATE MACRO _real(attributes, name) AS try_cast(attributes[name] AS DOUBLE);
CREATE MACRO _flag(attributes, name) AS try_cast(attributes[name] AS BOOLEAN);
CREATE MACRO _ints(attributes, name) AS try_cast(attributes[name] AS BIGINT[]);
CREATE MACRO _texts(attributes, name) AS try_cast(attributes[name] AS VARCHAR[]);

CREATE TABLE _resources AS
SELECT
    resource_id,
    coalesce(nullif(_text(attributes, 'tracekit.run.name'), ''), 'unnamed') AS run,
    coalesce(_text(attributes, 'service.instance.id'), hex(resource_id)) AS instance,
    attributes
FROM store.resources;

CREATE MACRO _client_status(attributes, status_code) AS
    coalesce(_text(attributes, 'tracekit.request.status'), if(status_code = 2, 'failed', 'ok'));

-- A client span goes to its own child if the store has one. Otherwise, since replayed workloads repeat
-- their ids, it goes to the request with its id that is nearest in time and has no client of its own.
CREATE TABLE _client_matches AS
WITH
    clients AS (
        SELECT *, _text(attributes, 'gen_ai.response.id') AS request_id FROM store.spans WHERE name = 'client_request'
    ),
    served AS (
        SELECT
            trace_id AS served_trace_id,
            if(name = 'request', span_id, parent_span_id) AS served_span_id,
            max(parent_span_id) FILTER (name = 'request') AS caller_span_id,
            min(start_ns) AS served_ns,
            min(_text(attributes, 'gen_ai.response.id')) AS request_id
        FROM store.spans
        WHERE name IN ('request', 'request_arrived') AND EXISTS (FROM clients)
        GROUP BY 1, 2
    ),
    by_parent AS (
        SELECT trace_id, span_id, served_trace_id, served_span_id, 0 AS distance_ns
        FROM clients JOIN served ON trace_id = served_trace_id AND span_id = caller_span_id
    ),
    by_id AS (
        SELECT trace_id, span_id, served_trace_id, served_span_id, 1 + abs(start_ns - served_ns) AS distance_ns
        FROM clients ANTI JOIN by_parent USING (trace_id, span_id)
        JOIN (FROM served ANTI JOIN by_parent USING (served_trace_id, served_span_id)) USING (request_id)
        QUALIFY row_number() OVER (PARTITION BY trace_id, span_id ORDER BY distance_ns) = 1
    )
FROM clients LEFT JOIN (FROM by_parent UNION ALL FROM by_id) USING (trace_id, span_id);

-- A client's spans belong to their requests' run. They are a run of their own only if none has a request.
CREATE TABLE _runs AS
WITH
    served AS (
        SELECT DISTINCT run
        FROM store.spans AS span JOIN _resources USING (resource_id)
        WHERE name IN ('request', 'request_arrived') AND _int(span.attributes, 'tracekit.request.key') IS NOT NULL
    ),
    alone AS (
        SELECT run FROM _client_matches JOIN _resources USING (resource_id) GROUP BY run HAVING count(served_span_id) = 0
    )
SELECT run, 'engine' AS source FROM served
UNION ALL
SELECT run, 'client' FROM alone ANTI JOIN served USING (run);
