"""Spans as OTLP JSON. protobuf's own JSON will not do: it writes ids in base64 and enums by name.

The text is written directly, at a sixth of the cost of building dictionaries for `json.dumps`.
"""

import json
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from instrumented_engine.telemetry.otlp_values import JSON_NAMES, ValueEncoder
from instrumented_engine.telemetry.spans import SCOPE, Span

_STATUS_ERROR = 2
_VALUES = ValueEncoder(JSON_NAMES)
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def encode_line(resource: Mapping[str, Any], spans: Iterable[Span]) -> bytes:
    """One export request, ending in a newline."""
    scope_spans = f'{{"scope":{{"name":"{SCOPE}"}},"spans":[{",".join(map(_span, spans))}]}}'
    entry = f'{{"resource":{{"attributes":[{_attributes(resource)}]}},"scopeSpans":[{scope_spans}]}}'
    # A lone surrogate in a caller's id would otherwise make the whole line unreadable.
    return f'{{"resourceSpans":[{entry}]}}\n'.encode(errors="replace")


def _span(span: Span) -> str:
    name, (trace_id, span_id), parent_span_id, start_ns, end_ns, attributes, link, error, _, _ = span
    parent = f',"parentSpanId":"{parent_span_id:016x}"' if parent_span_id else ""
    links = f',"links":[{{"traceId":"{link.trace_id:032x}","spanId":"{link.span_id:016x}"}}]' if link else ""
    status = f',"status":{{"code":{_STATUS_ERROR},"message":{_text(error)}}}' if error else ""
    return (
        f'{{"traceId":"{trace_id:032x}","spanId":"{span_id:016x}","name":"{name}","kind":{span.kind},'
        f'"startTimeUnixNano":"{start_ns}","endTimeUnixNano":"{end_ns}",'
        f'"attributes":[{_attributes(attributes)}]{parent}{links}{status}}}'
    )


def _attributes(attributes: Mapping[str, Any]) -> str:
    return ",".join([f'{{"key":{_text(key)},"value":{_value(value)}}}' for key, value in attributes.items()])


def _value(value: Any) -> str:
    """Nearly all values are integers, a few words and flags, or lists of those, so these have short cuts."""
    if type(value) is int:
        return f'{{"intValue":"{value}"}}'
    if isinstance(value, (str, bool)):
        return _remembered(value)
    if isinstance(value, (list, tuple)):
        return f'{{"arrayValue":{{"values":[{",".join(map(_value, value))}]}}}}'
    if isinstance(value, float) and not math.isfinite(value):
        return _dumps({JSON_NAMES.double: _dumps(value)})  # JSON has no such number, so OTLP puts it in quotes.
    return _dumps(_VALUES.value(value))


@lru_cache(maxsize=256)
def _remembered(value: str | bool) -> str:
    return _dumps(_VALUES.value(value))


@lru_cache(maxsize=256)
def _text(text: str) -> str:
    return _dumps(text)
