"""The engine's end of the process in writer.py.

Encoding spans in the engine's process would hold the GIL, and so cause the very stalls that they report.
"""

import logging
import pickle
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from instrumented_engine.config import ServerTrace, TraceConfig
from instrumented_engine.errors import EngineError
from instrumented_engine.processes import start_module
from instrumented_engine.records import Record
from instrumented_engine.telemetry.claim import claimed, in_writable_folder
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.prefix_hashes import PrefixHasher
from instrumented_engine.telemetry.spans import Resources

_logger = logging.getLogger(__name__)


class WriterProcess:
    def __init__(
        self, trace: TraceConfig, backend: OtlpSettings | None, resources: Resources, hasher: PrefixHasher | None
    ) -> None:
        self._claim = ExitStack()
        path, rotation = None, trace.rotation if isinstance(trace, ServerTrace) else None
        if trace.path and rotation:
            path = in_writable_folder(Path(trace.path))
        elif trace.path:
            path = self._claim.enter_context(claimed(Path(trace.path), keeps_previous=isinstance(trace, ServerTrace)))
        self.process = start_module("instrumented_engine.telemetry.writer")
        self._write((path, rotation, backend, trace.detail, resources, hasher))
        assert self.process.stdout is not None
        self.process.stdout.readline()  # Its start-up would otherwise compete with the first steps.

    def send(self, records: list[Record]) -> None:
        pickles = []
        for record in records:
            pickles.append(pickle.dumps(record))
            time.sleep(0)  # Lets go of the GIL, so that the engine never waits for more than one record.
        self._write(pickles)

    def close(self) -> None:
        is_broken = self.process.stdin is None
        with self._claim:
            output, _ = self.process.communicate()
        if self.process.returncode != 0 or is_broken:
            cause = output.decode(errors="replace").strip() or f"the writer ended with status {self.process.returncode}"
            raise EngineError(f"spans are missing: {cause}")

    def _write(self, message: object) -> None:
        if (pipe := self.process.stdin) is None:
            return
        try:
            pipe.write(pickle.dumps(message))
            pipe.flush()
        except OSError:
            _logger.warning("the process that writes spans has ended; later spans are lost")
            with suppress(OSError):
                pipe.close()
            self.process.stdin = None
