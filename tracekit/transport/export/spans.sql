-- The run's spans with their clients', and the answer for each request as attributes.

CREATE OR REPLACE TEMP VIEW _ledger_attributes AS
WITH entries AS (
    SELECT request_no, 'tracekit.ledger.' || phase || '_ns' AS name, to_json(sum(ns)::BIGINT) AS value
    FROM _ledger GROUP BY request_no, phase
    UNION ALL
    SELECT request_no, 'tracekit.ledger.estimated_phases', to_json(list_sort(list(DISTINCT phase)))
    FROM _ledger WHERE is_estimate GROUP BY request_no
    UNION ALL
    SELECT request_no, 'tracekit.ttft_ns', to_json(ttft_ns) FROM _requests WHERE ttft_ns IS NOT NULL
    UNION ALL
    SELECT request_no, 'tracekit.worst_gap_ns', to_json(worst_gap_ns) FROM _requests WHERE worst_gap_ns IS NOT NULL
    UNION ALL
    SELECT request_no, 'tracekit.blame.interference_ns', to_json(interference_ns) FROM _blame WHERE interference_ns > 0
    UNION ALL
    SELECT request_no, 'tracekit.blame.queue_delay_ns', to_json(queue_delay_ns) FROM _blame WHERE queue_delay_ns > 0
)
SELECT trace_id, span_id, map_from_entries(list((name, value) ORDER BY name)) AS ledger
FROM entries JOIN _requests USING (request_no)
GROUP BY ALL;

CREATE OR REPLACE TEMP VIEW _run_spans AS
FROM store.spans
WHERE resource_id IN (SELECT resource_id FROM _run_resources)
    OR name = 'client_request' AND span_id IN (SELECT span_id FROM _clients);

CREATE OR REPLACE TEMP VIEW _exported_spans AS FROM _run_spans;
