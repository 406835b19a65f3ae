"""Takes a path for a new recording, without destroying one that is worth keeping."""

import gzip
import logging
import os
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from instrumented_engine.errors import EngineError

_logger = logging.getLogger(__name__)


@contextmanager
def claimed(path: Path, *, keeps_previous: bool = False, keeps_cut_off: bool = True) -> Iterator[Path]:
    """Empties the file, and until the block ends, stops any other recording from doing the same.

    What it held is first moved aside if `keeps_previous`, or if its recording was cut off: that is a crash's evidence.
    """
    real = path.resolve()
    marker = real.with_name(f".{real.name}.recording")  # Only a recording that is killed leaves this behind.
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.is_fifo():  # Opening a pipe would wait for its reader.
                file = _open_locked(path, stack)
                if real.stat().st_size and (
                    keeps_previous or (keeps_cut_off and (marker.exists() or _is_cut_off(real)))
                ):
                    _logger.warning("the recording that was at %s is kept as %s", path, _move_aside(real))
                    file = _open_locked(path, stack)
                file.truncate(0)
                with suppress(OSError):  # The file may be writable where its folder is not.
                    marker.touch()
                    stack.callback(marker.unlink, missing_ok=True)
        except OSError as error:
            raise EngineError(f"cannot write spans to {path}: {error.strerror}") from error
        yield path.absolute()


def in_writable_folder(path: Path) -> Path:
    """For a recording that rotates. Its files have new names, so there is nothing to take."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent, prefix=".").close()
    except OSError as error:
        raise EngineError(f"cannot write spans to {path.parent}: {error.strerror}") from error
    return path.absolute()


def _open_locked(path: Path, stack: ExitStack) -> BinaryIO:
    file = stack.enter_context(path.open("ab"))
    if sys.platform == "win32":
        return file
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise EngineError(f"cannot write spans to {path}: another recording is writing to it") from None
    except OSError:
        pass  # Some network file systems have no locks.
    return file


def _is_cut_off(path: Path) -> bool:
    """Whether it ends part-way through a line, or with requests still open."""
    open_requests, line = 0, b""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if not b'{"resourceSpans"'.startswith(file.peek(16)[:16]):
                return False
            for line in file:
                open_requests += line.count(b'"name":"request_arrived"') - line.count(b'"name":"request"')
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return True
    return open_requests > 0 or not line.endswith(b"\n")


def _move_aside(path: Path) -> Path:
    """server.jsonl becomes server.previous-20261227T140210Z.jsonl, after the time of its last write."""
    stem, ending, zipped = path.name.rpartition(".jsonl") if ".jsonl" in path.name else (path.name, "", "")
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(path.stat().st_mtime))
    names = (f"{stem}.previous-{stamp}{f'-{n}' * (n > 1)}{ending}{zipped}" for n in count(1))
    return path.rename(next(aside for aside in map(path.with_name, names) if not os.path.lexists(aside)))
