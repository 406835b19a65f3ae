"""Spans as another engine would write them, in OTLP's JSON form."""

from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from tracekit.formats.flat_spans import attributes_of

Span = dict[str, Any]

_ids = count(1)


def span(
    name: str,
    start_ns: int,
    end_ns: int,
    attributes: Mapping[str, Any] | None = None,
    parent: Span | None = None,
    events: Iterable[tuple[int, str, dict[str, Any]]] = (),
) -> Span:
    return {
        "traceId": parent["traceId"] if parent else f"{next(_ids):032x}",
        "spanId": f"{next(_ids):016x}",
        "parentSpanId": parent["spanId"] if parent else "",
        "name": name,
        "startTimeUnixNano": start_ns,
        "endTimeUnixNano": end_ns,
        "attributes": attributes_of(dict(attributes or {})),
        "events": [{"timeUnixNano": ns, "name": what, "attributes": attributes_of(more)} for ns, what, more in events],
    }
