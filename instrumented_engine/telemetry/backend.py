"""Sends the sampled spans to an OTLP backend, as protobuf."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from instrumented_engine.telemetry.otlp_client import MAX_REQUEST_BYTES, connect
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.otlp_values import PROTOBUF_NAMES, ValueEncoder, without_surrogates
from instrumented_engine.telemetry.outbox import Undelivered
from instrumented_engine.telemetry.retries import Refused
from instrumented_engine.telemetry.spans import SCOPE, Span

_attributes = ValueEncoder(PROTOBUF_NAMES).attributes
_logger = logging.getLogger(__name__)


class Backend:
    def __init__(self, settings: OtlpSettings, resource: Mapping[str, Any]) -> None:
        self.name = settings.name
        self.patience_s = settings.timeout_s
        self._client = connect(settings)
        self._resource = resource
        self._last_warning = ""

    def send(self, spans: list[Span]) -> None:
        num_lost, reason = 0, ""
        for num_spans, request in self._requests([span for span in spans if span.is_sampled]):
            try:
                rejected, message = self._client.send(request)
            except Refused as refusal:
                rejected, message = num_spans, str(refusal)
            if rejected:
                num_lost, reason = num_lost + rejected, f"it refused them: {message}"
            elif message and message != self._last_warning:
                self._last_warning = message
                _logger.warning("%s says: %r", self.name, message)
        if num_lost:
            raise Undelivered(reason, num_lost)

    def _requests(self, spans: list[Span]) -> Iterator[tuple[int, bytes]]:
        if not spans:
            return
        request = _encode(self._resource, spans)
        if len(request) <= MAX_REQUEST_BYTES or len(spans) == 1:
            yield len(spans), request
        else:
            yield from self._requests(spans[: len(spans) // 2])
            yield from self._requests(spans[len(spans) // 2 :])


def _encode(resource: Mapping[str, Any], spans: list[Span]) -> bytes:
    request = ExportTraceServiceRequest()
    entry = request.resource_spans.add(resource={"attributes": _attributes(resource)})
    scoped = entry.scope_spans.add(scope={"name": SCOPE})
    for span in spans:
        message = scoped.spans.add(
            trace_id=span.id.trace_id.to_bytes(16),
            span_id=span.id.span_id.to_bytes(8),
            parent_span_id=span.parent_span_id.to_bytes(8) if span.parent_span_id else b"",
            name=span.name,
            kind=span.kind,
            start_time_unix_nano=span.start_ns,
            end_time_unix_nano=span.end_ns,
            attributes=_attributes(span.attributes),
        )
        if span.link:
            message.links.add(trace_id=span.link.trace_id.to_bytes(16), span_id=span.link.span_id.to_bytes(8))
        if span.error:
            message.status.code, message.status.message = Status.STATUS_CODE_ERROR, without_surrogates(span.error)
    return request.SerializeToString()
