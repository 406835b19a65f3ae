"""A file and a backend at once, each behind its own outbox."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instrumented_engine.errors import EngineError
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.outbox import Outbox
from instrumented_engine.telemetry.span_file import SpanFile
from instrumented_engine.telemetry.spans import Span


class Destinations:
    def __init__(self, path: Path | None, backend: OtlpSettings | None, resource: Mapping[str, Any]) -> None:
        self._outboxes = [Outbox(SpanFile(path, resource), resource)] if path else []
        if backend:
            from instrumented_engine.telemetry.backend import Backend  # gRPC is slow to import.

            self._outboxes.append(Outbox(Backend(backend, resource), resource))

    def put(self, spans: list[Span]) -> None:
        for outbox in self._outboxes:
            outbox.put(spans)

    def close(self) -> None:
        if problems := [problem for outbox in self._outboxes if (problem := outbox.close())]:
            raise EngineError("; ".join(problems))
