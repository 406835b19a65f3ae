"""A server's metrics, under OpenTelemetry's names, for Prometheus and for an OTLP backend."""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry, generate_latest

from instrumented_engine.telemetry.spans import SCOPE
from instrumented_engine.updates import Load

# The boundaries that the GenAI semantic conventions advise, in seconds.
_TTFT_BUCKETS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_TPOT_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)
_DURATION_BUCKETS = tuple(0.01 * 2**power for power in range(14))


class ServerMetrics:
    def __init__(self, resource: Mapping[str, Any], current_load: Callable[[], Load]) -> None:
        self._model = resource["gen_ai.request.model"]
        self._registry = CollectorRegistry()
        readers = [PrometheusMetricReader(registry=self._registry), *_otlp_readers()]
        self._provider = MeterProvider(readers, Resource(resource), shutdown_on_exit=False)
        meter = self._provider.get_meter(SCOPE)

        def histogram(name: str, description: str, buckets: tuple[float, ...]) -> Any:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=buckets)

        def reading(read: Callable[[Load], float]) -> list[Any]:
            return [lambda _: [Observation(read(current_load()))]]

        self._ttft = histogram("gen_ai.server.time_to_first_token", "Arrival to the first token", _TTFT_BUCKETS)
        self._tpot = histogram("gen_ai.server.time_per_output_token", "A request's mean gap", _TPOT_BUCKETS)
        self._duration = histogram("gen_ai.server.request.duration", "Arrival to the last byte", _DURATION_BUCKETS)
        self._tokens = meter.create_counter("tracekit.tokens", description="Tokens of requests that have ended")
        num_blocks = resource["tracekit.engine.num_blocks"]
        gauges: list[tuple[str, str, Callable[[Load], float]]] = [
            ("requests.running", "Requests admitted", lambda load: load.running),
            ("requests.waiting", "Requests queued or preempted", lambda load: load.waiting),
            ("kv.blocks_used", "KV blocks that requests hold", lambda load: load.kv_blocks_used),
            ("kv.usage", "Their share of the pool, from 0 to 1", lambda load: load.kv_blocks_used / num_blocks),
        ]
        for name, description, read in gauges:
            meter.create_observable_gauge(f"tracekit.{name}", reading(read), description=description)
        preemptions = reading(lambda load: load.preemptions)
        meter.create_observable_counter(
            "tracekit.preemptions", preemptions, description="Evictions of running requests"
        )

    def count_request(
        self, operation: str, status: str, *, duration_ns: int, ttft_ns: int | None, tokens: Mapping[str, int]
    ) -> None:
        """`tokens` has `input`, `cached` and `output`."""
        labels = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": SCOPE,
            "gen_ai.request.model": self._model,
        }
        self._duration.record(duration_ns / 1e9, labels if status == "ok" else {**labels, "error.type": status})
        if ttft_ns is None:
            return
        for kind, count in tokens.items():
            self._tokens.add(count, {"type": kind})
        if status == "ok":
            self._ttft.record(ttft_ns / 1e9, labels)
            if tokens["output"] > 1:
                self._tpot.record((duration_ns - ttft_ns) / 1e9 / (tokens["output"] - 1), labels)

    def for_prometheus(self) -> bytes:
        return generate_latest(self._registry)

    def close(self) -> None:
        self._provider.shutdown()


def _otlp_readers() -> list[MetricReader]:
    """Only when asked for: many trace backends take no metrics, and would log an error every minute."""
    variable = os.environ.get
    default = "otlp" if variable("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT") else "none"
    if "otlp" not in (variable("OTEL_METRICS_EXPORTER") or default).replace(" ", "").split(","):
        return []
    endpoint = variable("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT") or variable("OTEL_EXPORTER_OTLP_ENDPOINT") or ""
    protocol = variable("OTEL_EXPORTER_OTLP_METRICS_PROTOCOL") or variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    is_grpc = protocol == "grpc" if protocol else endpoint.rstrip("/").endswith(":4317")
    exporters = import_module(f"opentelemetry.exporter.otlp.proto.{'grpc' if is_grpc else 'http'}.metric_exporter")
    return [PeriodicExportingMetricReader(exporters.OTLPMetricExporter())]
