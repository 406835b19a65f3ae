"""Loads OTLP JSON lines. Python only splits the lines; DuckDB parses them, a batch at a time."""

import json
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path

import duckdb
import nanoarrow as na
from nanoarrow.c_array_stream import CArrayStream

from tracekit.database import Connection, quote, rows, run_script, value
from tracekit.errors import TracekitError
from tracekit.formats.lines import Line, LineReader

# Enough spans that each thread fills and compresses row groups of its own.
_BATCH_BYTES = 160 * 2**20
_PIECE_BYTES = 2**20  # DuckDB gives each piece to one thread.
_FAULT_MARK = "Span fault: "  # As in otlp.sql.

_SCALAR = {
    "stringValue": "VARCHAR",
    "intValue": "BIGINT",
    "doubleValue": "DOUBLE",
    "boolValue": "BOOLEAN",
    "bytesValue": "VARCHAR",
    "kvlistValue": "JSON",
}
_ATTRIBUTES = [{"key": "VARCHAR", "value": {**_SCALAR, "arrayValue": {"values": [{**_SCALAR, "arrayValue": "JSON"}]}}}]
_SPAN = {
    "traceId": "VARCHAR",
    "spanId": "VARCHAR",
    "parentSpanId": "VARCHAR",
    "name": "VARCHAR",
    "kind": "VARCHAR",
    "startTimeUnixNano": "BIGINT",
    "endTimeUnixNano": "BIGINT",
    "attributes": _ATTRIBUTES,
    "events": [{"timeUnixNano": "BIGINT", "name": "VARCHAR", "attributes": _ATTRIBUTES}],
    "links": [{"traceId": "VARCHAR", "spanId": "VARCHAR", "attributes": _ATTRIBUTES}],
    "status": {"code": "VARCHAR", "message": "VARCHAR"},
}
_RESOURCE = {"attributes": _ATTRIBUTES}
_SCOPE = {"name": "VARCHAR", "attributes": _ATTRIBUTES}
_SHAPES = {
    "_parse_resources": {"resourceSpans": [{"resource": _RESOURCE, "scopeSpans": [{"scope": _SCOPE}]}]},
    "_parse_request": {"resourceSpans": [{"resource": _RESOURCE, "scopeSpans": [{"scope": _SCOPE, "spans": [_SPAN]}]}]},
}
_PIECE_SCHEMA = na.c_schema(na.struct({"line": na.int64(), "text": na.large_string()}))


class _Piece:
    """Consecutive lines, laid out as Arrow has them, so that DuckDB reads them where they are."""

    def __init__(self) -> None:
        self.numbers, self.offsets, self.text = array("q"), array("q", [0]), bytearray()

    def append(self, line: Line) -> None:
        self.text += line.text
        self.numbers.append(line.number)
        self.offsets.append(len(self.text))

    def lines(self) -> Iterator[Line]:
        for number, (start, end) in zip(self.numbers, pairwise(self.offsets), strict=True):
            yield Line(number, bytes(self.text[start:end]))

    def as_arrow(self) -> object:
        size = len(self.numbers)
        line = na.c_array_from_buffers(na.int64(), size, [None, self.numbers])
        text = na.c_array_from_buffers(na.large_string(), size, [None, self.offsets, self.text])
        return na.c_array_from_buffers(_PIECE_SCHEMA, size, [None], children=[line, text])


class _Lent:
    """DuckDB keeps whatever is registered until the transaction ends, so the list is emptied after use."""

    def __init__(self, pieces: list[_Piece]) -> None:
        self._pieces = pieces

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        arrays = [piece.as_arrow() for piece in self._pieces]
        return CArrayStream.from_c_arrays(arrays, _PIECE_SCHEMA).__arrow_c_stream__()


def load_file(db: Connection, path: Path, *, is_one_of_several: bool) -> None:
    """Append the file's spans to `store`, repeats included. One of several may hold only metrics, or be just begun."""
    for macro, shape in _SHAPES.items():
        db.execute(f"CREATE OR REPLACE TEMP MACRO {macro}(text) AS from_json(text, {quote(json.dumps(shape))})")
    run_script(db, "tracekit.store", "otlp")
    reader = LineReader(path)
    resource_ids: set[int] = set()
    num_spans = 0
    pieces = _pieces(reader)
    while batch := list(islice(pieces, _BATCH_BYTES // _PIECE_BYTES)):
        try:
            for piece in batch:
                piece.text.decode()  # DuckDB takes Arrow's text on trust.
            db.register("raw_lines", _Lent(batch))
            resource_ids.update(_load_resources(db, reader))
            num_spans += value(db, "INSERT INTO store.spans FROM _spans_of(raw_lines)")
        except (duckdb.InvalidInputException, duckdb.ConversionException, UnicodeDecodeError) as error:
            raise _explain(reader, batch, error) from error
        batch.clear()
    db.execute("DROP VIEW IF EXISTS raw_lines")
    if num_spans == 0 and not is_one_of_several:
        raise TracekitError(f"{path} holds no spans" + (f": {reader.problem}" if reader.problem else ""))
    # A file that was still being written last time may be whole now.
    db.execute("DELETE FROM store.file_problems WHERE path = ?", [str(path.resolve())])
    if reader.problem:
        problem = f"{reader.problem}; the spans before that were read, and any after it are lost."
        db.execute(
            "INSERT INTO store.file_problems VALUES (?, ?, ?)", [str(path.resolve()), list(resource_ids), problem]
        )


def _pieces(lines: Iterable[Line]) -> Iterator[_Piece]:
    piece = _Piece()
    for line in lines:
        piece.append(line)
        if len(piece.text) >= _PIECE_BYTES:
            yield piece
            piece = _Piece()
    if piece.numbers:
        yield piece


def _load_resources(db: Connection, reader: LineReader) -> list[int]:
    db.execute("CREATE OR REPLACE TEMP TABLE parsed AS SELECT line, _parse_resources(text) AS request FROM raw_lines")
    if spanless := value(db, "SELECT min(line) FROM parsed WHERE request.resourceSpans IS NULL"):
        raise TracekitError(f"{reader.where(spanless)}: not an OTLP export request: it has no resourceSpans list")
    added = rows(
        db, "INSERT INTO store.resources SELECT DISTINCT resource_id, attributes FROM _scopes_of(parsed) RETURNING *"
    )
    db.execute("DROP TABLE parsed")
    return [resource["resource_id"] for resource in added]


def _explain(reader: LineReader, pieces: list[_Piece], error: Exception) -> TracekitError:
    """The slow path, taken once DuckDB has balked."""
    if _FAULT_MARK in str(error):
        span, _ = json.JSONDecoder().raw_decode(str(error).partition(_FAULT_MARK)[2])
        return TracekitError(f"{reader.where(span['line'])}: the span {span['name']!r} has no {span['lacks']}")
    for line in (line for piece in pieces for line in piece.lines()):
        try:
            json.loads(line.text.decode())
        except UnicodeDecodeError:
            return TracekitError(f"{reader.where(line.number)}: not UTF-8 text")
        except json.JSONDecodeError as fault:
            return TracekitError(f"{reader.where(line.number)}: not valid JSON at column {fault.colno}")
        except (RecursionError, ValueError):
            return TracekitError(f"{reader.where(line.number)}: nested too deeply, or holding too long a number")
    return TracekitError(f"{reader.path} is not valid OTLP JSON: {str(error).splitlines()[0][:200]}")
