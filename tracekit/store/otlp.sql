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

CREATE OR REPLACE TEMP MACRO _attribute_map(attributes) AS
    map_from_entries([(coalesce(a.key, ''), _value_json(a.value)) FOR a IN coalesce(attributes, [])]);

-- Stops the load if a span lacks what identifies it.
CREATE OR REPLACE TEMP MACRO _required(field, is_valid, lacks, line, name) AS
    CASE WHEN is_valid THEN field ELSE error('Span fault: ' || to_json({'line': line, 'name': name, 'lacks': lacks})) END;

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
    md5_number_lower(to_json(attributes)::VARCHAR) AS resource_id
FROM scopes;

-- From text to rows in one pipeline, so that every stage runs on all threads.
CREATE OR REPLACE TEMP MACRO _spans_of(lines) AS TABLE
WITH
    requests AS (SELECT line, _parse_request(text) AS request FROM query_table(lines)),
    spans AS (SELECT line, resource_id, scoped.scope.name AS scope, unnest(scoped.spans) AS span FROM _scopes_of(requests)),
    named AS (SELECT *, coalesce(span.name, '') AS name FROM spans)
SELECT
    _required(lower(span.traceId), span.traceId ~ '[0-9a-fA-F]{32}', 'traceId of 32 hex digits', line, name) AS trace_id,
    _required(lower(span.spanId), span.spanId ~ '[0-9a-fA-F]{16}', 'spanId of 16 hex digits', line, name) AS span_id,
    nullif(lower(span.parentSpanId), '') AS parent_span_id,
    resource_id,
    scope,
    name,
    span.kind AS kind,
    _required(span.startTimeUnixNano, span.startTimeUnixNano >= 0, 'valid startTimeUnixNano', line, name) AS start_ns,
    _required(span.endTimeUnixNano, span.endTimeUnixNano >= 0, 'valid endTimeUnixNano', line, name) AS end_ns,
    _attribute_map(span.attributes) AS attributes,
    [(e.timeUnixNano, e.name, _attribute_map(e.attributes)) FOR e IN span.events] AS events,
    [(lower(l.traceId), lower(l.spanId), _attribute_map(l.attributes)) FOR l IN span.links] AS links,
    span.status.code AS status_code,
    span.status.message AS status_message
FROM named;
