"""Follows a span file, or a folder or pattern of them, while they grow, are renamed, compressed and removed."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tracekit.errors import TracekitError
from tracekit.formats.sniffing import SniffedFile, sniff
from tracekit.formats.sources import STANDARD_INPUT
from tracekit.store.database import Connection, value
from tracekit.store.otlp_json import load_file
from tracekit.store.progress import Activity
from tracekit.transport.watch.feeds import Complain
from tracekit.transport.watch.state import Cursor, State
from tracekit.transport.watch.tails import Tail

_BATCH_BYTES = 24 * 2**20
_REMEMBERED_LINES = 200_000
_MOST_LISTINGS = 3
_BATCH = "batch.jsonl"
# The batch's first line, so that a damaged one there is not taken for the start of a document of many lines.
_OPENING = b'{"resourceSpans":[{"scopeSpans":[]}]}\n'


class FolderFeed:
    unread_from_ns: int | None = None

    def __init__(self, trace: Path, state: State, scratch: Path, complain: Complain) -> None:
        self._trace, self._cursors, self._scratch, self._complain = trace, state.cursors, scratch, complain
        self._is_one_file = not trace.is_dir() and (trace.exists() or not glob.has_magic(str(trace)))
        self._batch, self._origins = bytearray(), list[tuple[str, int]]()
        # A compressed copy repeats a file's lines, and to skip them is far cheaper than to parse them.
        self._recent, self._older = set[int](), set[int]()

    def extent(self) -> None:
        return None

    def read(self, db: Connection, since_ns: int) -> Iterator[None]:
        # A file that was rotated after it was listed has its last lines under another name by now.
        for _ in range(_MOST_LISTINGS):
            listed = self._list()
            for path, inode in listed.items():
                try:
                    yield from self._read_file(db, path, inode)
                except FileNotFoundError:
                    pass
                except OSError as error:
                    self._complain(f"cannot read {path}: {error.strerror}")
            if self._list() == listed:
                for inode in self._cursors.keys() - listed.values() if listed else ():
                    del self._cursors[inode]
                break
        if self._batch:
            self._load(db)
            yield

    def _list(self) -> dict[Path, int]:
        """Each file with its inode."""
        found = {}
        try:
            if self._trace.is_dir() or self._is_one_file:
                folder = self._trace if self._trace.is_dir() else self._trace.parent
                paths = [path for path in folder.iterdir() if not path.name.startswith(".") or path == self._trace]
            else:
                paths = list(map(Path, glob.glob(str(self._trace), recursive=True)))  # noqa: PTH207
        except OSError as error:
            self._complain(f"cannot list {self._trace}: {error.strerror}")
            return {}
        for path in sorted(paths):
            with suppress(OSError):
                inode = path.stat().st_ino
                if path.is_file() and (inode in self._cursors or self._has_our_name(path)):
                    found[path] = inode
        return found

    def _has_our_name(self, path: Path) -> bool:
        """One file is followed under the names that logrotate gives it, too."""
        rotated = rf"{re.escape(self._trace.name)}([-.]\d[\d-]*)?(\.gz)?"
        return not self._is_one_file or bool(re.fullmatch(rotated, path.name))

    def _read_file(self, db: Connection, path: Path, inode: int) -> Iterator[None]:
        with path.open("rb") as file:
            facts = os.fstat(file.fileno())
            cursor, version = self._cursors.get(inode, Cursor()), (facts.st_size, facts.st_mtime_ns)
            if facts.st_ino != inode or version == cursor.version or not facts.st_size:
                return
            tail = Tail(file, sniffed := sniff(path), cursor, self._scratch, self._complain)
            if not (self._has_our_name(path) or tail.is_the_same_file()):
                del self._cursors[inode]
                return
            self._cursors[inode] = cursor
            if sniffed.holds_spans:
                for number, text in tail:
                    if self._is_new(text := text.rstrip(b"\r\n")):
                        self._batch += text + b"\n"
                        self._origins.append((path.name, number))
                    if len(self._batch) >= _BATCH_BYTES:
                        self._load(db)
                        yield
            else:
                self._complain(f"passed over {path}, as it holds no spans")
            if path.stat().st_ino == inode:  # Otherwise some other file may have been sniffed.
                cursor.version = version

    def _is_new(self, text: bytes) -> bool:
        if not text or (key := hash(text)) in self._recent or key in self._older:
            return False
        if len(self._recent) == _REMEMBERED_LINES:
            self._recent, self._older = set(), self._recent
        self._recent.add(key)
        return True

    def _load(self, db: Connection) -> None:
        """The lines of all files together, since each loading has a fixed cost."""
        path = self._scratch / _BATCH
        try:
            with path.open("wb") as file:
                file.writelines([_OPENING, self._batch])
        except OSError as error:
            raise TracekitError(f"cannot write {path}: {error.strerror}") from error
        load_file(db, SniffedFile(path), Activity(""), is_one_of_several=True)
        problems = value(db, "DELETE FROM store.file_problems RETURNING problem") or ""
        for number, fault in re.findall(rf"^{_BATCH}, line (\d+): (.*)", problems, flags=re.MULTILINE):
            name, own_number = self._origins[min(max(int(number) - 2, 0), len(self._origins) - 1)]
            self._complain(f"{name}, line {own_number}: {fault}")
        path.unlink()
        self._batch, self._origins = bytearray(), []


def require_followable(trace: Path) -> None:
    if trace == STANDARD_INPUT or trace.is_fifo():
        raise TracekitError("a pipe cannot be watched, as it could not be read again: write the spans to a file")
    if not trace.exists() and not glob.has_magic(str(trace)):
        raise TracekitError(f"{trace} does not exist")
    if trace.suffix == ".duckdb":
        raise TracekitError(f"{trace} is a store, which cannot grow while it is read: use tracekit incidents")
    if trace.is_file() and trace.stat().st_size and not sniff(trace).holds_spans:
        raise TracekitError(f"{trace} holds no spans")
