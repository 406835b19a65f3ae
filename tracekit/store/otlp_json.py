"""Loads OTLP JSON lines. Python only splits the lines; DuckDB parses them, a batch at a time."""

import json
import weakref
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa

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


class _Lent:
    """DuckDB keeps whatever is registered until the transaction ends, so it must not own the text."""

    def __init__(self, table: pa.Table) -> None:
        self._table = weakref.proxy(table)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__(requested_schema)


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
        lines = pa.Table.from_batches(batch)
        try:
            lines.validate(full=True)
            db.register("raw_lines", _Lent(lines))
            resource_ids.update(_load_resources(db, reader, lines))
            num_spans += value(db, "INSERT INTO store.spans FROM _spans_of(raw_lines)")
        except (duckdb.InvalidInputException, duckdb.ConversionException, pa.ArrowInvalid) as error:
            raise _explain(reader, lines, error) from error
        batch.clear()
        del lines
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


def _pieces(lines: Iterable[Line]) -> Iterator[pa.RecordBatch]:
    numbers, offsets, text = array("q"), array("q", [0]), bytearray()
    for line in lines:
        text += line.text
        numbers.append(line.number)
        offsets.append(len(text))
        if len(text) >= _PIECE_BYTES:
            yield _as_arrow(numbers, offsets, text)
            numbers, offsets, text = array("q"), array("q", [0]), bytearray()
    if numbers:
        yield _as_arrow(numbers, offsets, text)


def _as_arrow(numbers: "array[int]", offsets: "array[int]", text: bytearray) -> pa.RecordBatch:
    line = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)])
    texts = pa.Array.from_buffers(pa.large_string(), len(numbers), [None, pa.py_buffer(offsets), pa.py_buffer(text)])
    return pa.RecordBatch.from_arrays([line, texts], ["line", "text"])


def _load_resources(db: Connection, reader: LineReader, lines: pa.Table) -> list[int]:
    db.execute("CREATE OR REPLACE TEMP TABLE parsed AS SELECT line, _parse_resources(text) AS request FROM raw_lines")
    if spanless := value(db, "SELECT min(line) FROM parsed WHERE request.resourceSpans IS NULL"):
        raise TracekitError(f"{reader.where(spanless)}: not an OTLP export request: it has no resourceSpans list")
    added = rows(
        db, "INSERT INTO store.resources SELECT DISTINCT resource_id, attributes FROM _scopes_of(parsed) RETURNING *"
    )
    db.execute("DROP TABLE parsed")
    return [resource["resource_id"] for resource in added]


def _lines_of(lines: pa.Table) -> Iterator[Line]:
    for piece in lines.to_batches():
        yield from map(Line, piece["line"].to_pylist(), piece["text"].view(pa.large_binary()).to_pylist())


def _explain(reader: LineReader, lines: pa.Table, error: Exception) -> TracekitError:
    """The slow path, taken once DuckDB has balked."""
    if _FAULT_MARK in str(error):
        span, _ = json.JSONDecoder().raw_decode(str(error).partition(_FAULT_MARK)[2])
        return TracekitError(f"{reader.where(span['line'])}: the span {span['name']!r} has no {span['lacks']}")
    for line in _lines_of(lines):
        try:
            json.loads(line.text.decode())
        except UnicodeDecodeError:
            return TracekitError(f"{reader.where(line.number)}: not UTF-8 text")
        except json.JSONDecodeError as fault:
            return TracekitError(f"{reader.where(line.number)}: not valid JSON at column {fault.colno}")
        except (RecursionError, ValueError):
            return TracekitError(f"{reader.where(line.number)}: nested too deeply, or holding too long a number")
    return TracekitError(f"{reader.path} is not valid OTLP JSON: {str(error).splitlines()[0][:200]}")
