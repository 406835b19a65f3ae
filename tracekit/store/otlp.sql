-- Flattens OTLP export requests, one a row, into the store's columns.

-- An AnyValue becomes the plain JSON it stands for. Nested ones stay in OTLP's own form.
CREATE OR REPLACE TEMP MACRO _scalar_json(v) AS coalesce(
    v.intValue::VARCHAR,
    to_json(v.stringValue)::VARCHAR,
    v.boolValue::VARCHAR,
    to_json(v.doubleValue)::VARCHAR,
    '{"bytesValue":' || to_json(v.bytesValue)::VARCHAR || '}',
    '{"kvlistValue":' || v.kvlistValue::VARCHAR || '}'
);

CREATE OR REPLACE TEMP MACRO _value_json(v) AS coalesce(
    _scalar_json(v),
    CASE WHEN v.arrayValue IS NOT NULL THEN '[' || coalesce(list_aggregate([
        coalesce(_scalar_json(item), '{"arrayValue":' || item.arrayValue::VARCHAR || '}', 'null')
        FOR item IN v.arrayValue.values
    ], 'string_agg', ','), '') || ']' END
)::JSON;

-- Of a repeated key, which OTLP forbids, the last is kept.
CREATE OR REPLACE TEMP MACRO _map_of(entries) AS coalesce(
    try(map_from_entries(entries)),
    map_from_entries(list_filter(entries, lambda entry, n: NOT list_contains([e[1] FOR e IN entries[n + 1:]], entry[1])))
);

CREATE OR REPLACE TEMP MACRO _entries(attributes) AS
    [(coalesce(a.key, ''), _value_json(a.value)) FOR a IN coalesce(attributes, [])];

-- Through a list of one, so that the long expression for the entries is planned once and not at each use.
CREATE OR REPLACE TEMP MACRO _attribute_map(attributes) AS [_map_of(own) FOR own IN [_entries(attributes)]][1];

-- An id in lower-case hex. Its length tells base64 apart, and Jaeger drops a trace id's upper half if it is zero.
CREATE OR REPLACE TEMP MACRO _hex_id(id, digits) AS CASE
    WHEN length(id) = digits THEN if(id ~ '[0-9a-fA-F]*', lower(id), NULL)
    WHEN length(id) = digits * 3 // 4 AND id[-1] = '='
        THEN lower(hex(try(from_base64(translate(id, '-_', '+/')))))
    WHEN length(id) = 16 AND id ~ '[0-9a-fA-F]*' THEN lpad(lower(id), digits, '0')
END;

CREATE OR REPLACE TEMP MACRO _time(ns) AS if(ns >= 0, ns, NULL);

CREATE OR REPLACE TEMP MACRO _enum(value, names) AS coalesce(try_cast(value AS INTEGER), list_position(names, value) - 1);

-- A span of our own schema is a fault if it lacks what places it. Another service's is kept, with a stand-in.
CREATE OR REPLACE TEMP MACRO _is_ours(name) AS name IN (
    'request', 'request_arrived', 'tokenize', 'queue', 'prefill_chunk', 'decode_step', 'preempted', 'kv_transfer',
    'engine_step', 'host_pause', 'client_request'
);

-- Under a host program's TracerProvider the resource is the host's, and the engine describes itself on its scope.
CREATE OR REPLACE TEMP MACRO _scopes_of(requests) AS TABLE
WITH
    entries AS (SELECT line, unnest(request.resourceSpans) AS entry FROM query_table(requests)),
    scopes AS (SELECT line, entry.resource AS resource, unnest(entry.scopeSpans) AS scoped FROM entries)
SELECT
    line,
    scoped,
    map_concat(
        _attribute_map(list_sort(resource.attributes)),
        _attribute_map(if(scoped.scope.name = 'instrumented_engine', list_sort(scoped.scope.attributes), NULL))
    ) AS attributes,
    md5_number_lower(to_json(attributes)::VARCHAR) AS resource_id,
    coalesce(try_cast(attributes['tracekit.schema.version'] AS DOUBLE), 0) AS schema_version
FROM scopes;

-- From text to rows in one pipeline, so that every stage runs on all threads. Nothing here may raise, since that
-- would end the transaction. So a faulty span has no trace id, and its fault for a message, until it is taken out.
CREATE OR REPLACE TEMP MACRO _spans_of(lines, newest_schema) AS TABLE
WITH
    requests AS (SELECT line, _parse_request(text) AS request FROM query_table(lines)),
    spans AS (
        SELECT line, resource_id, scoped.scope.name AS scope, unnest(scoped.spans) AS span
        FROM _scopes_of(requests) WHERE schema_version <= newest_schema
    ),
    placed AS (
        SELECT
            *,
            coalesce(span.name, '') AS name,
            _entries(span.attributes) AS entries,
            _hex_id(span.traceId, 32) AS own_trace_id,
            _hex_id(span.spanId, 16) AS own_span_id,
            _time(span.startTimeUnixNano) AS own_start_ns,
            _time(span.endTimeUnixNano) AS own_end_ns,
            CASE
                WHEN NOT _is_ours(name) THEN NULL
                WHEN own_trace_id IS NULL THEN 'traceId of 32 hex digits'
                WHEN own_span_id IS NULL THEN 'spanId of 16 hex digits'
                WHEN own_start_ns IS NULL THEN 'valid startTimeUnixNano'
                WHEN own_end_ns IS NULL THEN 'valid endTimeUnixNano'
            END AS lacks
        FROM spans
    )
SELECT
    if(lacks IS NULL, coalesce(own_trace_id, md5(to_json(span))), '') AS trace_id,
    coalesce(own_span_id, md5(to_json(span))[:16]) AS span_id,
    _hex_id(span.parentSpanId, 16) AS parent_span_id,
    resource_id,
    scope,
    name,
    _enum(span.kind, [
        'SPAN_KIND_UNSPECIFIED', 'SPAN_KIND_INTERNAL', 'SPAN_KIND_SERVER', 'SPAN_KIND_CLIENT', 'SPAN_KIND_PRODUCER',
        'SPAN_KIND_CONSUMER'
    ]) AS kind,
    coalesce(own_start_ns, 0) AS start_ns,
    coalesce(own_end_ns, own_start_ns, 0) AS end_ns,
    _map_of(entries) AS attributes,
    [(e.timeUnixNano, e.name, _attribute_map(e.attributes)) FOR e IN span.events] AS events,
    [(_hex_id(l.traceId, 32), _hex_id(l.spanId, 16), _attribute_map(l.attributes)) FOR l IN span.links] AS links,
    _enum(span.status.code, ['STATUS_CODE_UNSET', 'STATUS_CODE_OK', 'STATUS_CODE_ERROR']) AS status_code,
    if(lacks IS NULL, span.status.message, line || ' ' || lacks) AS status_message
FROM placed;
