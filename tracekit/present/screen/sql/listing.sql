-- A row for each request, with what the diagnosis made of it. It needs the tables of the search for incidents.

CREATE OR REPLACE TEMP TABLE _new_listing AS
WITH
    stays AS (SELECT request_no, arg_max(instance, since_ns) AS last_instance FROM _stays GROUP BY request_no),
    hurt AS (
        SELECT request_no, cause FROM _hurt_requests
        WHERE is_hurt OR request_no IN (SELECT unnest(getvariable('hurt_in_incidents')))
    ),
    losses AS (
        SELECT request_no, list({'cause': cause, 'instance': instance, 'ms': ns / 1e6} ORDER BY ns DESC, cause) AS losses
        FROM (SELECT request_no, cause, instance, sum(ns) AS ns FROM _placed_charges GROUP BY ALL)
        SEMI JOIN hurt USING (request_no) GROUP BY request_no
    ),
    ranks AS (SELECT request_no, row_number() OVER () AS rank FROM _worst_first)
SELECT
    request_no, request_id, trace_id, request.span_id, request.status, request.instance,
    nullif(last_instance, request.instance) AS last_instance,
    request.start_ns, request.end_ns, request.ttft_ns, request.tpot_ns, request.worst_gap_ns,
    input_tokens, output_tokens, cached_tokens, remote_tokens, lost_tokens, miss_reason,
    client.ttft_ns AS client_ttft_ns, client.e2e_ns AS client_e2e_ns, client.status AS client_status,
    rank, rank IS NOT NULL AS is_selected,
    cause IS NOT NULL AS is_hurt, cause, losses, overshoot.violates AS has_missed,
    NOT (overshoot.violates OR is_good) AS is_undecided,
    seen_ttft_over_ns > 0 AS missed_ttft, tpot_over_ns > 0 AS missed_tpot, itl_over_ns > 0 AS missed_itl,
    coalesce(interference_ns, 0) AS stalled_ns, coalesce(queue_delay_ns, 0) AS delayed_ns
FROM _requests AS request
LEFT JOIN stays USING (request_no)
LEFT JOIN losses USING (request_no)
LEFT JOIN ranks USING (request_no)
LEFT JOIN _overshoots AS overshoot USING (request_no)
LEFT JOIN hurt USING (request_no)
LEFT JOIN _harm('_requests', 0, 9223372036854775807) USING (request_no)
LEFT JOIN (FROM _clients QUALIFY row_number() OVER (PARTITION BY request_no ORDER BY span_id) = 1) AS client
    USING (request_no)
ORDER BY request_no;

CREATE OR REPLACE TEMP TABLE _listed_labels AS
FROM _own_labels SEMI JOIN _requests USING (request_no) WHERE NOT _is_setting(attribute) ORDER BY request_no;
