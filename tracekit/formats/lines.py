"""Cuts a file into records: lines, JSON documents, or protobuf messages with or without a length in front."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tracekit.errors import TracekitError
from tracekit.formats import layouts, protobuf
from tracekit.formats.unpacking import Unpacker

_MAX_RECORD_BYTES = 256 * 2**20
_TOO_LONG = "longer than the limit of 256 MiB"
_PLAIN_OPENING = b'{"resourceSpans"'
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_SIGNS_OF_SPANS = re.compile(
    rb'"(resource_?[sS]pans|batches|traceID|localEndpoint|start_unix_ns|total_output_tokens|request_start_ns|guidellm_version)"'
    rb'|"traceId"\s*:[^{]*"id"|"context"\s*:\s*\{\s*"trace_id"'
)
_SNIFF_BYTES = 2**20


class Line(NamedTuple):
    number: int
    """Of the line, or the message, where it starts."""
    text: bytes


class LineReader:
    """Iterates over a file as OTLP JSON requests. Afterwards, `problem` says whether its end was cut off."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.problem: str | None = None
        self._unit, self._number = "line", 0

    def where(self, number: int) -> str:
        return f"{self.path}, {self._unit} {number}"

    def __iter__(self) -> Iterator[Line]:
        try:
            unpacker = Unpacker(self.path)
            with unpacker.open() as stream:
                framing = _framing(stream.peek(4096)[:4096])
                self._unit = "line" if framing == "text" else "message"
                if framing == "text":
                    yield from self._lines(stream)
                elif framing == "prefixed":
                    yield from self._prefixed_messages(stream, unpacker)
                else:
                    self._number = 1
                    yield from self._message(self._read_all(stream))
        except EOFError:
            self.problem = f"{self.path.name} is a compressed file that is cut off after {self._unit} {self._number}"
        except layouts.Malformed as error:
            raise TracekitError(f"{self.where(self._number)}: {error}") from None
        except OSError as error:
            raise TracekitError(f"cannot read {self.path}: {error.strerror}") from error

    def _lines(self, stream: io.BufferedReader) -> Iterator[Line]:
        is_first = True
        while text := stream.readline(_MAX_RECORD_BYTES):
            self._number += 1
            if len(text) == _MAX_RECORD_BYTES:
                raise layouts.Malformed(_TOO_LONG)
            text = text.removeprefix(codecs.BOM_UTF8)
            if not text or text.isspace():
                continue
            if text.endswith((b"}\n", b"}\r\n")) and _is_plain(text):  # DuckDB parses these, and is far quicker.
                yield Line(self._number, text)
            elif is_first and text.lstrip().startswith((b"{", b"[")) and not _is_json(text):
                yield from self._documents(text + self._read_all(stream))
            else:
                yield from self._documents(text)
            is_first = False

    def _documents(self, data: bytes) -> Iterator[Line]:
        """Any number of JSON values, one after another."""
        try:
            text = codecs.getincrementaldecoder("utf-8")().decode(data)  # A cut may fall inside a character.
        except UnicodeDecodeError:
            raise layouts.Malformed("not UTF-8 text, nor protobuf") from None
        decoder, position, counted_to = json.JSONDecoder(), 0, 0
        while found := _NOT_SPACE.search(text, position):
            self._number += text.count("\n", counted_to, found.start())
            counted_to = found.start()
            try:
                document, position = decoder.raw_decode(text, found.start())
            except json.JSONDecodeError as error:
                self._number += text.count("\n", counted_to, min(error.pos, len(text.rstrip())))
                if found[0] in "{[" and _is_cut_off(text, error):
                    self.problem = f"{self.path.name} ends part-way through line {self._number}"
                    return
                raise layouts.Malformed(f"not valid JSON at column {error.colno}") from None
            except (RecursionError, ValueError):
                raise layouts.Malformed(f"{layouts.TOO_DEEP}, or holding too long a number") from None
            yield from self._as_lines(layouts.as_otlp(document))

    def _prefixed_messages(self, stream: io.BufferedReader, unpacker: Unpacker) -> Iterator[Line]:
        """The Collector's framing. Each message may be compressed on its own, and may be JSON."""
        for number in count(1):
            if not (prefix := stream.read(4)):
                return
            self._number, length = number, int.from_bytes(prefix)
            if length > _MAX_RECORD_BYTES:
                raise layouts.Malformed(_TOO_LONG)
            if len(prefix) < 4 or len(body := stream.read(length)) < length:
                self.problem = f"{self.path.name} ends part-way through message {number}"
                return
            try:
                body = self._read_all(unpacker.decompressed(io.BufferedReader(io.BytesIO(body))))
            except EOFError:
                raise layouts.Malformed("its compressed data is cut off") from None
            yield from self._documents(body.rstrip() + b"\n") if body.startswith(b"{") else self._message(body)

    def _message(self, body: bytes) -> Iterator[Line]:
        return (Line(self._number, line) for line in protobuf.json_lines(body))

    def _as_lines(self, requests: Iterator[dict[str, Any]]) -> Iterator[Line]:
        for request in requests:
            yield Line(self._number, json.dumps(request, ensure_ascii=False).encode(errors="replace"))

    @staticmethod
    def _read_all(stream: io.BufferedReader) -> bytes:
        if len(data := stream.read(_MAX_RECORD_BYTES)) == _MAX_RECORD_BYTES:
            raise layouts.Malformed(f"{_TOO_LONG} for a file that is not one record a line")
        return data


def holds_spans(path: Path) -> bool:
    """A guess from its start. If it is damaged, yes: reading it for real will say how."""
    try:
        with Unpacker(path).open() as stream:
            start = stream.peek(4096)[:4096]
            if _framing(start) != "text":
                return True
            if start.strip() and _PLAIN_OPENING.startswith(start):
                return True
            start = stream.read(_SNIFF_BYTES)
    except (OSError, EOFError, TracekitError):
        return True
    is_json = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"["))
    return is_json and bool(
        _SIGNS_OF_SPANS.search(start) or start.startswith((b'{"resourceMetrics"', b'{"resourceLogs"'))
    )


def _framing(start: bytes) -> str:
    """A protobuf request starts with the byte of a newline, and soon has bytes that no text does."""
    if len(start) > 4 and start[0] < 9 and (start[4:5] in (b"\n", b"{") or start[4:6] in (b"\x28\xb5", b"\x1f\x8b")):
        return "prefixed"
    return "protobuf" if start.startswith(b"\n") and b"\x12" in start else "text"


def _is_plain(text: bytes) -> bool:
    """In the specification's own spelling, with no nested values whose depth needs checking."""
    return (
        text.startswith(_PLAIN_OPENING)
        and b'"scopeSpans"' in text[: 2**16]
        and b"kvlistValue" not in text
        and b'[{"arrayValue"' not in text
    )


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_cut_off(text: str, error: json.JSONDecodeError) -> bool:
    """The parser ran out of input, or stopped within its last word. A line that has its newline was not cut."""
    rest = text[error.pos :]
    is_one_whole_line = text.endswith("\n") and text.count("\n") == 1
    return not is_one_whole_line and bool(
        error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]{0,6}\s*", rest)
    )
