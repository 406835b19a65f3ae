-- A row of `Survey` for each of `_partitions`, from the spans of theirs that are in the store.

CREATE TEMP MACRO _placed(spans) AS TABLE
FROM query_table(spans) JOIN _partitions USING (resource_id) WHERE start_ns BETWEEN since_ns AND until_ns;

-- An open request is known by `request_arrived`, and lasts for as long as the partition does.
CREATE TEMP TABLE _listed_requests AS
WITH own AS (
    SELECT
        partition_no,
        trace_id,
        if(name = 'request', span_id, coalesce(parent_span_id, span_id)) AS span_id,
        _int(attributes, 'tracekit.request.key') AS key,
        _text(attributes, 'gen_ai.response.id') AS request_id,
        start_ns,
        if(name = 'request', end_ns, NULL) AS end_ns,
        last_ns
    FROM _placed('store.spans') WHERE name IN ('request', 'request_arrived') AND key IS NOT NULL
)
SELECT
    partition_no, 'tracekit' AS source, trace_id, span_id, coalesce(min(request_id), 'key-' || min(key)) AS request_id,
    min(start_ns) AS start_ns, coalesce(max(end_ns), max(last_ns)) AS end_ns
FROM own GROUP BY partition_no, trace_id, span_id
UNION ALL
SELECT partition_no, source, trace_id, span_id, request_id, start_ns, end_ns
FROM _placed('_request_spans') WHERE start_ns BETWEEN 1 AND 8e18 AND end_ns >= start_ns
UNION ALL
SELECT partition_no, 'client', trace_id, span_id, _client_request_id(attributes, span_id), start_ns, end_ns
FROM _placed('store.spans') WHERE name = 'client_request' AND _is_about_llm(attributes);

CREATE TEMP VIEW _surveys AS
WITH
    -- By the fullest source, as a client may write under its engine's resource.
    traffic AS (
        SELECT
            partition_no, source AS request_source, count(*) AS requests, min(start_ns) AS first_ns,
            quantile_disc(start_ns, 0.1) AS busy_ns,
            max(greatest(start_ns, end_ns)) AS last_ns, max(greatest(end_ns - start_ns, 0)) AS longest_ns
        FROM _listed_requests JOIN _sources USING (source) GROUP BY partition_no, source, rank
        QUALIFY rank = min(rank) OVER (PARTITION BY partition_no)
    ),
    transfers AS (
        SELECT partition_no, list_sort(list_distinct(list(_text(attributes, 'tracekit.transfer.to_instance')))) AS partners
        FROM _placed('store.spans') WHERE name = 'kv_transfer' GROUP BY ALL
    ),
    waits AS (
        SELECT partition_no, start_ns, end_ns, start_ns > max(end_ns) OVER (
            PARTITION BY partition_no ORDER BY start_ns, end_ns ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) IS NOT FALSE AS opens
        FROM _placed('store.spans') WHERE name = 'queue'
    ),
    backlogs AS (
        SELECT partition_no, list([start_ns, end_ns] ORDER BY start_ns) AS backlogs_ns
        FROM (
            SELECT partition_no, min(start_ns) AS start_ns, max(end_ns) AS end_ns
            FROM (SELECT *, sum(opens::INT) OVER (PARTITION BY partition_no ORDER BY start_ns, end_ns) AS nth FROM waits)
            GROUP BY partition_no, nth
        )
        WHERE end_ns - start_ns >= getvariable('long_backlog_ns') GROUP BY partition_no
    ),
    described AS (
        SELECT
            partition_no,
            min(given_id) AS instance,
            list(DISTINCT [_text(attributes, 'k8s.pod.name'), _text(attributes, 'host.name')]) AS places,
            min(source) AS known_source,
            min(run) AS run,
            min(_text(attributes, 'gen_ai.request.model')) AS model,
            min(_text(attributes, 'tracekit.engine.role')) AS role,
            max(_text(attributes, 'service.version')) AS version
        FROM _partitions JOIN _resources USING (resource_id) GROUP BY partition_no
    ),
    sourced AS (
        SELECT *, coalesce(request_source, known_source, if(role IS NULL, NULL, 'tracekit')) AS source
        FROM described JOIN _run_facts USING (run) LEFT JOIN traffic USING (partition_no)
    )
SELECT * EXCLUDE (request_source, known_source, role) REPLACE (
    coalesce(requests, 0) AS requests, coalesce(partners, []) AS partners, coalesce(backlogs_ns, []) AS backlogs_ns,
    if(source = 'tracekit', fleet, NULL) AS fleet
)
FROM sourced LEFT JOIN transfers USING (partition_no) LEFT JOIN backlogs USING (partition_no);
