"""DuckDB connections, and the SQL files that ship with the package."""

import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb

from tracekit.errors import TracekitError

Connection = duckdb.DuckDBPyConnection

MEMORY_VARIABLE = "TRACEKIT_MEMORY_GB"

# Users analyse on hosts that are also serving, so the default is modest. Beyond it, DuckDB spills to disk.
_DEFAULT_MEMORY_GB = 1.2
_GB_PER_THREAD = 0.3


def connect() -> Connection:
    """An in-memory database that downloads nothing, and spills outside the working folder."""
    memory_gb = _memory_gb()
    db = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "temp_directory": str(Path(tempfile.gettempdir()) / f"tracekit-{uuid.uuid4().hex}"),
            "memory_limit": f"{memory_gb:f}GB",
        }
    )
    cores = value(db, "SELECT current_setting('threads')")
    if sys.platform == "linux":  # DuckDB counts cores that this process may not use.
        cores = min(cores, len(os.sched_getaffinity(0)))
    db.execute(f"SET threads = {min(cores, max(round(memory_gb / _GB_PER_THREAD), 1))}")
    db.execute("SET enable_progress_bar = false")
    return db


def _memory_gb() -> float:
    setting = os.environ.get(MEMORY_VARIABLE) or _DEFAULT_MEMORY_GB
    with suppress(ValueError):
        if 0.1 <= float(setting) <= 1e6:
            return float(setting)
    raise TracekitError(f"{MEMORY_VARIABLE} must be a number of gigabytes, at least 0.1, not {setting!r}")


@contextmanager
def explaining_shortage() -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException as error:
        raise TracekitError(
            f"this trace needs more than {_memory_gb():g} GB of memory, or more room in {tempfile.gettempdir()}: "
            f"raise {MEMORY_VARIABLE}"
        ) from error


def run_script(db: Connection, package: str, name: str) -> None:
    db.execute(script(package, name))


def script(package: str, name: str) -> str:
    return (files(package) / f"{name}.sql").read_text(encoding="utf-8")


@contextmanager
def all_or_nothing(db: Connection) -> Iterator[None]:
    """So that work which was interrupted can be started again."""
    db.begin()
    try:
        yield
    except BaseException:
        db.rollback()
        raise
    db.commit()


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
