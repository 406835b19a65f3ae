"""Batches of spans that wait for a destination: a few in memory, and the rest on disk."""

import pickle
import tempfile
import zlib
from collections import deque
from pathlib import Path
from typing import NamedTuple

from instrumented_engine.telemetry.spans import Span

MAX_BATCHES_IN_MEMORY = 32
MAX_BYTES_ON_DISK = 2 * 2**30


class _Spilled(NamedTuple):
    path: Path
    num_bytes: int


class Backlog:
    """First in, first out. Its owner does the locking."""

    def __init__(self) -> None:
        self._batches: deque[list[Span] | _Spilled] = deque()
        self._batches_in_memory = self._bytes_on_disk = self._num_files = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def try_append(self, spans: list[Span]) -> bool:
        """False if there is no room for them anywhere."""
        if self._batches_in_memory < MAX_BATCHES_IN_MEMORY:
            self._batches_in_memory += 1
            self._batches.append(spans)
            return True
        if self._bytes_on_disk >= MAX_BYTES_ON_DISK:
            return False
        try:
            self._batches.append(self._spill(spans))
        except OSError:
            return False
        return True

    def pop(self) -> list[Span]:
        batch = self._batches.popleft()
        if not isinstance(batch, _Spilled):
            self._batches_in_memory -= 1
            return batch
        self._bytes_on_disk -= batch.num_bytes
        spans: list[Span] = pickle.loads(zlib.decompress(batch.path.read_bytes()))
        batch.path.unlink()
        return spans

    def _spill(self, spans: list[Span]) -> _Spilled:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="tracekit-backlog-")
        self._num_files += 1
        path = Path(self._folder.name) / str(self._num_files)
        num_bytes = path.write_bytes(zlib.compress(pickle.dumps(spans), level=1))
        self._bytes_on_disk += num_bytes
        return _Spilled(path, num_bytes)
