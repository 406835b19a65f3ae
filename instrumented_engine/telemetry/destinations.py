"""A file and a backend at once, each behind its own outbox."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from instrumented_engine.errors import EngineError
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.outbox import Destination, Outbox
from instrumented_engine.telemetry.rotating_files import RotatingFiles
from instrumented_engine.telemetry.span_file import RotatingSpanFile, SpanFile
from instrumented_engine.telemetry.spans import Span


class Destinations:
    def __init__(
        self, path: Path | RotatingFiles | None, backend: OtlpSettings | None, *resources: Mapping[str, Any]
    ) -> None:
        self._outboxes = [[Outbox(_file(path, resource), resource)] if path else [] for resource in resources]
        self._resources = resources
        if backend:
            self.add_backend(backend)

    def add_backend(self, backend: OtlpSettings) -> None:
        from instrumented_engine.telemetry.backend import Backend  # gRPC is slow to import.

        for outboxes, resource in zip(self._outboxes, self._resources, strict=True):
            outboxes.append(Outbox(Backend(backend, resource), resource))

    def put(self, spans: list[Span], worker: int = 0) -> None:
        for outbox in self._outboxes[worker]:
            outbox.put(spans)

    def close(self) -> None:
        if problems := [problem for outboxes in self._outboxes for outbox in outboxes if (problem := outbox.close())]:
            raise EngineError("; ".join(problems))


def _file(path: Path | RotatingFiles, resource: Mapping[str, Any]) -> Destination:
    return SpanFile(path, resource) if isinstance(path, Path) else RotatingSpanFile(path, resource)
