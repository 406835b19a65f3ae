"""Jaeger v1, Zipkin v2 and Python's console exporter. Each keeps only microseconds, and the first two lose types."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from instrumented_engine.telemetry.otlp_values import JSON_NAMES, ValueEncoder
from tracekit.formats.records import Note, leaving_out

FlatSpan = tuple[dict[str, Any], str | None, dict[str, Any]]
"""The resource's attributes, the scope's name, and the span as OTLP JSON."""

_STATUS_ERROR = 2
# Zipkin has no resource, so its exporters put those attributes on every span.
_RESOURCE_PREFIXES = (
    *("service.", "telemetry.", "gen_ai.request.model"),
    *(
        "tracekit.schema.",
        "tracekit.run.",
        "tracekit.instance.",
        "tracekit.engine.",
        "tracekit.model.",
        "tracekit.device.",
    ),
)
_TYPED_PREFIXES = ("tracekit.", "gen_ai.usage.", "gen_ai.latency.", "gen_ai.response.finish_reasons")
_ALWAYS_TEXT = {"tracekit.run.name", "tracekit.instance.life", "tracekit.transfer.to_instance"}


def request_of(spans: Iterable[FlatSpan]) -> dict[str, Any]:
    groups: dict[tuple[str, str | None], dict[str, Any]] = {}
    for resource, scope, span in spans:
        group = json.dumps(resource, sort_keys=True), scope
        if group not in groups:
            scoped = {"scope": {"name": scope}, "spans": []}
            groups[group] = {"resource": {"attributes": attributes_of(resource)}, "scopeSpans": [scoped]}
        groups[group]["scopeSpans"][0]["spans"].append(span)
    return {"resourceSpans": list(groups.values())}


def from_jaeger(trace: Mapping[str, Any], note: Note) -> Iterator[FlatSpan]:
    for index, span in enumerate(trace["spans"] or ()):
        with leaving_out("Jaeger span", span, note, f"spans[{index}]"):
            yield _jaeger_span(span, trace["processes"])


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
    return _finish(converted, tags, {**_jaeger_tags(process.get("tags")), "service.name": process["serviceName"]})


def from_zipkin(span: Mapping[str, Any]) -> FlatSpan:
    tags = {key: _revived(key, text) for key, text in (span.get("tags") or {}).items()}
    resource = {key: tags.pop(key) for key in list(tags) if key.startswith(_RESOURCE_PREFIXES)}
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
        tag["key"]: casts[tag["type"]](tag["value"]) if tag.get("type") in casts else _revived(tag["key"], tag["value"])
        for tag in tags or ()
    }


def _revived(key: str, value: Any) -> Any:
    """A number, flag or list that was stored as its JSON. Ids stay text, even if they look like numbers."""
    if isinstance(value, str) and key.startswith(_TYPED_PREFIXES) and key not in _ALWAYS_TEXT:
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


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
