-- Gives each request that a task judged to the one partition that it arrived in, if that is among `_partitions`.

CREATE TEMP TABLE _own_requests_by_partition AS
WITH owners AS (
    SELECT request_no, start_ns, resource_id FROM _selected JOIN _run_resources USING (instance)
    UNION ALL
    SELECT request_no, span.start_ns, resource_id FROM _selected JOIN _request_spans AS span USING (trace_id, span_id)
)
SELECT request_no, min(partition_no) AS partition_no
FROM owners JOIN _partitions USING (resource_id) WHERE start_ns BETWEEN since_ns AND until_ns GROUP BY request_no;

-- The numbers come as text, since DuckDB takes a list one object at a time.
CREATE TEMP MACRO _own_hurt(request_nos) AS TABLE
FROM _hurt_requests JOIN _own_requests_by_partition USING (request_no)
WHERE request_no IN (SELECT unnest(request_nos::VARCHAR::BIGINT[]));

CREATE TEMP MACRO _tolls(request_nos, own_cause) AS TABLE
WITH
    hurt AS (FROM _own_hurt(request_nos)),
    costs AS (
        SELECT partition_no, charge.instance, ns FROM _placed_charges AS charge JOIN hurt USING (request_no)
        WHERE charge.cause = own_cause
        UNION ALL
        SELECT DISTINCT partition_no, instance, 0 FROM hurt
    ),
    placed AS (
        SELECT partition_no, map_from_entries(list((instance, ns) ORDER BY instance)) AS costs_ns
        FROM (SELECT partition_no, instance, sum(ns)::BIGINT AS ns FROM costs GROUP BY ALL) GROUP BY partition_no
    )
FROM placed JOIN (
    SELECT
        partition_no, count(*) AS requests, min(start_ns) AS first_arrival_ns, count(*) FILTER (violates) AS missed,
        count(*) FILTER (is_lost) AS unanswered
    FROM hurt GROUP BY partition_no
) USING (partition_no);

-- Misses make an incident if over 2% of requests have them, or ten among forty arrivals. Of any ten such, five fall
-- into one block of forty.
CREATE TEMP VIEW _partition_totals AS
WITH
    latencies AS (
        SELECT
            partition_no,
            (row_number() OVER (PARTITION BY partition_no ORDER BY instance, request_no) - 1) // 40 AS block,
            unnest(['ttft', 'tpot', 'itl']) AS target,
            unnest([
                greatest(client.ttft_ns, request.ttft_ns, if(output_tokens = 0, request.e2e_ns, NULL)),
                tpot_ns,
                greatest(request.worst_gap_ns, tpot_ns)
            ]) / 1e6 AS ms
        FROM _selected AS request JOIN _own_requests_by_partition USING (request_no)
        LEFT JOIN _clients AS client USING (request_no)
    ),
    bars AS (
        SELECT partition_no, target, quantile_disc(ms, 0.98) AS ms FROM latencies GROUP BY ALL
        UNION ALL
        SELECT partition_no, target, max(ms, 5)[5] FROM latencies GROUP BY partition_no, target, block
    ),
    highs AS (
        SELECT partition_no, map_from_entries(list((target, ms) ORDER BY target)) AS highs_ms
        FROM (SELECT partition_no, target, max(ms) AS ms FROM bars GROUP BY ALL) GROUP BY partition_no
    ),
    held AS (
        SELECT partition_no, instance FROM _own_requests_by_partition JOIN _stays USING (request_no)
        UNION
        SELECT partition_no, instance FROM _partitions JOIN _run_resources USING (resource_id)
    ),
    named AS (
        SELECT partition_no, map_from_entries(list((instance, coalesce(pod, host)) ORDER BY instance)) AS places
        FROM held JOIN _instance_names USING (instance) GROUP BY partition_no
    )
SELECT partition_no, coalesce(requests, 0) AS requests, coalesce(highs_ms, MAP {}) AS highs_ms, places
FROM named LEFT JOIN highs USING (partition_no)
LEFT JOIN (SELECT partition_no, count(*) AS requests FROM _own_requests_by_partition GROUP BY ALL) USING (partition_no);
