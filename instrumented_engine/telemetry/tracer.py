"""Carries records from the engine to the process that makes spans of them.

Encoding in this process would hold the GIL, and so cause the very stalls that it reports.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from instrumented_engine.clock import now_ns
from instrumented_engine.config import TraceConfig
from instrumented_engine.errors import EngineError
from instrumented_engine.records import Loss, Record
from instrumented_engine.telemetry.gc_watch import GcWatch

_FLUSH_INTERVAL_S = 0.25
# Over a minute of steps at a GPU's pace. Only a writer that is itself held up lets so many wait.
_MAX_PENDING_RECORDS = 20_000

_logger = logging.getLogger(__name__)


class Tracer:
    def __init__(self, trace: TraceConfig, resource: Mapping[str, Any]) -> None:
        self._path = _create_empty(Path(trace.path))
        self._pending: deque[Record] = deque()
        self._num_dropped = 0
        self._broken = False
        self._stopping = threading.Event()
        self._writer = subprocess.Popen(
            [sys.executable, "-P", "-m", "instrumented_engine.telemetry.writer"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        self._send(pickle.dumps((TraceConfig(self._path, trace.run_name, trace.detail), resource)))
        assert self._writer.stdout is not None
        self._writer.stdout.readline()  # Its start-up would otherwise compete with the first steps.
        self._pump = threading.Thread(target=self._pump_until_stopped, name="tracer", daemon=True)
        self._pump.start()
        self._gc_watch = GcWatch(self.record)

    def record(self, record: Record) -> None:
        """All that the engine thread ever does for tracing. It takes no lock, since a collection may call it."""
        if len(self._pending) < _MAX_PENDING_RECORDS and not self._num_dropped:
            self._pending.append(record)
        else:
            self._num_dropped += 1

    def close(self) -> None:
        self._gc_watch.close()
        self._stopping.set()
        self._pump.join()
        output, _ = self._writer.communicate()
        if self._writer.returncode != 0 or self._broken:
            cause = output.decode(errors="replace").strip() or f"the writer ended with status {self._writer.returncode}"
            raise EngineError(f"spans are missing: {cause}")

    def _pump_until_stopped(self) -> None:
        while not self._stopping.wait(_FLUSH_INTERVAL_S):
            self._flush()
        self._flush()

    def _flush(self) -> None:
        was_dropping = bool(self._num_dropped)
        records = []
        for _ in range(len(self._pending)):
            records.append(pickle.dumps(self._pending.popleft()))
            time.sleep(0)  # Lets go of the GIL, so that the engine never waits for more than one record.
        if was_dropping:  # Nothing has been appended since the first drop, so the loss goes here.
            num_dropped, self._num_dropped = self._num_dropped, 0
            records.append(pickle.dumps(Loss(now_ns(), num_dropped)))
        if records and not self._broken:
            self._send(pickle.dumps(records))

    def _send(self, message: bytes) -> None:
        pipe = self._writer.stdin
        assert pipe is not None
        try:
            pipe.write(message)
            pipe.flush()
        except OSError:
            self._broken = True
            _logger.warning("the process that writes spans has ended; later spans are lost")
            with suppress(OSError):
                pipe.close()
            self._writer.stdin = None


def _create_empty(path: Path) -> Path:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_fifo():  # Opening a pipe would wait for its reader.
            path.write_bytes(b"")
    except OSError as error:
        raise EngineError(f"cannot write spans to {path}: {error.strerror}") from error
    return path.absolute()
