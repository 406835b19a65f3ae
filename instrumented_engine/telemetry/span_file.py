"""Appends spans to a file of OTLP JSON lines, or to a series of them."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from instrumented_engine.config import TraceConfig
from instrumented_engine.records import Record
from instrumented_engine.telemetry.appending import append_whole, packed_for
from instrumented_engine.telemetry.otlp_json import encode_line
from instrumented_engine.telemetry.rotating_files import RotatingFiles
from instrumented_engine.telemetry.spans import Span, SpanBuilder


def write_records(records: Iterable[Record], trace: TraceConfig, *resources: Mapping[str, Any]) -> None:
    """For records that are already complete, and so need no process of their own. It appends."""
    assert trace.path is not None
    files = [SpanFile(Path(trace.path), resource) for resource in resources]
    for worker, spans in SpanBuilder(resources, trace.detail).batches(records):
        files[worker].send(spans)


class SpanFile:
    patience_s = 3.0
    _locks: ClassVar[defaultdict[Path, threading.Lock]] = defaultdict(threading.Lock)
    """Two workers' spans share one file."""

    def __init__(self, path: Path, resource: Mapping[str, Any]) -> None:
        self.name = str(path)
        self._path = path
        self._resource = resource
        self._pipe: BinaryIO | None = None

    def send(self, spans: list[Span]) -> None:
        line = packed_for(self._path.name, encode_line(self._resource, spans))
        with self._locks[self._path]:
            if self._path.is_fifo():
                self._write_to_pipe(line)
            else:
                append_whole(self._path, line)  # By name each time, so that the file can be rotated.

    def _write_to_pipe(self, line: bytes) -> None:
        """Kept open, since closing would tell its reader that the trace has ended."""
        pipe, self._pipe = self._pipe or self._path.open("wb"), None
        pipe.write(line)
        pipe.flush()
        self._pipe = pipe


class RotatingSpanFile:
    """Two workers' spans share the files."""

    patience_s = SpanFile.patience_s

    def __init__(self, files: RotatingFiles, resource: Mapping[str, Any]) -> None:
        self.name = files.pattern
        self._files = files
        self._resource = resource

    def send(self, spans: list[Span]) -> None:
        self._files.append(encode_line(self._resource, spans))
