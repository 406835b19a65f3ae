"""Cuts a file into records: lines, JSON documents, or protobuf messages with or without a length in front."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from tracekit.errors import TracekitError
from tracekit.formats import layouts, protobuf
from tracekit.formats.damage import Damage
from tracekit.formats.sniffing import PLAIN_OPENING, SniffedFile
from tracekit.formats.unpacking import BrokenCompression, Unpacker

_MAX_RECORD_BYTES = 256 * 2**20
_TOO_LONG = "longer than the limit of 256 MiB"
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# Where reading can go on after damage: at a request of OTLP's, or an object that starts its line.
_NEXT_RECORD = re.compile(r'\{"resourceSpans"|(?<=[\n\0])\{')
_SEPARATORS = re.compile(r"[\s,\]]*")
# A file with so many faults before its first record, and no sign of one, is no span file, and may be huge.
_MOST_FAULTS_AT_START = 100


class Line(NamedTuple):
    number: int
    """Of the line, or the message, where it starts."""
    text: bytes


class LineReader:
    """Iterates over a file as OTLP JSON requests. What cannot be read is left out, and noted in `damage`."""

    def __init__(self, file: SniffedFile) -> None:
        self.damage = Damage(file.path)
        self.damage.unit = "line" if file.framing == "text" else "message"
        self._file = file
        self._number = 0
        self._has_records = False

    def __iter__(self) -> Iterator[Line]:
        try:
            unpacker = Unpacker(self._file.path)
            with unpacker.open(self._note_broken_compression) as stream:
                for line in self._records(stream, unpacker):
                    self._has_records = True
                    yield line
        except EOFError:
            self.damage.note_cut_off(f"is a compressed file that is cut off after {self.damage.unit} {self._number}")
        except BrokenCompression as error:
            self.damage.note(self._number + 1, str(error), "Nothing after that could be read")
        except FileNotFoundError:  # It was listed a moment ago, and its writer may be deleting old files.
            self.damage.note(1, "the file has just been deleted", "None of it was read")
        except OSError as error:
            raise TracekitError(f"cannot read {self._file.path}: {error.strerror}") from error

    def salvage(self, line: Line) -> list[Line]:
        """Whatever can be read of a line that was passed on unparsed, and that DuckDB could not parse."""
        reading, self._number = self._number, line.number
        saved = list(self._documents(line.text))
        self._number = reading
        return saved

    def _records(self, stream: io.BufferedReader, unpacker: Unpacker) -> Iterator[Line]:
        if self._file.framing == "text":
            return self._lines(unpacker.as_utf8(stream, self._file.encoding))
        if self._file.framing == "prefixed":
            return self._prefixed_messages(stream, unpacker)
        self._number = 1
        return self._message(self._read_all(stream))

    def _lines(self, stream: io.BufferedReader) -> Iterator[Line]:
        is_first = True
        while text := stream.readline(_MAX_RECORD_BYTES):
            self._number += 1
            if len(text) == _MAX_RECORD_BYTES:
                raise self.damage.error_at(self._number, _TOO_LONG)
            text = text.removeprefix(codecs.BOM_UTF8)  # On any line, since files get joined end to end.
            if not text or text.isspace():
                continue
            if text.endswith((b"}\n", b"}\r\n")) and _is_plain(text):  # DuckDB parses these, and is far quicker.
                yield Line(self._number, text)
            elif is_first and _opens_a_document(text) and not stream.peek(1).startswith(PLAIN_OPENING):
                yield from self._documents(text + self._read_all(stream))
            else:
                yield from self._documents(text)
            is_first = False

    def _documents(self, data: bytes) -> Iterator[Line]:
        """Any number of JSON values, one after another."""
        text, position, counted_to, is_recovering = self._decoded(data), 0, 0, False
        while found := _NOT_SPACE.search(text, position):
            self._number += text.count("\n", counted_to, found.start())
            counted_to = start = found.start()
            try:
                document, position = json.JSONDecoder().raw_decode(text, start)
            except (RecursionError, ValueError) as error:
                following = _NEXT_RECORD.search(text, start + 1)
                self._note_unparsed(text, start, error, is_last=following is None)
                position, is_recovering = following.start() if following else len(text), True
                continue
            if is_recovering:  # The records may be items of a list whose start was lost.
                position += len(_SEPARATORS.match(text, position)[0])  # type: ignore[index]  # It always matches.
            yield from self._as_lines(layouts.as_otlp(document, self._note))

    def _decoded(self, data: bytes) -> str:
        try:
            return codecs.getincrementaldecoder("utf-8")().decode(data)  # A cut may fall inside a character.
        except UnicodeDecodeError as error:
            number = self._number + data.count(b"\n", 0, error.start)
            self._note("not UTF-8 text, nor protobuf", number, "What is not UTF-8 was read as question marks")
            return data.decode(errors="replace").replace("\ufffd", "?")

    def _note_unparsed(self, text: str, start: int, error: Exception, *, is_last: bool) -> None:
        if not isinstance(error, json.JSONDecodeError):
            self._note(f"{layouts.TOO_DEEP}, or holding too long a number")
            return
        number = self._number + text.count("\n", start, min(error.pos, len(text.rstrip())))
        if is_last and not text[error.pos :].strip("\0") and text.endswith("\0"):
            self.damage.note_cut_off(f"ends part-way through line {number}, in NUL bytes, as after a power cut")
        elif is_last and text[start] in "{[" and _is_cut_off(text.rstrip("\0"), error):
            self.damage.note_cut_off(f"ends part-way through line {number}")
        else:
            cut = "" if is_last or text[start] not in "{[" else ", where a record seems to be cut off"
            self._note(f"not valid JSON at column {error.colno}{cut}", number)

    def _note(self, fault: str, number: int | None = None, *outcome: str) -> None:
        self.damage.note(number or self._number, fault, *outcome)
        if not self._has_records and self.damage.num_faults == _MOST_FAULTS_AT_START and not self._file.holds_spans:
            raise self.damage.as_error()

    def _note_broken_compression(self) -> None:
        self._note("its gzip data is damaged or cut off here", self._number + 1)

    def _prefixed_messages(self, stream: io.BufferedReader, unpacker: Unpacker) -> Iterator[Line]:
        """The Collector's framing. Each message may be compressed on its own, and may be JSON."""
        for number in count(1):
            if not (prefix := stream.read(4)):
                return
            self._number, length = number, int.from_bytes(prefix)
            if length > _MAX_RECORD_BYTES:
                if not self._has_records:
                    raise self.damage.error_at(number, _TOO_LONG)
                self._note(_TOO_LONG, number, "Nothing after that could be read")
                return
            if len(prefix) < 4 or len(body := stream.read(length)) < length:
                self.damage.note_cut_off(f"ends part-way through message {number}")
                return
            if not length and not any(stream.peek(1)):
                self.damage.note_cut_off(f"ends in NUL bytes after message {number - 1}, as after a power cut")
                return
            try:
                body = self._read_all(unpacker.decompressed(io.BufferedReader(io.BytesIO(body))))
            except (EOFError, BrokenCompression):
                self._note("its compressed data is damaged or cut off")
                continue
            yield from self._documents(body.rstrip() + b"\n") if body.startswith(b"{") else self._message(body)

    def _message(self, body: bytes) -> Iterator[Line]:
        try:
            yield from (Line(self._number, line) for line in protobuf.json_lines(body))
        except layouts.Malformed as error:
            self._note(str(error))

    def _as_lines(self, requests: Iterator[dict[str, Any]]) -> Iterator[Line]:
        for request in requests:
            yield Line(self._number, json.dumps(request, ensure_ascii=False).encode(errors="replace"))

    def _read_all(self, stream: io.BufferedReader) -> bytes:
        if len(data := stream.read(_MAX_RECORD_BYTES)) == _MAX_RECORD_BYTES:
            raise self.damage.error_at(self._number, f"{_TOO_LONG} for a file that is not one record a line")
        return data


def _is_plain(text: bytes) -> bool:
    """In the specification's own spelling, with no nested values whose depth needs checking."""
    return (
        text.startswith(PLAIN_OPENING)
        and b'"scopeSpans"' in text[: 2**16]
        and b"kvlistValue" not in text
        and b'[{"arrayValue"' not in text
    )


def _opens_a_document(text: bytes) -> bool:
    """Whether a first line is JSON that goes on in the next."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text.lstrip().startswith((b"{", b"["))
    return False


def _is_cut_off(text: str, error: json.JSONDecodeError) -> bool:
    """The parser ran out of input, or stopped within its last word. A line that has its newline was not cut."""
    rest = text[error.pos :]
    is_one_whole_line = text.endswith("\n") and text.count("\n") == 1
    return not is_one_whole_line and bool(
        error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]{0,6}\s*", rest)
    )
