-- The selection, which lives in this connection's variables.

-- An id selects all the processes that had it.
CREATE TEMP MACRO _is_selected(instance, at_ns) AS
    coalesce(getvariable('instance')::VARCHAR IN (instance, regexp_replace(instance, '#\d+$', '')), true)
    AND coalesce(at_ns >= getvariable('since_ns')::BIGINT, true)
    AND coalesce(at_ns < getvariable('until_ns')::BIGINT, true);

CREATE TEMP VIEW _picked AS
FROM _all_requests ANTI JOIN _warm_ups USING (request_no)
WHERE _is_selected(instance, start_ns) AND coalesce(list_contains(getvariable('request_nos')::BIGINT[], request_no), true);

CREATE TEMP VIEW _selected_instances AS
FROM _instances
WHERE _is_selected(instance, NULL) AND (getvariable('request_nos') IS NULL OR instance IN (SELECT instance FROM _picked));
