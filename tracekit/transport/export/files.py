"""A run as a Perfetto timeline, or one of its views as Parquet or CSV."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from tracekit.errors import TracekitError
from tracekit.formats.spreadsheet import as_text_sql
from tracekit.store.database import Connection, quote, rows, run_script, value
from tracekit.store.progress import working

FORMATS_BY_ENDING = {".json": "perfetto", ".parquet": "parquet", ".csv": "csv"}
TABLES = ("requests", "labels", "ledger", "tokens", "steps", "members", "blame", "preemptions", "clients", "spans")

_ROWS_PER_FETCH = 10_000


@working("Writing the timeline")
def write_perfetto(db: Connection, path: Path) -> int:
    """Returns the number of events."""
    run_script(db, "tracekit.transport.export", "perfetto")
    result, num_events = db.execute("FROM _perfetto_events"), 0
    with replacing(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write('{"displayTimeUnit":"ms","traceEvents":[\n')
        while events := result.fetchmany(_ROWS_PER_FETCH):
            file.write(",\n" * bool(num_events) + ",\n".join(event for (event,) in events))
            num_events += len(events)
        file.write("\n]}\n")
    return num_events


@working("Writing the table")
def write_table(db: Connection, table: str, path: Path, file_format: str) -> int:
    """Returns the number of rows."""
    if table not in TABLES:
        raise TracekitError(f"--table must be one of {', '.join(TABLES)}, not {table!r}")
    source = "_requests_with_phases" if table == "requests" else table
    columns = "*"
    if file_format == "csv":
        columns = ", ".join(_csv_column(c["column_name"], c["column_type"]) for c in rows(db, f"DESCRIBE {source}"))
    order = "" if table == "blame" else "ORDER BY start_ns" if table == "spans" else "ORDER BY 1, 2"
    with replacing(path) as draft:
        query = f"SELECT {columns} FROM {source} {order}"
        return int(value(db, f"COPY ({query}) TO {quote(str(draft))} (FORMAT {file_format})"))


def _csv_column(name: str, kind: str) -> str:
    if kind.startswith(("MAP", "STRUCT")):
        return f'to_json("{name}") AS "{name}"'
    return f'{as_text_sql(name)} AS "{name}"' if kind == "VARCHAR" else f'"{name}"'


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An earlier file stays until the new one is whole."""
    draft = path.absolute().with_name(f".{uuid.uuid4().hex[:8]}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except (OSError, duckdb.IOException) as error:
        raise TracekitError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        if draft.exists():
            draft.unlink()
