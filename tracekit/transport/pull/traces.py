"""Traces on their way from a backend to the file, in OTLP's JSON form."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tracekit.formats.flat_spans import attributes_of, snap_ends
from tracekit.formats.layouts import as_otlp
from tracekit.formats.typed_text import revived

REQUEST_NAMES = ("request", "request_arrived", "llm_request", "client_request")
TIMELINE_NAMES = ("engine_step", "host_pause", "spans_lost")
SGLANG_ROOT = "Req "
"""Its name has this, between the role and some of the request's id."""

_SPANS_PER_LINE = 2000
_ID_DIGITS = {"traceId": 32, "spanId": 16, "parentSpanId": 16}


class Span(NamedTuple):
    resource: list[dict[str, Any]]
    """Its attributes."""
    scope: dict[str, Any]
    fields: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.fields.get("name", ""))

    @property
    def start_ns(self) -> int:
        return int(self.fields.get("startTimeUnixNano", 0))

    @property
    def end_ns(self) -> int:
        return int(self.fields.get("endTimeUnixNano", 0))

    @property
    def is_request(self) -> bool:
        """Any service may happen to use one of these names."""
        keys = (attribute["key"] for attribute in self.fields.get("attributes") or ())
        if self.name in REQUEST_NAMES:
            return any(key.startswith(("gen_ai.", "tracekit.")) for key in keys)
        return SGLANG_ROOT in self.name and "rid" in keys

    @property
    def is_wanted(self) -> bool:
        """Whether its trace is worth pulling."""
        return self.name in TIMELINE_NAMES or self.is_request


Trace = list[Span]


class Unreadable(Exception):
    """A backend's answer is not of its documented shape."""


def traces_in(document: Any) -> dict[str, Trace]:
    """By id, from anything that `as_otlp` takes."""

    def refuse(fault: str) -> None:
        raise Unreadable(fault)

    traces: dict[str, Trace] = {}
    for request in as_otlp(document, refuse):
        for entry in request["resourceSpans"]:
            resource = (entry.get("resource") or {}).get("attributes") or []
            for scoped in entry.get("scopeSpans") or ():
                for fields in scoped.get("spans") or ():
                    for holder in (fields, *(fields.get("links") or ())):
                        holder.update({key: _hex(holder[key], n) for key, n in _ID_DIGITS.items() if holder.get(key)})
                    traces.setdefault(fields["traceId"], []).append(Span(resource, scoped.get("scope") or {}, fields))
    return traces


def as_before_jaeger(trace: Trace) -> Trace:
    """Most of its stores keep arrays as text, and times to the microsecond, whatever the API."""
    for span in trace:
        for attribute in (*span.resource, *(span.fields.get("attributes") or ())):
            if (text := attribute.get("value", {}).get("stringValue")) is not None:
                attribute.update(*attributes_of({attribute["key"]: revived(attribute["key"], text)}))
    if all(span.start_ns % 1000 == span.end_ns % 1000 == 0 for span in trace):
        snap_ends([span.fields for span in trace])
    return trace


def text_of(attributes: Iterable[Mapping[str, Any]], key: str) -> str | None:
    values = (value for one in attributes if one["key"] == key for value in one.get("value", {}).values())
    return next((value if isinstance(value, str) else json.dumps(value) for value in values), None)


def lines_of(trace: Trace) -> Iterator[bytes]:
    groups: dict[tuple[int, int], Trace] = {}
    for span in trace:
        groups.setdefault((id(span.resource), id(span.scope)), []).append(span)
    for spans in groups.values():
        for first in range(0, len(spans), _SPANS_PER_LINE):
            some = spans[first : first + _SPANS_PER_LINE]
            yield line_of(some[0].resource, some[0].scope, [span.fields for span in some])


def line_of(resource: list[dict[str, Any]], scope: dict[str, Any], spans: list[dict[str, Any]]) -> bytes:
    entry = {"resource": {"attributes": resource}, "scopeSpans": [{"scope": scope, "spans": spans}]}
    return json.dumps({"resourceSpans": [entry]}, separators=(",", ":")).encode(errors="replace") + b"\n"


def _hex(written: str, digits: int) -> str:
    """Tempo writes base64."""
    return base64.b64decode(written).hex() if written.endswith("=") else written.lower().zfill(digits)
