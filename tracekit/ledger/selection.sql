-- The selection, which lives in this connection's variables.

-- In a pulled file, what lies outside the window is only there to explain what lies within.
SET VARIABLE since_ns = (SELECT greatest(getvariable('since_ns')::BIGINT, since_ns) FROM _pulled_window);
SET VARIABLE until_ns = (SELECT least(getvariable('until_ns')::BIGINT, until_ns) FROM _pulled_window);

-- An id stands for all the processes that had it. Only a word that is no id is taken for a pod or a host.
CREATE TEMP MACRO _instances_called(word) AS TABLE
WITH called AS (
    SELECT *, regexp_replace(instance, '#\d+$', '') AS id, word IN (instance, id) AS is_id, coalesce(pod, host) AS site
    FROM _instance_names
)
SELECT instance FROM called
WHERE is_id OR NOT EXISTS (FROM called WHERE is_id) AND (
    word IN (site || '/' || instance, pod, host) OR word = site || '/' || id AND EXISTS (FROM _unread)
);

SET VARIABLE instances = (
    SELECT if(getvariable('places') IS NULL, NULL, coalesce(list(DISTINCT instance), []))
    FROM unnest(getvariable('places')::VARCHAR[]) AS places(place), _instances_called(place)
);

-- Labels that describe the engine or the recording. They can be selected by, but would drown the others in a list.
CREATE TEMP MACRO _is_setting(attribute) AS
    regexp_matches(attribute, '^(tracekit\.(engine|device|model|schema|run|instance)|telemetry)\.');

-- For what an instance did, such as a step or a pause, which is shared by requests with any labels.
CREATE TEMP MACRO _is_selected(instance, at_ns) AS
    coalesce(list_contains(getvariable('instances')::VARCHAR[], instance), true)
    AND coalesce(at_ns >= getvariable('since_ns')::BIGINT, true)
    AND coalesce(at_ns < getvariable('until_ns')::BIGINT, true);

-- The requests in the selected place and time that its labels leave out. They are load, but count in no figure.
-- labelled.sql fills these two.
CREATE TEMP TABLE _bystanders (request_no BIGINT);
CREATE TEMP TABLE _bystanding_clients (span_id VARCHAR);

CREATE TEMP VIEW _picked AS
FROM _all_requests ANTI JOIN _warm_ups USING (request_no) ANTI JOIN _bystanders USING (request_no)
ANTI JOIN _unasked USING (request_no)
WHERE _is_selected(instance, start_ns) AND coalesce(list_contains(getvariable('request_nos')::BIGINT[], request_no), true);

-- No instance saw these, so they stay in unless their time or a label of their own rules them out.
CREATE TEMP VIEW _picked_unserved_clients AS
FROM _unserved_clients ANTI JOIN _bystanding_clients USING (span_id) WHERE _is_selected(NULL, start_ns);

CREATE TEMP VIEW _selected_instances AS
FROM _instances
WHERE _is_selected(instance, NULL) AND (getvariable('request_nos') IS NULL OR instance IN (SELECT instance FROM _picked));
