"""Appends to a folder of span files, durably."""

import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from instrumented_engine.telemetry.appending import append_whole
from tracekit.errors import TracekitError

_FILE_BYTES = 256 * 2**20


class SpanFolder:
    """No file is ever reopened, so a line that a kill cut short stays the last of its file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: Path | None = None
        self._lock = threading.Lock()
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TracekitError(f"cannot use {path} as a folder: {error.strerror}") from error
        if not os.access(path, os.W_OK):
            raise TracekitError(f"cannot write to the folder {path}")
        self._sync_folder(path.absolute().parent)

    def append(self, lines: bytes) -> None:
        """Returns once they would survive a power cut. Raises `OSError` otherwise."""
        with self._lock:
            file, self._file = self._file, None  # After any failure, the next lines start a new file.
            is_new = file is None or not file.exists()
            if file is None or is_new:
                file = self.path / f"spans-{time.strftime('%Y%m%dT%H%M%S')}-{uuid.uuid4().hex[:6]}.jsonl"
            try:
                size_bytes = append_whole(file, lines, sync=True)
            except OSError:
                if is_new:  # Or a full disk would leave an empty file for every request.
                    with suppress(OSError):
                        file.unlink()
                raise
            if is_new:
                self._sync_folder(self.path)
            self._file = file if size_bytes < _FILE_BYTES else None

    @staticmethod
    def _sync_folder(path: Path) -> None:
        """A new file's name is only safe once its folder is. Windows has no such call, and needs none."""
        if os.name == "posix" and os.access(path, os.R_OK):
            handle = os.open(path, os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)
