"""Loads OTLP JSON lines. Python only splits the lines; DuckDB parses them, a batch at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import duckdb
import pyarrow as pa

from tracekit.database import Connection, quote, rows, run_script, value
from tracekit.errors import TracekitError
from tracekit.store.lines import Line, LineReader

_BATCH_BYTES = 32 * 2**20
_PIECES_PER_BATCH = 16  # DuckDB gives each piece to one thread.
_OTHER_SIGNALS = {"resourceMetrics", "resourceLogs", "resourceProfiles"}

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
    "kind": "INTEGER",
    "startTimeUnixNano": "BIGINT",
    "endTimeUnixNano": "BIGINT",
    "attributes": _ATTRIBUTES,
    "events": [{"timeUnixNano": "BIGINT", "name": "VARCHAR", "attributes": _ATTRIBUTES}],
    "links": [{"traceId": "VARCHAR", "spanId": "VARCHAR", "attributes": _ATTRIBUTES}],
    "status": {"code": "INTEGER", "message": "VARCHAR"},
}
_SCOPE_SPANS = [{"scope": {"name": "VARCHAR"}, "spans": [_SPAN]}]
_REQUEST = {"resourceSpans": [{"resource": {"attributes": _ATTRIBUTES}, "scopeSpans": _SCOPE_SPANS}]}


def load_file(db: Connection, path: Path) -> None:
    """Append the file's spans to `store`, repeats included."""
    reader = LineReader(path)
    resource_ids: set[int] = set()
    num_spans = 0
    for batch in _batches(reader):
        try:
            _parse(db, path, batch)
            resources = rows(db, "SELECT DISTINCT resource_id FROM parsed_resources")
            resource_ids.update(resource["resource_id"] for resource in resources)
            db.execute("INSERT INTO store.resources SELECT DISTINCT resource_id, attributes FROM parsed_resources")
            num_spans += value(db, "INSERT INTO store.spans SELECT * EXCLUDE line FROM parsed_spans")
        except (duckdb.InvalidInputException, duckdb.ConversionException, pa.ArrowInvalid) as error:
            for line in batch:
                _check_line(path, line)
            raise TracekitError(f"{path} is not valid OTLP JSON: {str(error).splitlines()[0][:200]}") from error
    if num_spans == 0:
        raise TracekitError(f"{path} holds no spans" + (f": {reader.problem}" if reader.problem else ""))
    # A file that was still being written last time may be whole now.
    db.execute("DELETE FROM store.file_problems WHERE path = ?", [str(path.resolve())])
    if reader.problem:
        problem = f"{reader.problem}; the spans before that were read, and any after it are lost."
        db.execute(
            "INSERT INTO store.file_problems VALUES (?, ?, ?)", [str(path.resolve()), list(resource_ids), problem]
        )


def _batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    batch: list[Line] = []
    num_bytes = 0
    for line in lines:
        batch.append(line)
        num_bytes += len(line.text)
        if num_bytes >= _BATCH_BYTES:
            yield batch
            batch, num_bytes = [], 0
    if batch:
        yield batch


def _parse(db: Connection, path: Path, batch: list[Line]) -> None:
    texts = pa.array([line.text for line in batch], pa.large_binary()).cast(pa.large_string())
    table = pa.table({"line": [line.number for line in batch], "text": texts})
    db.register("raw_lines", pa.Table.from_batches(table.to_batches(len(batch) // _PIECES_PER_BATCH + 1)))
    db.execute(f"""
        CREATE OR REPLACE TEMP TABLE parsed_lines AS
        SELECT line, from_json(text, {quote(json.dumps(_REQUEST))}) AS request FROM raw_lines
    """)
    db.unregister("raw_lines")
    run_script(db, "tracekit.store", "otlp")

    spanless = rows(db, "SELECT line FROM parsed_lines WHERE request.resourceSpans IS NULL")
    spanless_numbers = {found["line"] for found in spanless}
    for line in batch:
        if line.number in spanless_numbers:
            _check_line(path, line)
    for span in rows(db, "FROM span_faults ORDER BY line LIMIT 1"):
        raise TracekitError(f"{path}, line {span['line']}: the span {span['name']!r} {span['fault']}")


def _check_line(path: Path, line: Line) -> None:
    """The slow path, taken once DuckDB has balked: raise if this line is the reason."""
    where = f"{path}, line {line.number}"
    try:
        document = json.loads(line.text.decode())
    except UnicodeDecodeError:
        raise TracekitError(f"{where}: not UTF-8 text; expected OTLP JSON lines") from None
    except json.JSONDecodeError as error:
        raise TracekitError(
            f"{where}: not valid JSON at column {error.colno}; expected one OTLP export request a line"
        ) from None
    except (RecursionError, ValueError):
        raise TracekitError(f"{where}: nested too deeply, or holding too long a number") from None
    if not isinstance(document, dict) or not (
        isinstance(document.get("resourceSpans"), list) or set(document) <= _OTHER_SIGNALS
    ):
        raise TracekitError(f"{where}: JSON, but not an OTLP export request: it has no resourceSpans list")
