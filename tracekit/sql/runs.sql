-- Reading attributes, and the runs that a store holds.

-- A value of the wrong type reads as null, like a missing one.
CREATE MACRO _text(attributes, name) AS attributes[name] ->> '$';
CREATE MACRO _int(attributes, name) AS try_cast(attributes[name] AS BIGINT);
CREATE MACRO _real(attributes, name) AS try_cast(attributes[name] AS DOUBLE);
CREATE MACRO _flag(attributes, name) AS try_cast(attributes[name] AS BOOLEAN);
CREATE MACRO _ints(attributes, name) AS try_cast(attributes[name] AS BIGINT[]);
CREATE MACRO _texts(attributes, name) AS try_cast(attributes[name] AS VARCHAR[]);

-- Any service may happen to use a span's name. One that has nothing to say of an LLM is not a request.
CREATE MACRO _is_about_llm(attributes) AS
    len([key FOR key IN map_keys(attributes) IF starts_with(key, 'gen_ai.') OR starts_with(key, 'tracekit.')]) > 0;

-- Other engines' request spans. `service.name` is not reliable, so the attributes decide.
CREATE TABLE _foreign_spans AS
SELECT *, CASE
    WHEN name != 'llm_request' THEN 'sglang'
    WHEN attributes['gen_ai.latency.time_in_model_prefill'] IS NOT NULL THEN 'vllm'
    WHEN attributes['gen_ai.usage.num_sequences'] IS NOT NULL THEN 'vllm'
    WHEN attributes['gen_ai.latency.kv_cache_transfer_time'] IS NOT NULL THEN 'trtllm'
    WHEN regexp_full_match(attributes['gen_ai.request.id']::VARCHAR, '\d+') THEN 'trtllm'
    ELSE 'vllm'
END AS dialect
FROM store.spans
WHERE name = 'llm_request' AND _is_about_llm(attributes) OR contains(name, 'Req ') AND _text(attributes, 'rid') IS NOT NULL
    AND coalesce(_text(attributes, 'module'), 'sglang::request') = 'sglang::request';

-- Each of SGLang's processes has a resource of its own, and only one of them has the requests.
CREATE TABLE _resources AS
WITH
    signs AS (
        SELECT resource_id, dialect FROM _foreign_spans
        UNION
        SELECT resource_id, 'sglang' FROM store.spans WHERE contains(name, 'pid:') AND attributes['thread_label'] IS NOT NULL
    ),
    dialects AS (SELECT resource_id, min(dialect) AS dialect FROM signs GROUP BY resource_id)
SELECT
    resource_id,
    coalesce(nullif(_text(attributes, 'tracekit.run.name'), ''), dialect, 'unnamed') AS run,
    coalesce(_text(attributes, 'service.instance.id'), hex(resource_id)) AS given_id,
    coalesce(
        _text(attributes, 'tracekit.instance.life'),
        concat_ws(' ', attributes['host.name'], attributes['k8s.pod.name'], attributes['process.pid'])
    ) AS life,
    attributes
FROM store.resources LEFT JOIN dialects USING (resource_id);

CREATE MACRO _client_status(attributes, status_code) AS
    coalesce(_text(attributes, 'tracekit.request.status'), if(status_code = 2, 'failed', 'ok'));

-- vLLM puts a prefix on the id that it was sent, and in its spans, a completion's prompt number after it.
CREATE MACRO _bare_id(id) AS regexp_replace(id, '^(chat)?cmpl-', '');
CREATE MACRO _bare_foreign_id(id) AS _bare_id(if(starts_with(id, 'cmpl-'), regexp_replace(id, '-\d+$', ''), id));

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
            trace_id AS served_trace_id,
            if(name = 'request', span_id, parent_span_id) AS served_span_id,
            max(parent_span_id) FILTER (name = 'request') AS caller_span_id,
            min(start_ns) AS served_ns,
            min(_bare_id(_text(attributes, 'gen_ai.response.id'))) AS request_id,
            max(end_ns - start_ns) AS served_e2e_ns,
            max(_int(attributes, 'gen_ai.usage.output_tokens')) AS output_tokens
        FROM store.spans
        WHERE name IN ('request', 'request_arrived') AND EXISTS (FROM clients)
        GROUP BY 1, 2
        UNION ALL
        SELECT
            trace_id, span_id, parent_span_id, start_ns,
            _bare_foreign_id(coalesce(_text(attributes, 'gen_ai.request.id'), _text(attributes, 'rid'))),
            end_ns - start_ns, _int(attributes, 'gen_ai.usage.completion_tokens')
        FROM _foreign_spans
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
-- Where a run has spans of several dialects, the fullest is read.
CREATE TABLE _runs AS
WITH candidates AS (
    SELECT run, 'tracekit' AS dialect, 1 AS rank
    FROM store.spans AS span JOIN _resources USING (resource_id)
    WHERE name IN ('request', 'request_arrived') AND _int(span.attributes, 'tracekit.request.key') IS NOT NULL
    UNION
    SELECT run, dialect, 2 FROM _foreign_spans JOIN _resources USING (resource_id)
    UNION
    SELECT run, 'client', 3 FROM _client_matches JOIN _resources USING (resource_id)
    GROUP BY run HAVING count(served_span_id) = 0
),
facts AS (
    SELECT
        run,
        bool_or(coalesce(_flag(attributes, 'tracekit.run.predicted'), false)) AS is_predicted,
        -- An engine with neither a name nor a file calls its run after the time.
        bool_or(_flag(attributes, 'tracekit.run.unnamed')) OR run ~ '\d{4}-\d\d-\d\d-\d{6}' AS is_unnamed,
        list_sort(list_distinct(list(_text(attributes, 'gen_ai.request.model')))) AS models
    FROM _resources
    GROUP BY run
)
SELECT
    run,
    dialect,
    coalesce(is_predicted, false) AS is_predicted,
    run = 'aiperf-warmup' AS is_warm_up,
    -- Runs that nobody named, of one model, are one service.
    if(is_unnamed AND dialect = 'tracekit' AND NOT is_predicted, 'servers of ' || models::VARCHAR, NULL) AS fleet
FROM (SELECT run, first(dialect ORDER BY rank, dialect) AS dialect FROM candidates GROUP BY run)
LEFT JOIN facts USING (run);
