"""DuckDB connections, and the SQL files that ship with the package."""

import tempfile
import uuid
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb

Connection = duckdb.DuckDBPyConnection


def connect() -> Connection:
    """An in-memory database that downloads nothing, and spills outside the working folder."""
    spill_folder = Path(tempfile.gettempdir()) / f"tracekit-{uuid.uuid4().hex}"
    db = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": str(spill_folder)})
    db.execute("SET enable_progress_bar = false")
    return db


def run_script(db: Connection, package: str, name: str) -> None:
    db.execute((files(package) / f"{name}.sql").read_text(encoding="utf-8"))


def quote(text: str) -> str:
    """A string literal, for the few statements that take no parameters."""
    return "'" + text.replace("'", "''") + "'"


def rows(db: Connection, query: str, *parameters: object) -> list[dict[str, Any]]:
    """The result as plain Python values. Unlike a float column, an int keeps every nanosecond."""
    result = db.execute(query, parameters)
    names = [column[0] for column in result.description]
    return [dict(zip(names, values, strict=True)) for values in result.fetchall()]


def row(db: Connection, query: str, *parameters: object) -> dict[str, Any]:
    (only,) = rows(db, query, *parameters)
    return only


def value(db: Connection, query: str, *parameters: object) -> Any:
    """The first column of the first row, or None if there is no row."""
    found = db.execute(query, parameters).fetchall()
    return found[0][0] if found else None
