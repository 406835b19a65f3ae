"""Jaeger v1, Zipkin v2, Python's console exporter and ClickHouse's rows. Most lose types, or nanoseconds, or both."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from instrumented_engine.telemetry.otlp_values import JSON_NAMES, ValueEncoder
from tracekit.formats.records import Note, leaving_out
from tracekit.formats.typed_text import revived

FlatSpan = tuple[dict[str, Any], str | None, dict[str, Any]]
"""The resource's attributes, the scope's name, and the span as OTLP JSON."""

_STATUS_ERROR = 2
# Zipkin has no resource, so its exporters put those attributes on every span.
_RESOURCE_PREFIXES = (
    *("service.", "telemetry.", "host.", "k8s.", "process.", "vllm.", "gen_ai.request.model"),
    *(
        "tracekit.schema.",
        "tracekit.run.",
        "tracekit.instance.",
        "tracekit.engine.",
        "tracekit.model.",
        "tracekit.device.",
    ),
)


def request_of(spans: Iterable[FlatSpan]) -> dict[str, Any]:
    groups: dict[tuple[str, str | None], dict[str, Any]] = {}
    for resource, scope, span in spans:
        group = json.dumps(resource, sort_keys=True), scope
        if group not in groups:
            scoped = {"scope": {"name": scope}, "spans": []}
            groups[group] = {"resource": {"attributes": attributes_of(resource)}, "scopeSpans": [scoped]}
        groups[group]["scopeSpans"][0]["spans"].append(span)
    return {"resourceSpans": list(groups.values())}


def from_jaeger(trace: Mapping[str, Any], note: Note) -> list[FlatSpan]:
    spans = []
    for index, span in enumerate(trace["spans"] or ()):
        with leaving_out("Jaeger span", span, note, f"spans[{index}]"):
            spans.append(_jaeger_span(span, trace["processes"]))
    snap_ends([span for _, _, span in spans])
    return spans


def snap_ends(spans: list[dict[str, Any]]) -> None:
    """A start and a length were each cut to the microsecond, so an end may fall just short of a shared moment."""
    moments_ns = {int(span[edge]) for span in spans for edge in ("startTimeUnixNano", "endTimeUnixNano")}
    for span in spans:
        if (end_ns := int(span["endTimeUnixNano"])) > int(span["startTimeUnixNano"]) and end_ns + 1000 in moments_ns:
            span["endTimeUnixNano"] = end_ns + 1000


def _jaeger_span(span: Mapping[str, Any], processes: Mapping[str, Any]) -> FlatSpan:
    process = span.get("process") or processes[span["processID"]]
    tags, references = _jaeger_tags(span.get("tags")), span.get("references") or []
    # Jaeger writes a link as a reference too. Only the first within the same trace is the parent.
    parent = next((r for r in references if r["refType"] == "CHILD_OF" and r["traceID"] == span["traceID"]), None)
    logs = [(log["timestamp"], _jaeger_tags(log.get("fields"))) for log in span.get("logs") or ()]
    converted = {
        "traceId": span["traceID"].zfill(32),
        "spanId": span["spanID"].zfill(16),
        "parentSpanId": parent["spanID"].zfill(16) if parent else "",
        "name": span["operationName"],
        "kind": _kind(tags.pop("span.kind", None)),
        **_times(span["startTime"], span["duration"]),
        "events": [_event(_ns(time_us), str(fields.pop("event", "")), fields) for time_us, fields in logs],
        "links": [
            {"traceId": link["traceID"].zfill(32), "spanId": link["spanID"].zfill(16)}
            for link in references
            if link is not parent
        ],
    }
    is_from_zipkin = tags.pop("internal.span.format", None) == "zipkin" or "service.instance.id" in tags
    resource = _jaeger_tags(process.get("tags")) | (_take_resource(tags) if is_from_zipkin else {})
    return _finish(converted, tags, {**resource, "service.name": process["serviceName"]})


def from_zipkin(span: Mapping[str, Any]) -> FlatSpan:
    resource = _take_resource(tags := _revived(span.get("tags") or {}))
    if service := (span.get("localEndpoint") or {}).get("serviceName"):
        resource["service.name"] = service
    converted = {
        "traceId": span["traceId"].zfill(32),
        "spanId": span["id"].zfill(16),
        "parentSpanId": span["parentId"].zfill(16) if span.get("parentId") else "",
        "name": span.get("name", ""),
        "kind": _kind(span.get("kind")),
        **(_times(span["timestamp"], span.get("duration") or 0) if "timestamp" in span else {}),
        "events": [_event(_ns(note["timestamp"]), note["value"], {}) for note in span.get("annotations") or ()],
    }
    return _finish(converted, tags, resource)


def from_console(span: Mapping[str, Any]) -> FlatSpan:
    def ids(context: Mapping[str, str]) -> dict[str, str]:
        return {"traceId": context["trace_id"].removeprefix("0x"), "spanId": context["span_id"].removeprefix("0x")}

    status = span.get("status") or {}
    converted = {
        **ids(span["context"]),
        "parentSpanId": (span.get("parent_id") or "").removeprefix("0x"),
        "name": span["name"],
        "kind": _kind((span.get("kind") or "").removeprefix("SpanKind.")),
        "startTimeUnixNano": _iso_ns(span["start_time"]),
        "endTimeUnixNano": _iso_ns(span["end_time"]),
        "attributes": attributes_of(span.get("attributes") or {}),
        "events": [
            _event(_iso_ns(event["timestamp"]), event["name"], event.get("attributes") or {})
            for event in span.get("events") or ()
        ],
        "links": [ids(link["context"]) for link in span.get("links") or ()],
        "status": {"code": f"STATUS_CODE_{status.get('status_code', 'UNSET')}", "message": status.get("description")},
    }
    resource = span.get("resource") or {}
    return dict(resource.get("attributes", resource)), None, converted


def from_clickhouse(row: Mapping[str, Any]) -> FlatSpan:
    """A row of the exporter's table, with its times as `start_ns` and `event_times_ns`."""
    events = zip(row["event_times_ns"], row["Events.Name"], row["Events.Attributes"], strict=True)
    links = zip(row["Links.TraceId"], row["Links.SpanId"], row["Links.Attributes"], strict=True)
    converted = {
        "traceId": row["TraceId"],
        "spanId": row["SpanId"],
        "parentSpanId": row["ParentSpanId"],
        "name": row["SpanName"],
        "kind": _kind(row["SpanKind"].removeprefix("SPAN_KIND_")),
        "startTimeUnixNano": int(row["start_ns"]),
        # The column has no sign, so a span that ends before it starts has wrapped around.
        "endTimeUnixNano": (int(row["start_ns"]) + int(row["Duration"])) % 2**64,
        "events": [_event(int(time_ns), name, _revived(texts)) for time_ns, name, texts in events],
        "links": [
            {"traceId": trace_id, "spanId": span_id, "attributes": attributes_of(_revived(texts))}
            for trace_id, span_id, texts in links
        ],
        "attributes": attributes_of(_revived(row["SpanAttributes"])),
        "status": {
            "code": f"STATUS_CODE_{row['StatusCode'].upper().removeprefix('STATUS_CODE_') or 'UNSET'}",
            "message": row["StatusMessage"] or None,
        },
    }
    service = {"service.name": row["ServiceName"]} if row["ServiceName"] else {}
    return service | _revived(row["ResourceAttributes"]), row.get("ScopeName") or None, converted


