"""Spans as OTLP JSON. protobuf's own JSON will not do: it writes ids in base64 and enums by name."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.proto.trace.v1 import trace_pb2

from instrumented_engine.telemetry.spans import Span


def encode_line(resource: Mapping[str, Any], spans: Iterable[Span]) -> bytes:
    """One export request, ending in a newline."""
    scope_spans = {"scope": {"name": "instrumented_engine"}, "spans": [_span(span) for span in spans]}
    request = {"resourceSpans": [{"resource": {"attributes": _attributes(resource)}, "scopeSpans": [scope_spans]}]}
    # A lone surrogate in a caller's id would otherwise make the whole line unreadable.
    return json.dumps(request, separators=(",", ":"), ensure_ascii=False).encode(errors="replace") + b"\n"


def _span(span: Span) -> dict[str, Any]:
    encoded = {
        "traceId": f"{span.id.trace_id:032x}",
        "spanId": f"{span.id.span_id:016x}",
        "name": span.name,
        "kind": trace_pb2.Span.SPAN_KIND_SERVER if span.name == "request" else trace_pb2.Span.SPAN_KIND_INTERNAL,
        "startTimeUnixNano": str(span.start_ns),
        "endTimeUnixNano": str(span.end_ns),
        "attributes": _attributes(span.attributes),
    }
    if span.parent_span_id:
        encoded["parentSpanId"] = f"{span.parent_span_id:016x}"
    if span.link:
        encoded["links"] = [{"traceId": f"{span.link.trace_id:032x}", "spanId": f"{span.link.span_id:016x}"}]
    if span.error:
        encoded["status"] = {"code": trace_pb2.Status.STATUS_CODE_ERROR, "message": span.error}
    return encoded


def _attributes(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"key": key, "value": _value(value)} for key, value in attributes.items()]


def _value(value: Any) -> dict[str, Any]:
    match value:
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}
        case float():
            return {"doubleValue": value}
        case list() | tuple():
            return {"arrayValue": {"values": [_value(item) for item in value]}}
        case _:
            return {"stringValue": str(value)}
