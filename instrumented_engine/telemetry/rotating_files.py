"""Appends lines to a series of files in one folder, and deletes the oldest if asked.

A file appears under its final name with its first lines in it, and then only grows, by whole lines or gzip members.
So a reader can follow it by its offset. None is reopened, so a line that a kill cut short stays the last of its file.
"""

import logging
import math
import os
import re
import secrets
import stat
import sys
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from instrumented_engine.rotation import Rotation
from instrumented_engine.telemetry.appending import append_whole, packed_for

_TIDY_INTERVAL_S = 60.0
# Where there are no locks, a file that was written to this lately may be another process's current one.
_UNLOCKED_GRACE_S = 3600

_logger = logging.getLogger(__name__)


class RotatingFiles:
    """`path` only names them: spans.jsonl stands for files like spans-20261227T140210Z-3fa9c1.jsonl."""

    def __init__(self, path: Path, rotation: Rotation, *, sync: bool = False) -> None:
        self._folder, self._rotation, self._sync = path.parent, rotation, sync
        self._stem, self._ending = rotation.stem_and_ending(path)
        self.pattern = str(rotation.pattern(path))
        name = rf"{re.escape(self._stem)}-\d{{8}}T\d{{6}}Z?-[0-9a-f]{{6}}\.jsonl(\.gz)?"
        self._own_names = re.compile(rf"{name}|\.{name}\.draft")
        self._numbers = count(secrets.randbelow(15 * 16**5))
        self._file: Path | None = None
        self._begun_s = 0.0
        self._holding = ExitStack()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._has_warned = False
        self._prunes = min(rotation.keep_bytes, rotation.keep_s) < math.inf
        if self._prunes:
            self._prune()
            threading.Thread(target=self._tidy_until_closed, name="pruning", daemon=True).start()

    def append(self, lines: bytes) -> None:
        """With `sync`, returns once they would survive a power cut. Raises `OSError` if they were not written."""
        data = packed_for(self._ending, lines)
        with self._lock:
            self._finish_if_due()
            try:
                size_bytes = append_whole(self._file, data, sync=self._sync) if self._file else self._begin(data)
            except OSError:
                self._finish()  # After any failure, the next lines start a new file.
                raise
            if size_bytes >= self._rotation.file_bytes:
                self._finish()

    def finished_files(self) -> list[Path]:
        """Finishes the current one. Returns all that no process is writing to, oldest first."""
        with self._lock:
            self._finish()
            finished = []
            for _, path, _ in self._own_files():
                with suppress(BlockingIOError, FileNotFoundError), ExitStack() as holding:
                    _try_lock(path, holding)
                    finished.append(path)
            return finished

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._finish()

    def _begin(self, data: bytes) -> int:
        self._prune()
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        file = self._folder / f"{self._stem}-{stamp}-{next(self._numbers) % 16**6:06x}{self._ending}"
        draft = file.with_name(f".{file.name}.draft")
        try:
            draft.touch(exist_ok=False)
            _try_lock(draft, self._holding)
            size_bytes = append_whole(draft, data, sync=self._sync)
            draft.rename(file)
        except OSError:
            with suppress(OSError):
                draft.unlink()
            raise
        if self._sync:
            sync_folder(self._folder)
        self._file, self._begun_s = file, time.monotonic()
        return size_bytes

    def _finish_if_due(self) -> None:
        if self._file and (time.monotonic() - self._begun_s >= self._rotation.file_s or not self._file.exists()):
            self._finish()

    def _finish(self) -> None:
        self._file = None
        self._holding.close()

    def _tidy_until_closed(self) -> None:
        """Files grow old while nothing is written, too."""
        while not self._closed.wait(_TIDY_INTERVAL_S):
            with self._lock, suppress(OSError):
                self._finish_if_due()
                self._prune()

    def _prune(self) -> None:
        files = self._own_files() if self._prunes else []
        total_bytes = sum(size_bytes for _, _, size_bytes in files)
        for number, (written_s, path, size_bytes) in enumerate(files, 1):
            age_s = time.time() - written_s
            # However small the limit on size, the newest spans stay.
            is_excess = total_bytes > self._rotation.keep_bytes and number < len(files)
            if (is_excess or age_s > self._rotation.keep_s) and path != self._file and self._try_delete(path, age_s):
                total_bytes -= size_bytes

    def _own_files(self) -> list[tuple[float, Path, int]]:
        """The time of each one's last write, and its size. The oldest is first."""
        found = []
        with suppress(OSError):  # Then writing fails too, and says why.
            for path in self._folder.iterdir():
                with suppress(FileNotFoundError):
                    if self._own_names.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                        found.append((status.st_mtime, path, status.st_size))
        return sorted(found)

    def _try_delete(self, path: Path, age_s: float) -> bool:
        try:
            with ExitStack() as holding:
                if not _try_lock(path, holding) and age_s < _UNLOCKED_GRACE_S:
                    return False
                path.unlink()
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass
        except OSError as error:
            if not self._has_warned:
                _logger.warning("cannot delete the old span file %s: %s", path, error.strerror)
            self._has_warned = True
            return False
        return True


def _try_lock(path: Path, holding: ExitStack) -> bool:
    """False if the file system has no locks. Raises `BlockingIOError` if another writer has the file."""
    if sys.platform == "win32":
        return False
    import fcntl

    file = holding.enter_context(path.open("r+b"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def sync_folder(path: Path) -> None:
    """A new file's name is only safe once its folder is. Windows has no such call, and needs none."""
    if os.name == "posix" and os.access(path, os.R_OK):
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
