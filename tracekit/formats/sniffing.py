"""What a file's start says of it. It is looked at once, and both listing and reading go by the result."""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from tracekit.errors import TracekitError
from tracekit.formats.layouts import SIGNS_OF_SPANS
from tracekit.formats.text import encoding_of
from tracekit.formats.unpacking import BrokenCompression, Unpacker

Framing = Literal["text", "prefixed", "protobuf"]

PLAIN_OPENING = b'{"resourceSpans"'
# A power cut leaves NUL bytes, which say nothing of the encoding, and would pass for UTF-16 or UTF-32.
_LOST_BYTES = re.compile(rb"^\0|\0\0")
_START_BYTES, _SAMPLE_CHARACTERS = 4096, 2**20


class SniffedFile(NamedTuple):
    path: Path
    framing: Framing = "text"
    encoding: str = "utf-8"
    holds_spans: bool = True
    """A guess. If its start cannot be read, yes: reading it for real will say why."""


def sniff(path: Path) -> SniffedFile:
    file = SniffedFile(path)
    with suppress(OSError, EOFError, BrokenCompression, TracekitError), Unpacker(path).open() as stream:
        start = stream.peek(_START_BYTES)[:_START_BYTES]
        if (framing := _framing_of(start)) != "text":
            return SniffedFile(path, framing)
        file = SniffedFile(path, encoding=encoding_of(_LOST_BYTES.split(start[:4])[0]))
        with io.TextIOWrapper(stream, file.encoding, errors="ignore", newline="") as text:
            return file._replace(holds_spans=_looks_like_spans(text.read(_SAMPLE_CHARACTERS), path.name))
    return file


def _framing_of(start: bytes) -> Framing:
    """A protobuf request starts with the byte of a newline, and soon has bytes that no text does."""
    if len(start) > 4 and start[0] < 9 and (start[4:5] in (b"\n", b"{") or start[4:6] in (b"\x28\xb5", b"\x1f\x8b")):
        return "prefixed"
    return "protobuf" if start.startswith(b"\n") and b"\x12" in start else "text"


def _looks_like_spans(sample: str, file_name: str) -> bool:
    opening = PLAIN_OPENING.decode()
    sample = sample.removeprefix("\ufeff")  # Recoding a file may keep its old byte-order mark behind the new one.
    if sample.startswith("\0") and ".jsonl" in file_name:  # Its first block was lost.
        return True
    if sample and opening.startswith(sample):  # It is just begun.
        return True
    if f"\n{opening}" in sample or f"\0{opening}" in sample:  # Its first line may be damaged.
        return True
    return sample.lstrip().startswith(("{", "[")) and bool(SIGNS_OF_SPANS.search(sample))
