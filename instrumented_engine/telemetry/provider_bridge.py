"""Makes the spans through a host program's own `TracerProvider`, with its ids, sampler and exporters."""

import time

from opentelemetry import trace as otel
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from instrumented_engine.config import TraceConfig
from instrumented_engine.errors import EngineError, first_line
from instrumented_engine.records import Arrival, Record
from instrumented_engine.telemetry.prefix_hashes import PrefixHasher
from instrumented_engine.telemetry.spans import SCOPE, Resources, Span, SpanBuilder, caller_context


def current_traceparent() -> str | None:
    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


class ProviderBridge:
    def __init__(self, trace: TraceConfig, resources: Resources, hasher: PrefixHasher | None) -> None:
        assert trace.tracer_provider is not None
        # The resource is the host's, so the engine's own description goes on the scope.
        own = ("tracekit.", "gen_ai.", "service.instance.id")
        scopes = ({name: fact for name, fact in resource.items() if name.startswith(own)} for resource in resources)
        self._tracers = [trace.tracer_provider.get_tracer(SCOPE, attributes=facts) for facts in scopes]
        self._builder = SpanBuilder(resources, trace.detail, hasher=hasher)
        self._requests: dict[int, otel.Span] = {}
        """By the id that the builder gave them."""
        self._step_link: list[otel.Link] = []
        self._error: Exception | None = None

    def send(self, records: list[Record]) -> None:
        self._builder.start_afresh()
        for record in records:
            for span in self._builder.build(record):
                try:
                    self._emit(record, span)
                except Exception as error:  # The host's processors may raise anything.
                    self._error = error
                    self._builder.start_afresh()
                time.sleep(0)  # Lets go of the GIL, so that the engine never waits for more than one span.

    def close(self) -> None:
        if self._error:
            raise EngineError(f"spans are missing: the tracer provider raised {first_line(self._error)}")

    def _emit(self, record: Record, span: Span) -> None:
        if isinstance(record, Arrival) and span.name == "request_arrived":
            assert span.parent_span_id is not None
            self._requests[span.parent_span_id] = self._tracers[span.worker].start_span(
                "request", caller_context(record.traceparent), otel.SpanKind.SERVER, start_time=record.arrival_ns
            )
        if span.name == "request":
            made = self._requests.pop(span.id.span_id)
            made.set_attributes(span.attributes)
        else:
            parent = otel.set_span_in_context(self._requests[span.parent_span_id]) if span.parent_span_id else Context()
            links = self._step_link if span.link else None
            made = self._tracers[span.worker].start_span(
                span.name, parent, attributes=span.attributes, links=links, start_time=span.start_ns
            )
        if span.name == "engine_step":
            self._step_link = [otel.Link(made.get_span_context())]
            if not made.get_span_context().trace_flags.sampled:
                self._builder.start_afresh()
        if span.error:
            made.set_status(otel.StatusCode.ERROR, span.error)
        made.end(span.end_ns)
