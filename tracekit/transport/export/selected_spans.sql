-- Narrows `_exported_spans` to the selected requests' own, and their engines' timelines while they lived.

CREATE OR REPLACE TEMP VIEW _exported_spans AS
WITH
    -- Requests can share their caller's trace.
    other_requests AS (SELECT trace_id, span_id FROM _all_requests ANTI JOIN _picked USING (request_no)),
    own AS (
        FROM _run_spans AS span SEMI JOIN _picked USING (trace_id)
        ANTI JOIN other_requests USING (trace_id, span_id)
        ANTI JOIN other_requests AS parent ON span.trace_id = parent.trace_id AND span.parent_span_id = parent.span_id
        WHERE name != 'client_request'
    ),
    timeline AS (FROM _spans WHERE name IN ('engine_step', 'host_pause')),
    lives AS (
        SELECT stay.instance, min(start_ns) AS since_ns, max(end_ns) AS until_ns
        FROM _picked JOIN _all_stays AS stay USING (request_no) GROUP BY ALL
    ),
    -- Steps of detail `changes` can be read only from a full list on.
    periods AS (
        SELECT
            instance,
            coalesce(
                max(start_ns) FILTER (start_ns <= since_ns AND map_contains(attributes, 'tracekit.step.members')), since_ns
            ) AS from_ns,
            until_ns
        FROM lives JOIN timeline USING (instance)
        GROUP BY instance, since_ns, until_ns
    )
FROM own
UNION ALL BY NAME
FROM _run_spans WHERE name = 'client_request' AND span_id IN (SELECT span_id FROM clients)
UNION ALL BY NAME
SELECT timeline.* EXCLUDE instance FROM timeline JOIN periods USING (instance)
WHERE end_ns > from_ns AND start_ns <= until_ns;
