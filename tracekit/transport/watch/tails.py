"""What has been added to a span file since it was last read, as lines of JSON."""

import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import TracekitError
from tracekit.formats.lines import Line, LineReader
from tracekit.formats.sniffing import PLAIN_OPENING, SniffedFile
from tracekit.formats.unpacking import GZIP_MAGIC, ZSTD_MAGIC
from tracekit.transport.watch.state import Cursor

_MOST_LINE_BYTES = 256 * 2**20
_CHUNK_BYTES, _COPY_BYTES, _MARK_BYTES = 2**16, 16 * 2**20, 256
_GZIP_FRAMING = 16 + zlib.MAX_WBITS
_GZIP_OPENING = GZIP_MAGIC + b"\x08"


class Tail:
    """The cursor moves past a line only once the next is asked for. A record that is half written waits."""

    def __init__(
        self, file: BinaryIO, sniffed: SniffedFile, cursor: Cursor, scratch: Path, complain: Callable[[str], None]
    ) -> None:
        self._file, self._sniffed, self._cursor = file, sniffed, cursor
        self._scratch, self._complain = scratch, complain
        self._size_bytes = os.fstat(file.fileno()).st_size

    def is_the_same_file(self) -> bool:
        """It may have been cut short and filled again, or be another that got the inode of one removed."""
        return self._cursor.offset <= self._size_bytes and self._mark() == self._cursor.mark

    def __iter__(self) -> Iterator[Line]:
        if not self.is_the_same_file():
            self._cursor.offset = self._cursor.lines = self._cursor.mark = 0
        self._file.seek(0)
        magic = self._file.read(4)
        is_gzip, is_zstd = magic.startswith(GZIP_MAGIC), magic == ZSTD_MAGIC
        if self._sniffed.framing == "prefixed" and not (is_gzip or is_zstd):
            return self._messages()
        is_text = self._sniffed.framing == "text" and self._sniffed.encoding.startswith("utf-8") and not is_zstd
        if is_text and (self._cursor.offset or self._has_a_record_a_line(is_gzip)):
            return self._members() if is_gzip else self._lines()
        return self._converted(self._sniffed)

    def _has_a_record_a_line(self, is_gzip: bool) -> bool:
        self._file.seek(0)
        start = self._file.read(2**20)
        with suppress(zlib.error):
            start = zlib.decompressobj(_GZIP_FRAMING).decompress(start, 2**20) if is_gzip else start
        first, newline, rest = start.lstrip().partition(b"\n")
        if not newline:
            return b"\r" not in first  # Or its lines end in that alone.
        return _is_json(first) or (len(rest) > 0 and b"\n" + PLAIN_OPENING in start)

    def _lines(self) -> Iterator[Line]:
        while self._cursor.offset < self._size_bytes:
            self._file.seek(self._cursor.offset)
            text = self._file.readline(_MOST_LINE_BYTES)
            if len(text) == _MOST_LINE_BYTES:
                self._complain(f"{self._sniffed.path.name} has a line of over 256 MiB, which was left out")
            elif text.endswith(b"\n") or (text.endswith((b"}", b"]")) and _is_json(text)):
                yield Line(self._cursor.lines + 1, text)
            else:
                return
            self._advance(self._cursor.offset + len(text), text.endswith(b"\n"))

    def _members(self) -> Iterator[Line]:
        """A member that is still being written is read again next time."""
        while self._cursor.offset < self._size_bytes:
            member, pending, number = zlib.decompressobj(_GZIP_FRAMING), bytearray(), self._cursor.lines
            self._file.seek(self._cursor.offset)
            try:
                while not member.eof and len(pending) < _MOST_LINE_BYTES:
                    data = member.unconsumed_tail or self._file.read(_CHUNK_BYTES)
                    pending += (plain := member.decompress(data, 16 * _CHUNK_BYTES))
                    if not (data or plain or member.eof):
                        return
                    if b"\n" in plain:
                        *whole, pending = pending.split(b"\n")
                        for text in whole:
                            yield Line(number := number + 1, bytes(text))
            except zlib.error:
                pass
            if member.eof:
                end = self._file.tell() - len(member.unused_data)
                if pending:
                    yield Line(number + 1, bytes(pending))
            elif (end := self._next_member()) < self._size_bytes:
                self._complain(f"{self._sniffed.path.name}: its gzip data is damaged after line {number}")
            else:
                self._complain(f"{self._sniffed.path.name}: nothing can be read after line {number}")
            self._advance(end, number - self._cursor.lines)

    def _next_member(self) -> int:
        for position in range(self._cursor.offset + 1, self._size_bytes, _CHUNK_BYTES):
            self._file.seek(position)
            if (index := self._file.read(_CHUNK_BYTES + len(_GZIP_OPENING)).find(_GZIP_OPENING)) >= 0:
                return position + index
        return self._size_bytes

    def _messages(self) -> Iterator[Line]:
        """Each has its length in front."""
        while True:
            end = self._cursor.offset
            while end - self._cursor.offset < _COPY_BYTES:
                self._file.seek(end)
                length = int.from_bytes(self._file.read(4))
                if length > _MOST_LINE_BYTES:
                    self._complain(f"{self._sniffed.path.name}: nothing can be read after byte {end:,}")
                if length > _MOST_LINE_BYTES or end + 4 + length > self._size_bytes:
                    break
                end += 4 + length
            if end == self._cursor.offset:
                return
            self._file.seek(self._cursor.offset)
            copy = self._scratch / self._sniffed.path.name
            try:
                copy.write_bytes(self._file.read(end - self._cursor.offset))
                yield from self._converted(self._sniffed._replace(path=copy))
            finally:
                copy.unlink(missing_ok=True)
            self._advance(end, 0)

    def _converted(self, file: SniffedFile) -> Iterator[Line]:
        """All of it, for a format that cannot be read from the middle."""
        reader = LineReader(file)
        try:
            yield from reader
        except TracekitError as error:
            self._complain(str(error))
        if reader.damage.num_faults:
            self._complain(reader.damage.problems()[0])

    def _advance(self, offset: int, num_lines: int) -> None:
        self._cursor.offset, self._cursor.lines = offset, self._cursor.lines + num_lines
        self._cursor.mark = self._mark()

    def _mark(self) -> int:
        start = self._file.seek(max(self._cursor.offset - _MARK_BYTES, 0))
        ending = self._file.read(self._cursor.offset - start)
        # Lines end much alike, and differ in the ids and times that come a little way into them.
        self._file.seek(0)
        return zlib.crc32(ending + self._file.read(min(self._cursor.offset, 16 * _MARK_BYTES)))


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
