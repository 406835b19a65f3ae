-- Reading attributes. A value of the wrong type reads as null, like a missing one.

CREATE MACRO _text(attributes, name) AS attributes[name] ->> '$';
CREATE MACRO _int(attributes, name) AS try_cast(attributes[name] AS BIGINT);
CREATE MACRO _real(attributes, name) AS try_cast(attributes[name] AS DOUBLE);
CREATE MACRO _flag(attributes, name) AS try_cast(attributes[name] AS BOOLEAN);
CREATE MACRO _ints(attributes, name) AS try_cast(attributes[name] AS BIGINT[]);
CREATE MACRO _texts(attributes, name) AS try_cast(attributes[name] AS VARCHAR[]);

-- The attributes that describe a request, as text. Those that identify or measure it are read elsewhere.
CREATE MACRO _labels_of(attributes) AS [
    {'attribute': entry.key, 'value': entry.value ->> '$'} FOR entry IN map_entries(attributes)
    IF entry.value ->> '$' IS NOT NULL AND NOT regexp_matches(
        entry.key,
        -- One literal, or it would be compiled for every attribute.
        '^(gen_ai\.(usage\.|latency\.|re(sponse|quest)\.id$|response\.finish)|tracekit\.(cache\.|client\.|request\.(key|status|frontend_ns)$))'
    )
];

-- A writer is the resources that have one run name, one instance id and one host process.
CREATE VIEW _writers AS
SELECT
    resource_id,
    nullif(_text(attributes, 'tracekit.run.name'), '') AS given_run,
    coalesce(_text(attributes, 'service.instance.id'), hex(resource_id)) AS given_id,
    coalesce(
        _text(attributes, 'tracekit.instance.life'),
        concat_ws(' ', attributes['host.name'], attributes['k8s.pod.name'], attributes['process.pid'])
    ) AS host_process,
    md5_number_lower(to_json([given_run, given_id, host_process])::VARCHAR) AS writer_id,
    attributes
FROM store.resources;

-- These two are empty unless only an excerpt of a lake or of a backend was read. What was left out is no damage.
-- `origin_ns` is the first arrival in the whole lake, and `since_ns` and `until_ns` bound the requests that were read.
CREATE TABLE _excerpt (origin_ns BIGINT, since_ns BIGINT, until_ns BIGINT, lacks_instances BOOLEAN);
CREATE TABLE _unread (since_ns BIGINT, until_ns BIGINT);

-- Before this, an excerpt holds only the requests that were still open.
CREATE MACRO _all_read_from_ns() AS (SELECT coalesce(max(since_ns), 0) FROM _excerpt);
CREATE MACRO _has_unread_end() AS EXISTS (FROM _excerpt WHERE until_ns < 9223372036854775807);
