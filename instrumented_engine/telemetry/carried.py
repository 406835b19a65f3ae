"""What a caller's trace headers carry besides its parent span."""

from collections.abc import Mapping

from opentelemetry import baggage
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.trace import TraceState


def carried_entries(headers: Mapping[str, str]) -> dict[str, object]:
    """Of `tracestate` and `baggage`."""
    entries: dict[str, object] = {}
    if state := headers.get("tracestate"):
        entries.update(TraceState.from_header([state]))
    if "baggage" in headers:
        entries.update(baggage.get_all(W3CBaggagePropagator().extract(headers, Context())))
    return entries
