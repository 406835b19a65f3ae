-- The public views of docs/sql.md, each narrowed to the selection.
-- They are shared by all connections, and in each they read that connection's temporary tables.

CREATE TEMP MACRO _booked(is_seen, ns) AS coalesce(ns, if(is_seen, 0, NULL))::BIGINT;

CREATE VIEW IF NOT EXISTS spans AS FROM _spans;

CREATE VIEW IF NOT EXISTS instances AS
SELECT * EXCLUDE (layer_parameters, head_parameters, attention_width, fallbacks, process_id, source, abilities)
FROM _selected_instances LEFT JOIN _typical_steps USING (instance);

CREATE VIEW IF NOT EXISTS cost_models AS SELECT * EXCLUDE (typical_step_ns, typical_prompt_pairs) FROM _step_fits;

CREATE VIEW IF NOT EXISTS requests AS
SELECT
    request_no, request_id, instance, trace_id, span_id, status, finish_reason, start_ns, end_ns,
    input_tokens, output_tokens, cached_tokens, miss_reason, lost_tokens,
    ttft_ns, tpot_ns, worst_gap_ns, e2e_ns, remote_tokens
FROM _selected;

CREATE VIEW IF NOT EXISTS labels AS
SELECT request_no, request_id, attribute, value FROM _all_labels JOIN _picked USING (request_no);

CREATE VIEW IF NOT EXISTS ledger AS
SELECT request_no, request_id, stage, phase, ns, is_estimate FROM _ledger JOIN _selected USING (request_no);

CREATE VIEW IF NOT EXISTS queue_reasons AS
SELECT request_no, request_id, reason, ns FROM _queue_reasons JOIN _selected USING (request_no);

CREATE VIEW IF NOT EXISTS tokens AS
SELECT request_no, token_no, step_no, time_ns, gap_ns FROM _tokens SEMI JOIN _selected USING (request_no);

CREATE VIEW IF NOT EXISTS steps AS
SELECT
    step_no, instance, step_id, span_id, start_ns, end_ns, busy_ns, decode_ns, prompt_ns, is_estimate,
    decode_seqs, decode_tokens, prompt_seqs, prompt_tokens, num_waiting, wait_reason, kv_blocks_used,
    schedule_ns, device_ns, sample_ns, launch_ns, is_replayed
FROM _steps
WHERE _is_selected(instance, start_ns);

-- The steps that the selected requests lived through, on any instance that held them. Evidence comes from these.
CREATE TEMP VIEW _met_steps AS
FROM _steps
WHERE instance IN (SELECT instance FROM _selected_instances UNION SELECT instance FROM _all_stays SEMI JOIN _picked USING (request_no))
    AND end_ns >= (SELECT since_ns FROM _window) AND start_ns <= (SELECT until_ns FROM _window);

CREATE VIEW IF NOT EXISTS members AS
SELECT step_no, request_no, member.kind, member.new_tokens, member.context_tokens, member.output_tokens, share_ns
FROM _members AS member
LEFT JOIN (SELECT step_no, key, share_ns FROM _prompt_shares) USING (step_no, key)
SEMI JOIN steps USING (step_no);

CREATE VIEW IF NOT EXISTS clients AS
SELECT
    request_no, request_id, client.span_id, client.status, client.send_delay_ns, client.ttft_ns, client.worst_gap_ns,
    client.e2e_ns,
    client.ttft_ns - coalesce(client.send_delay_ns, 0) - request.ttft_ns AS network_ttft_ns,
    client.e2e_ns - coalesce(client.send_delay_ns, 0) - request.e2e_ns AS network_e2e_ns
FROM _clients AS client JOIN _selected AS request USING (request_no);

-- Requests that failed for their client, by no fault that the engine recorded.
CREATE TEMP VIEW _outside_failures AS
SELECT request_no, client.error
FROM _clients AS client JOIN _selected AS request USING (request_no)
WHERE client.status IN ('failed', 'refused') AND request.status NOT IN ('failed', 'refused')
UNION ALL
SELECT NULL, error FROM _picked_unserved_clients WHERE status IN ('failed', 'refused');

CREATE VIEW IF NOT EXISTS pauses AS FROM _pauses WHERE _is_selected(instance, start_ns);

CREATE VIEW IF NOT EXISTS preemptions AS
SELECT
    p.request_no, victim.request_id, displacer.request_id AS by_request_id, p.span_id, p.step_id,
    p.start_ns, p.end_ns, discarded_tokens
FROM _preemptions AS p
JOIN _selected AS victim USING (request_no)
LEFT JOIN _keys AS keys ON keys.instance = p.instance AND keys.key = p.by_key
LEFT JOIN _all_requests AS displacer ON displacer.request_no = keys.request_no;

CREATE VIEW IF NOT EXISTS stalls AS FROM _stalls WHERE victim_no IN (SELECT request_no FROM _selected);

CREATE VIEW IF NOT EXISTS blame AS
SELECT
    request_no, request_id, instance, span_id, input_tokens, interference_ns, queue_delay_ns,
    coalesce(victims, 0) AS victims, worst_stall_ns, is_estimate
FROM _blame JOIN _selected USING (request_no)
ORDER BY interference_ns DESC, queue_delay_ns DESC, request_no;

-- What `tracekit requests --json` prints.
CREATE TEMP VIEW _request_reports AS
WITH
    booked AS (
        SELECT
            request_no,
            phase,
            sum(ns) AS ns,
            sum(ns) FILTER (stage = 'ttft') AS ttft_ns,
            bool_or(is_estimate) AS is_estimate
        FROM ledger
        GROUP BY ALL
    ),
    phases AS (
        SELECT
            request_no,
            map_from_entries(list((phase, _booked(is_seen, ns)) ORDER BY position)) AS phases_ns,
            map_from_entries(list((phase, _booked(is_seen, booked.ttft_ns)) ORDER BY position))
                AS before_first_token_ns,
            coalesce(list(phase ORDER BY position) FILTER (is_estimate), []) AS estimated_phases,
            coalesce(map_from_entries(list((phase, may_hide) ORDER BY position) FILTER (may_hide != [])), MAP {})
                AS phases_may_hide
        FROM requests JOIN _phases USING (instance) LEFT JOIN booked USING (request_no, phase)
        GROUP BY request_no
    ),
    reasons AS (
        SELECT request_no, map_from_entries(list((reason, ns) ORDER BY ns DESC, reason)) AS queue_reasons_ns
        FROM _queue_reasons
        GROUP BY request_no
    ),
    described AS (
        SELECT request_no, map_from_entries(list((attribute, value) ORDER BY attribute)) AS labels
        FROM labels WHERE NOT _is_setting(attribute)
        GROUP BY request_no
    )
SELECT * REPLACE (coalesce(queue_reasons_ns, MAP {}) AS queue_reasons_ns, coalesce(labels, MAP {}) AS labels)
FROM requests JOIN (SELECT instance, name AS instance_name FROM _instance_names) USING (instance)
JOIN phases USING (request_no) LEFT JOIN reasons USING (request_no) LEFT JOIN described USING (request_no);
