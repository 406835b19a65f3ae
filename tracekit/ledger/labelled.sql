-- Narrows the selection to the requests with the wanted labels, and to the instances and the time that served them.
-- So the steps of `service.version=1.5` are that version's, and those of a tenant are the ones that it may have met.

CREATE TEMP TABLE _wanted_labels AS SELECT unnest(getvariable('labels'), recursive := true);

CREATE TEMP TABLE _labelled AS
SELECT request_no, start_ns, end_ns FROM _all_requests ANTI JOIN _warm_ups USING (request_no)
WHERE _is_selected(instance, start_ns) AND request_no IN (
    SELECT request_no FROM _all_labels SEMI JOIN _wanted_labels USING (attribute, value)
    GROUP BY request_no HAVING count(*) = (SELECT count(DISTINCT attribute) FROM _wanted_labels)
);

CREATE TEMP TABLE _client_verdicts AS
WITH entries AS (
    SELECT span_id, start_ns, unnest(_labels_of(attributes), recursive := true)
    FROM _client_matches SEMI JOIN _unserved_clients USING (span_id) WHERE _is_selected(NULL, start_ns)
)
SELECT span_id, start_ns, bool_and(wanted.value IS NOT NULL) AS is_wanted
FROM entries LEFT JOIN _wanted_labels AS wanted USING (attribute, value)
WHERE attribute IN (SELECT attribute FROM _wanted_labels)
GROUP BY span_id, start_ns;

INSERT INTO _bystanding_clients SELECT span_id FROM _client_verdicts WHERE NOT is_wanted;

-- A tenant that was turned away at the gateway was still there.
CREATE TEMP VIEW _labelled_times AS
SELECT start_ns, end_ns FROM _labelled UNION ALL SELECT start_ns, start_ns FROM _client_verdicts WHERE is_wanted;

SET VARIABLE since_ns = (SELECT coalesce(min(start_ns), getvariable('since_ns')::BIGINT) FROM _labelled_times);
SET VARIABLE until_ns = (SELECT least(max(end_ns) + 1, getvariable('until_ns')::BIGINT) FROM _labelled_times);
SET VARIABLE instances = (
    SELECT coalesce(list(DISTINCT instance), []) FROM _all_stays SEMI JOIN _labelled USING (request_no)
    WHERE _is_selected(instance, NULL)
);

INSERT INTO _bystanders SELECT request_no FROM _picked ANTI JOIN _labelled USING (request_no);
