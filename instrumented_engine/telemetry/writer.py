"""Builds spans and appends them to a file. Run as a module, it does so for the records on its input."""

import gzip
import pickle
import signal
import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from instrumented_engine.config import TraceConfig
from instrumented_engine.records import Record
from instrumented_engine.telemetry.otlp_json import encode_line
from instrumented_engine.telemetry.spans import SpanBuilder

_SPANS_PER_LINE = 1000


class SpanWriter:
    def __init__(self, trace: TraceConfig, resource: Mapping[str, Any]) -> None:
        self._path = Path(trace.path)
        self._resource = resource
        self._builder = SpanBuilder(resource, trace.detail)

    def write(self, records: Iterable[Record]) -> None:
        spans = (span for record in records for span in self._builder.build(record))
        with self._path.open("ab") as file:
            while batch := list(islice(spans, _SPANS_PER_LINE)):
                line = encode_line(self._resource, batch)
                # Each line is a whole gzip member, so the file is readable at any moment.
                file.write(gzip.compress(line, compresslevel=6) if self._path.suffix == ".gz" else line)


def main() -> None:
    # The end of the input is the only signal to stop, so that an interrupted engine keeps its spans.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    writer = SpanWriter(*pickle.load(sys.stdin.buffer))
    print("ready", flush=True)
    while True:
        try:
            records = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):  # The engine closed the pipe, or died mid-message.
            return
        writer.write(records)


if __name__ == "__main__":
    main()
