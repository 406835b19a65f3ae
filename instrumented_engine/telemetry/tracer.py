"""Takes records from the engine thread, and passes them on from threads of its own."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Protocol

from instrumented_engine.clock import now_ns
from instrumented_engine.config import TraceConfig
from instrumented_engine.records import Loss, Record
from instrumented_engine.telemetry.gc_watch import GcWatch
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.prefix_hashes import PrefixHasher
from instrumented_engine.telemetry.provider_bridge import ProviderBridge
from instrumented_engine.telemetry.writer_process import WriterProcess

_FLUSH_INTERVAL_S = 0.25
# Over a minute of steps at a GPU's pace. Only a sink that is itself held up lets so many wait.
_MAX_PENDING_RECORDS = 20_000


class Sink(Protocol):
    def send(self, records: list[Record]) -> None: ...

    def close(self) -> None:
        """Raises `EngineError` if spans are missing."""


class Tracer:
    def __init__(
        self,
        trace: TraceConfig,
        *resources: Mapping[str, Any],
        watches_gc: bool = True,
        find_backend: Callable[[], OtlpSettings | None] = OtlpSettings.from_environment,
    ) -> None:
        # A host's provider has its own exporters, which the same variables have set up.
        backend = None if trace.tracer_provider else find_backend()
        hasher = PrefixHasher.from_environment()
        sinks: list[Sink] = [WriterProcess(trace, backend, resources, hasher)] if trace.path or backend else []
        if trace.tracer_provider:
            sinks.append(ProviderBridge(trace, resources, hasher))
        self._pumps = [_Pump(sink) for sink in sinks]
        self._gc_watch = GcWatch(self.record) if watches_gc else None

    def record(self, record: Record) -> None:
        """All that the engine thread ever does for tracing. It takes no lock, since a collection may call it."""
        for pump in self._pumps:
            if len(pump.pending) < _MAX_PENDING_RECORDS and not pump.num_dropped:
                pump.pending.append(record)
            else:
                pump.num_dropped += 1

    def close(self) -> None:
        if self._gc_watch:
            self._gc_watch.close()
        with ExitStack() as closing:
            for pump in self._pumps:
                closing.callback(pump.close)


class _Pump:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.pending: deque[Record] = deque()
        self.num_dropped = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tracer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()
        self.sink.close()

    def _run(self) -> None:
        while not self._stopping.wait(_FLUSH_INTERVAL_S):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        was_dropping = bool(self.num_dropped)
        records = [self.pending.popleft() for _ in range(len(self.pending))]
        if was_dropping:  # Nothing has been appended since the first drop, so the loss goes here.
            num_dropped, self.num_dropped = self.num_dropped, 0
            records.append(Loss(now_ns(), num_dropped))
        if records:
            self.sink.send(records)
