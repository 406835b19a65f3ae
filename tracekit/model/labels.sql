-- What users select and group by: a request's own attributes, then its instance's, then its client's.

-- SGLang's instances have no resource of their own, so they take that of their requests.
CREATE TABLE _instance_labels AS
WITH
    owners AS (
        SELECT instance, resource_id FROM _run_resources SEMI JOIN _instances USING (instance)
        UNION
        SELECT instance, resource_id FROM _request_spans JOIN _all_requests USING (trace_id, span_id)
    ),
    entries AS (
        SELECT instance, unnest(_labels_of(attributes), recursive := true)
        FROM owners JOIN _resources USING (resource_id)
    )
SELECT instance, attribute, min(value) AS value FROM entries GROUP BY ALL;

CREATE VIEW _own_labels AS
WITH
    lists AS (
        SELECT request_no, 1 AS rank, labels FROM _digest_requests JOIN _all_requests USING (trace_id, span_id, key)
        UNION ALL
        SELECT request_no, 1, _labels_of(attributes) FROM _request_spans JOIN _all_requests USING (trace_id, span_id)
        UNION ALL
        SELECT request_no, 2, _labels_of(attributes)
        FROM _client_matches AS client JOIN _all_requests AS request
            ON coalesce(served_trace_id, client.trace_id) = request.trace_id
            AND coalesce(served_span_id, client.span_id) = request.span_id
    ),
    entries AS (SELECT request_no, rank, unnest(labels, recursive := true) FROM lists)
SELECT request_no, attribute, arg_min(value, (rank, value)) AS value FROM entries GROUP BY ALL;

CREATE VIEW _all_labels AS
FROM _own_labels
UNION ALL
SELECT request_no, attribute, value FROM _all_requests JOIN _instance_labels USING (instance)
ANTI JOIN _own_labels USING (request_no, attribute);

-- What an operator calls an instance: its pod or its host, with the id too where that is not enough.
CREATE TABLE _instance_names AS
WITH
    places AS (
        SELECT instance, min(nullif(value, '')) FILTER (attribute = 'k8s.pod.name') AS pod,
            min(nullif(value, '')) FILTER (attribute = 'host.name') AS host
        FROM _instance_labels GROUP BY instance
    ),
    placed AS (
        SELECT instance, pod, host, coalesce(pod, host) AS place FROM _instances LEFT JOIN places USING (instance)
    )
SELECT
    instance,
    pod,
    host,
    CASE WHEN place IS NULL THEN instance WHEN count(*)
        OVER (PARTITION BY place) = 1 THEN place ELSE place || '/' || instance END
        AS name
FROM placed;

-- Instances of one group are expected to take as long as each other over the same work.
CREATE TABLE _peer_groups AS
WITH facts AS (
    SELECT
        instance,
        min(value) FILTER (attribute = 'service.version') AS version,
        min(value) FILTER (attribute = 'tracekit.model.dtype') AS dtype
    FROM _instance_labels GROUP BY instance
)
SELECT
    instance,
    dense_rank() OVER (ORDER BY source, engine, model, dtype, parameters, weight_bytes, device, role, is_predicted)
        AS peer_group,
    version
FROM _instances LEFT JOIN facts USING (instance)
WHERE engine IS NOT NULL;
