-- Flattens `parsed_lines`, one OTLP export request a row, into the store's columns.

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

CREATE OR REPLACE TEMP VIEW parsed_resources AS
WITH entries AS (SELECT line, unnest(request.resourceSpans) AS entry FROM parsed_lines)
SELECT
    line,
    _attribute_map(list_sort(entry.resource.attributes)) AS attributes,
    md5_number_lower(to_json(attributes)::VARCHAR) AS resource_id,
    entry.scopeSpans AS scopes
FROM entries;

CREATE OR REPLACE TEMP VIEW parsed_spans AS
WITH
    scopes AS (SELECT line, resource_id, unnest(scopes) AS entry FROM parsed_resources),
    spans AS (SELECT line, resource_id, entry.scope.name AS scope, unnest(entry.spans) AS span FROM scopes)
SELECT
    line,
    lower(span.traceId) AS trace_id,
    lower(span.spanId) AS span_id,
    nullif(lower(span.parentSpanId), '') AS parent_span_id,
    resource_id,
    scope,
    coalesce(span.name, '') AS name,
    span.kind AS kind,
    span.startTimeUnixNano AS start_ns,
    span.endTimeUnixNano AS end_ns,
    _attribute_map(span.attributes) AS attributes,
    [(e.timeUnixNano, e.name, _attribute_map(e.attributes)) FOR e IN span.events] AS events,
    [(lower(l.traceId), lower(l.spanId), _attribute_map(l.attributes)) FOR l IN span.links] AS links,
    span.status.code AS status_code,
    span.status.message AS status_message
FROM spans;

CREATE OR REPLACE TEMP VIEW span_faults AS
SELECT line, name, CASE
    WHEN NOT coalesce(regexp_full_match(trace_id, '[0-9a-f]{32}'), false) THEN 'has no traceId of 32 hex digits'
    WHEN NOT coalesce(regexp_full_match(span_id, '[0-9a-f]{16}'), false) THEN 'has no spanId of 16 hex digits'
    WHEN NOT coalesce(start_ns >= 0, false) THEN 'has no valid startTimeUnixNano'
    WHEN NOT coalesce(end_ns >= 0, false) THEN 'has no valid endTimeUnixNano'
END AS fault
FROM parsed_spans
WHERE fault IS NOT NULL;
