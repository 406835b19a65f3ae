"""protobuf's own JSON functions would write ids in base64, and read hex ids wrongly without a word."""

import base64
import json
import math
from collections.abc import Iterable
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span

_ID_KEYS = {"traceId", "spanId", "parentSpanId", "trace_id", "span_id", "parent_span_id"}


def request_from_json(text: bytes) -> ExportTraceServiceRequest:
    """Raises `ValueError`, with the reason."""
    try:
        document = json.loads(text, object_hook=_ids_as_base64)
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
        return ParseDict(document, ExportTraceServiceRequest(), ignore_unknown_fields=True)
    except (ParseError, RecursionError, TypeError, OverflowError) as error:
        raise ValueError(str(error)) from error


def json_line(entry: ResourceSpans, scoped: ScopeSpans, spans: Iterable[Span]) -> bytes:
    """An export request that holds these spans, under that resource and scope."""
    scope = {"name": scoped.scope.name, "version": scoped.scope.version}
    scope_spans = {
        "scope": _present(**scope, attributes=_attributes(scoped.scope.attributes)),
        "spans": [_span(span) for span in spans],
        **_present(schemaUrl=scoped.schema_url),
    }
    resource_spans = {"resource": {"attributes": _attributes(entry.resource.attributes)}, "scopeSpans": [scope_spans]}
    document = {"resourceSpans": [resource_spans | _present(schemaUrl=entry.schema_url)]}
    return json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


def _ids_as_base64(item: dict[str, Any]) -> dict[str, Any]:
    for key in item.keys() & _ID_KEYS:
        try:
            item[key] = base64.b64encode(bytes.fromhex(item[key] or "")).decode()
        except (ValueError, TypeError):
            raise ValueError(f"{key} is not in hex") from None
    return item


def _span(span: Span) -> dict[str, Any]:
    return {
        "traceId": span.trace_id.hex(),
        "spanId": span.span_id.hex(),
        "name": span.name,
        "startTimeUnixNano": str(span.start_time_unix_nano),
        "endTimeUnixNano": str(span.end_time_unix_nano),
        "attributes": _attributes(span.attributes),
        **_present(
            parentSpanId=span.parent_span_id.hex(),
            kind=span.kind,
            flags=span.flags,
            traceState=span.trace_state,
            events=[
                {"timeUnixNano": str(event.time_unix_nano), "name": event.name}
                | _present(attributes=_attributes(event.attributes))
                for event in span.events
            ],
            links=[
                {"traceId": link.trace_id.hex(), "spanId": link.span_id.hex()}
                | _present(attributes=_attributes(link.attributes))
                for link in span.links
            ],
            status=_present(code=span.status.code, message=span.status.message),
            droppedAttributesCount=span.dropped_attributes_count,
            droppedEventsCount=span.dropped_events_count,
            droppedLinksCount=span.dropped_links_count,
        ),
    }


def _attributes(attributes: Iterable[KeyValue]) -> list[dict[str, Any]]:
    """Of a repeated key, which OTLP forbids, the last is kept."""
    return list({item.key: {"key": item.key, "value": _value(item.value)} for item in attributes}.values())


def _value(value: AnyValue) -> dict[str, Any]:
    match value.WhichOneof("value"):
        case "int_value":
            return {"intValue": str(value.int_value)}
        case "string_value":
            return {"stringValue": value.string_value}
        case "bool_value":
            return {"boolValue": value.bool_value}
        case "double_value":
            number = value.double_value
            return {"doubleValue": number if math.isfinite(number) else json.dumps(number)}
        case "bytes_value":
            return {"bytesValue": base64.b64encode(value.bytes_value).decode()}
        case "array_value":
            return {"arrayValue": {"values": [_value(item) for item in value.array_value.values]}}
        case "kvlist_value":
            return {"kvlistValue": {"values": _attributes(value.kvlist_value.values)}}
        case _:
            return {}


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
