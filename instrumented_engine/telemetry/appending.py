"""Appends to a file all or nothing, since half a line would spoil the next."""

import gzip
import os
from contextlib import suppress
from pathlib import Path


def packed_for(file_name: str, lines: bytes) -> bytes:
    """For a `.gz`, as a whole member, so that the file is readable at any moment."""
    return gzip.compress(lines, compresslevel=4) if file_name.endswith(".gz") else lines


def append_whole(path: Path, data: bytes, *, sync: bool = False) -> int:
    """Returns the file's new size in bytes. With `sync`, only once the data would survive a power cut."""
    with path.open("ab", buffering=0) as file:
        size_bytes, rest = file.tell(), memoryview(data)
        try:
            while rest:
                rest = rest[file.write(rest) :]
            if sync:
                os.fsync(file.fileno())
        except OSError:
            with suppress(OSError):
                file.truncate(size_bytes)
            raise
    return size_bytes + len(data)
