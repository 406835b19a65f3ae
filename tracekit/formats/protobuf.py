"""One protobuf message of a file that may also hold metrics and logs."""

from collections.abc import Iterator
from contextlib import suppress

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData

from tracekit.formats.layouts import Malformed
from tracekit.formats.otlp import json_line


def json_lines(body: bytes) -> Iterator[bytes]:
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError:
        request = None
    scopes = [(entry, scoped) for entry in (request.resource_spans if request else ()) for scoped in entry.scope_spans]
    has_ids = all(len(span.trace_id) == 16 and len(span.span_id) == 8 for _, scoped in scopes for span in scoped.spans)
    if (request is None or not has_ids) and _is_another_signal(body):
        return
    if request is None or (body and not request.resource_spans):
        raise Malformed("not a whole OTLP protobuf request")
    for entry, scoped in scopes:
        yield json_line(entry, scoped, scoped.spans)


def _is_another_signal(body: bytes) -> bool:
    """The three share their outer layers, and protobuf reads almost anything as anything. So ask for substance."""
    with suppress(DecodeError):
        scopes = [scoped for entry in MetricsData.FromString(body).resource_metrics for scoped in entry.scope_metrics]
        metrics = [metric for scoped in scopes for metric in scoped.metrics]
        if metrics and all(metric.name and metric.WhichOneof("data") for metric in metrics):
            return True
    with suppress(DecodeError):
        entries = LogsData.FromString(body).resource_logs
        records = [record for entry in entries for scoped in entry.scope_logs for record in scoped.log_records]
        return bool(records) and all(record.time_unix_nano or record.observed_time_unix_nano for record in records)
    return False
