"""Loads OTLP JSON lines. Python only splits the lines; DuckDB parses them, a batch at a time."""

import json
from collections import Counter
from itertools import islice

from tracekit.formats.lines import Line, LineReader
from tracekit.formats.sniffing import SniffedFile
from tracekit.store.database import Connection, quote, rows, run_script, value
from tracekit.store.pieces import PIECE_BYTES, Lent, Piece, as_utf8, in_pieces
from tracekit.store.progress import Activity

SPAN_SCHEMA = 2

# Enough spans that each thread fills and compresses row groups of its own.
_BATCH_BYTES = 160 * 2**20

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


def load_file(db: Connection, file: SniffedFile, activity: Activity, *, is_one_of_several: bool) -> None:
    """Append the file's spans to `store`, repeats included, and its damage.

    One of several may hold only metrics, or be just begun, or be spoiled, so long as it looks like a span file.
    """
    for macro, shape in _SHAPES.items():
        db.execute(f"CREATE OR REPLACE TEMP MACRO {macro}(text) AS try(from_json(text, {quote(json.dumps(shape))}))")
    run_script(db, "tracekit.store", "otlp")
    reader = LineReader(file)
    resource_ids: set[int] = set()
    num_spans, reading = 0, activity.text
    pieces = in_pieces(reader)
    while batch := list(islice(pieces, _BATCH_BYTES // PIECE_BYTES)):
        batch[:] = (as_utf8(piece, reader) for piece in batch)
        db.register("raw_lines", Lent(batch))
        _parse_resources(db, reader, batch)
        resource_ids.update(_load_resources(db, reader))
        num_spans += value(db, f"INSERT INTO store.spans FROM _spans_of(raw_lines, {SPAN_SCHEMA})")
        activity.text = f"{reading}: {num_spans:,} spans so far"
        batch.clear()
    db.execute("DROP VIEW IF EXISTS raw_lines")
    for faulty in rows(db, "DELETE FROM store.spans WHERE trace_id = '' RETURNING name, status_message AS fault"):
        line, _, lacks = faulty["fault"].partition(" ")
        reader.damage.note(int(line), f"the span {faulty['name']!r} has no {lacks}")
        num_spans -= 1
    if num_spans == 0 and not (is_one_of_several and (not reader.damage.num_faults or file.holds_spans)):
        raise reader.damage.as_error()
    # A file that was still being written last time may be whole now.
    db.execute("DELETE FROM store.file_problems WHERE path = ?", [str(file.path.resolve())])
    if problems := reader.damage.problems():
        row = [str(file.path.resolve()), list(resource_ids), "\n".join(problems)]
        db.execute("INSERT INTO store.file_problems VALUES (?, ?, ?)", row)


def _parse_resources(db: Connection, reader: LineReader, batch: list[Piece]) -> None:
    """Into the table `parsed`. What Python can save of lines that DuckDB cannot parse is added to `batch`."""
    parse = """
        CREATE OR REPLACE TEMP TABLE parsed AS
        SELECT line, request, if(request.resourceSpans IS NULL, text, NULL) AS unparsed
        FROM (SELECT *, _parse_resources(text) AS request FROM raw_lines)
    """
    query = "SELECT line, unparsed FROM parsed WHERE unparsed IS NOT NULL ORDER BY line"
    if not (unparsed := db.execute(parse).execute(query).fetchall()):
        return
    batch += in_pieces(saved for number, text in unparsed for saved in reader.salvage(Line(number, text.encode())))
    for number, _ in (Counter(db.execute(parse).execute(query).fetchall()) - Counter(unparsed)).elements():
        reader.damage.note(number, "not an OTLP export request that can be read")


def _load_resources(db: Connection, reader: LineReader) -> list[int]:
    db.execute("""
        CREATE OR REPLACE TEMP TABLE parsed AS
        SELECT resource_id, any_value(attributes) AS attributes, schema_version, min(line) AS line
        FROM _scopes_of(parsed) GROUP BY resource_id, schema_version
    """)
    for found in rows(db, "SELECT line, schema_version FROM parsed WHERE schema_version > ?", SPAN_SCHEMA):
        fault = f"a resource has span schema {found['schema_version']:g}, and this tracekit reads {SPAN_SCHEMA}"
        reader.damage.note(found["line"], f"{fault}: upgrade it", "All of that resource's spans were left out")
    readable = "SELECT resource_id, attributes FROM parsed WHERE schema_version <= ?"
    added = rows(db, f"INSERT INTO store.resources {readable} RETURNING resource_id", SPAN_SCHEMA)
    db.execute("DROP TABLE parsed")
    return [resource["resource_id"] for resource in added]
