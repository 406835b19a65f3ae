"""Undoes compression, within a limit on how far a file may expand, and turns UTF-16 into UTF-8."""

import codecs
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tracekit.errors import TracekitError

GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"

# Spans compress 10 to 50 times.
_FREE_BYTES, _MAX_EXPANSION = 64 * 2**20, 200
_GZIP_FRAMING = 16 + zlib.MAX_WBITS
_CHUNK_BYTES = 2**16
_BUFFER_BYTES = 2**20


class BrokenCompression(Exception):
    """What came before it has been read."""


class Unpacker:
    """One for each reading of a file. A stream that is cut off raises `EOFError`, after what it did hold."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes_left = _FREE_BYTES + _MAX_EXPANSION * path.stat().st_size

    @contextmanager
    def open(self, note_damage: Callable[[], None] = lambda: None) -> Iterator[io.BufferedReader]:
        with self._path.open("rb", buffering=_BUFFER_BYTES) as file:
            yield self.decompressed(file, note_damage)

    def as_utf8(self, stream: io.BufferedReader, encoding: str) -> io.BufferedReader:
        """UTF-8 is passed on unchecked, which is quick, and lets a bad byte cost no more than its line."""
        return stream if encoding.startswith("utf-8") else _stream_of(self._recoded(stream, encoding))

    def decompressed(self, stream: Any, note_damage: Callable[[], None] = lambda: None) -> Any:
        magic = stream.peek(4)[:4]
        if magic.startswith(GZIP_MAGIC):
            return _stream_of(self._chunks(_gzip_members(stream, note_damage), "gzip"))
        if magic == ZSTD_MAGIC:
            import pyarrow as pa  # Only here, so that other files read on a machine that has no room for it.

            return _stream_of(
                self._chunks(iter(partial(pa.CompressedInputStream(stream, "zstd").read, _CHUNK_BYTES), b""), "zstd")
            )
        return stream

    def _chunks(self, chunks: Iterator[bytes], kind: str) -> Iterator[bytes]:
        try:
            for chunk in chunks:
                self._bytes_left -= len(chunk)
                if self._bytes_left < 0:
                    limit = f"the limit of 64 MiB plus {_MAX_EXPANSION} times its size"
                    raise TracekitError(f"{self._path} expands past {limit}; decompress it first")
                yield chunk
        except (OSError, zlib.error) as error:
            if "Truncated" in str(error):
                raise EOFError from error
            raise BrokenCompression(f"its {kind} data is damaged") from error

    def _recoded(self, stream: io.BufferedReader, encoding: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            while chunk := stream.read1(_CHUNK_BYTES):
                yield decoder.decode(chunk).encode()
        except UnicodeDecodeError:
            raise TracekitError(f"{self._path} starts as UTF-16 text, and does not go on so") from None


def _gzip_members(file: BinaryIO, note_damage: Callable[[], None]) -> Iterator[bytes]:
    """A writer appends a member at a time, so those after a damaged one are sound. `gzip` itself would stop there."""
    start: int | None = 0
    while start is not None:
        member = zlib.decompressobj(_GZIP_FRAMING)
        file.seek(start)
        try:
            while not member.eof:
                data = member.unconsumed_tail or file.read(_CHUNK_BYTES)
                yield (plain := member.decompress(data, _CHUNK_BYTES))
                if not (data or plain or member.eof):
                    raise EOFError
        except (EOFError, zlib.error):
            if (start := _next_member(file, start + 1)) is None:
                raise
            note_damage()
            yield b"\n"
        else:
            start = file.seek(-len(member.unused_data), io.SEEK_CUR)
            start = start if file.read(1) else None


def _next_member(file: BinaryIO, position: int) -> int | None:
    opening = GZIP_MAGIC + b"\x08"
    while file.seek(position) and len(data := file.read(_BUFFER_BYTES)) >= len(opening):
        if opening in data:
            return position + data.index(opening)
        position += len(data) - len(opening) + 1
    return None


def _stream_of(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Chunks(chunks), _CHUNK_BYTES)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
