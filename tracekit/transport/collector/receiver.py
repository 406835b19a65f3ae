"""What both protocols do with an export request."""

import logging
import threading
from collections.abc import Iterable
from contextlib import suppress

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tracekit.formats.layouts import MAX_DEPTH, SPAN_LEVEL, TOO_DEEP
from tracekit.formats.otlp import json_line
from tracekit.store.otlp_json import SPAN_SCHEMA
from tracekit.transport.collector.folder import SpanFolder

_SPAN_VALUE_LEVEL = SPAN_LEVEL + 3
_SPANS_PER_LINE = 1000
# As JSON it may be many times larger, and must still fit in a line that tracekit will read.
_MAX_LINE_SPAN_BYTES = 8 * 2**20

_logger = logging.getLogger(__name__)


class Receiver:
    def __init__(self, folder: SpanFolder, max_request_bytes: int) -> None:
        self.max_request_bytes = max_request_bytes
        self.num_spans = 0
        self._folder = folder
        self._counting = threading.Lock()
        self._is_failing = False

    @property
    def too_large(self) -> str:
        return f"the request is over the limit of {self.max_request_bytes:,} bytes, once decompressed"

    def accept(self, request: ExportTraceServiceRequest) -> ExportTraceServiceResponse:
        """Spans that tracekit could not read back are rejected. Raises `OSError` if the rest are not on disk."""
        lines, num_kept, response = [], 0, ExportTraceServiceResponse()
        for entry in request.resource_spans:
            for scoped in entry.scope_spans:
                batch: list[Span] = []
                shared_bytes = num_bytes = entry.resource.ByteSize() + scoped.scope.ByteSize()
                shared_fault = _shared_fault([*entry.resource.attributes, *scoped.scope.attributes])
                for span in scoped.spans:
                    if fault := shared_fault or _fault(span, shared_bytes):
                        response.partial_success.rejected_spans += 1
                        response.partial_success.error_message = f"the span {span.name[:80]!r} {fault}"
                        continue
                    batch.append(span)
                    num_kept, num_bytes = num_kept + 1, num_bytes + span.ByteSize()
                    if len(batch) == _SPANS_PER_LINE or num_bytes > _MAX_LINE_SPAN_BYTES:
                        lines.append(json_line(entry, scoped, batch))
                        batch, num_bytes = [], shared_bytes
                if batch:
                    lines.append(json_line(entry, scoped, batch))
        if lines:
            self._store(b"".join(lines))
        with self._counting:
            self.num_spans += num_kept
        if rejected := response.partial_success.rejected_spans:
            _logger.warning("rejected %d spans: %s", rejected, response.partial_success.error_message)
        return response

    def _store(self, lines: bytes) -> None:
        try:
            self._folder.append(lines)
        except OSError as error:
            if not self._is_failing:
                _logger.warning("cannot write to %s, so senders are told to retry: %s", self._folder.path, error)
            self._is_failing = True
            raise
        self._is_failing = False


def _fault(span: Span, shared_bytes: int) -> str | None:
    if len(span.trace_id) != 16 or len(span.span_id) != 8 or len(span.parent_span_id) not in (0, 8):
        return "has an id of the wrong length"
    if max(span.start_time_unix_nano, span.end_time_unix_nano) >= 2**63:
        return "has a time out of range"
    if span.ByteSize() + shared_bytes > _MAX_LINE_SPAN_BYTES:
        return "is over 8 MiB with its resource"
    parts: list[Span.Event | Span.Link] = [*span.events, *span.links]
    if _is_too_deep(span.attributes, _SPAN_VALUE_LEVEL) or any(
        _is_too_deep(part.attributes, _SPAN_VALUE_LEVEL + 2) for part in parts
    ):
        return f"is {TOO_DEEP}"
    return None


def _shared_fault(attributes: list[KeyValue]) -> str | None:
    """Of a resource and its scope."""
    if _is_too_deep(attributes, _SPAN_VALUE_LEVEL):
        return f"has a resource that is {TOO_DEEP}"
    for value in (item.value for item in attributes if item.key == "tracekit.schema.version"):
        with suppress(TypeError, ValueError):
            if not (version := float(getattr(value, value.WhichOneof("value") or "int_value"))) <= SPAN_SCHEMA:
                return f"has span schema {version:g}, and this tracekit reads {SPAN_SCHEMA}: upgrade it"
    return None


def _is_too_deep(attributes: Iterable[KeyValue], level: int) -> bool:
    return any(level + _json_depth(item.value) >= MAX_DEPTH for item in attributes)


def _json_depth(value: AnyValue) -> int:
    """How many levels lie below it, once it is written as JSON."""
    match value.WhichOneof("value"):
        case "kvlist_value":
            return 4 + max((_json_depth(item.value) for item in value.kvlist_value.values), default=0)
        case "array_value":
            return 3 + max(map(_json_depth, value.array_value.values), default=0)
        case _:
            return 1