def from_bare(span: Mapping[str, Any]) -> FlatSpan:
    """A name, times and attributes, as people's own scripts keep vLLM's spans. The store makes up the ids."""
    times = {"startTimeUnixNano": int(span["start_unix_ns"]), "endTimeUnixNano": int(span["end_unix_ns"])}
    return {}, None, {"name": span["name"], **times, "attributes": attributes_of(span.get("attributes") or {})}


def _finish(span: dict[str, Any], tags: dict[str, Any], resource: dict[str, Any]) -> FlatSpan:
    """Takes back the tags that stand for OTLP's own fields."""
    scopes = [tags.pop(name, None) for name in ("otel.scope.name", "otel.library.name")]
    code, error = tags.pop("otel.status_code", None), tags.pop("error", False)
    message = tags.pop("otel.status_description", None) or (error if isinstance(error, str) else None)
    if code == "ERROR" or error not in (False, "false"):
        span["status"] = {"code": _STATUS_ERROR, "message": message}
    return resource, scopes[0] or scopes[1], {**span, "attributes": attributes_of(tags)}


def _jaeger_tags(tags: Iterable[Mapping[str, Any]] | None) -> dict[str, Any]:
    casts: dict[str, Any] = {"int64": int, "float64": float}
    return {
        tag["key"]: casts[tag["type"]](tag["value"]) if tag.get("type") in casts else revived(tag["key"], tag["value"])
        for tag in tags or ()
    }


def _revived(texts: Mapping[str, Any]) -> dict[str, Any]:
    return {key: revived(key, text) for key, text in texts.items()}


def _take_resource(tags: dict[str, Any]) -> dict[str, Any]:
    return {key: tags.pop(key) for key in list(tags) if key.startswith(_RESOURCE_PREFIXES)}


def _kind(name: str | None) -> str:
    return f"SPAN_KIND_{(name or 'internal').upper()}"


def _times(start_us: Any, duration_us: Any) -> dict[str, int]:
    return {"startTimeUnixNano": _ns(start_us), "endTimeUnixNano": _ns(start_us) + _ns(duration_us)}


def _ns(microseconds: Any) -> int:
    return int(microseconds) * 1000


def _iso_ns(text: str) -> int:
    return (datetime.fromisoformat(text) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1) * 1000


def _event(time_ns: int, name: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {"timeUnixNano": time_ns, "name": name, "attributes": attributes_of(attributes)}


def _object_or_null(value: Any) -> dict[str, Any]:
    return {"kvlistValue": {"values": attributes_of(value)}} if isinstance(value, dict) else {}


attributes_of = ValueEncoder(JSON_NAMES, _object_or_null).attributes
