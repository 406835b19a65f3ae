"""Undoes compression and UTF-16, within a limit on how far a file may expand."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError

GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"

# Spans compress 10 to 50 times.
_FREE_BYTES, _MAX_EXPANSION = 64 * 2**20, 200
_CHUNK_BYTES = 2**16
_BUFFER_BYTES = 2**20


class Unpacker:
    """One for each reading of a file. A stream that is cut off raises `EOFError`, after what it did hold."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes_left = _FREE_BYTES + _MAX_EXPANSION * path.stat().st_size

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        with self._path.open("rb", buffering=_BUFFER_BYTES) as file:
            stream = self.decompressed(file)
            encoding = _utf16_kind(stream.peek(4)[:4])
            yield _stream_of(self._as_utf8(stream, encoding)) if encoding else stream

    def decompressed(self, stream: Any) -> Any:
        magic = stream.peek(4)[:4]
        if magic.startswith(GZIP_MAGIC):
            return _stream_of(self._chunks(gzip.GzipFile(fileobj=stream).read1, "gzip"))
        if magic == ZSTD_MAGIC:
            import pyarrow as pa  # Only here, so that other files read on a machine that has no room for it.

            return _stream_of(self._chunks(pa.CompressedInputStream(stream, "zstd").read, "zstd"))
        return stream

    def _chunks(self, read: Callable[[int], bytes], kind: str) -> Iterator[bytes]:
        try:
            while chunk := read(_CHUNK_BYTES):
                self._bytes_left -= len(chunk)
                if self._bytes_left < 0:
                    limit = f"the limit of 64 MiB plus {_MAX_EXPANSION} times its size"
                    raise TracekitError(f"{self._path} expands past {limit}; decompress it first")
                yield chunk
        except (OSError, zlib.error) as error:
            if "Truncated" in str(error):
                raise EOFError from error
            raise TracekitError(f"{self._path} is a damaged {kind} file: {error}") from error

    def _as_utf8(self, stream: io.BufferedReader, encoding: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            while chunk := stream.read1(_CHUNK_BYTES):
                yield decoder.decode(chunk).encode()
        except UnicodeDecodeError:
            raise TracekitError(f"{self._path} starts as UTF-16 text, and does not go on so") from None


def _utf16_kind(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-le" if start[:1] in (b"{", b"[") and start[1::2] == b"\0\0" else None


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
