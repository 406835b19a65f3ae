"""The DuckDB store: creating it, adding to it all or nothing, and attaching it as `store`."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

import duckdb

from tracekit.errors import TracekitError
from tracekit.formats.sniffing import SniffedFile, sniff
from tracekit.formats.sources import span_files
from tracekit.store import digest
from tracekit.store.database import Connection, connect, explaining_shortage, quote, rows, run_script, value
from tracekit.store.otlp_json import SPAN_SCHEMA, load_file
from tracekit.store.progress import working

STORE_FORMAT = 1
_DRAFT_PATTERN = ".*." + "[0-9a-f]" * 8 + ".draft"
# A live ingest holds its draft open for all but a moment at each end.
_DRAFT_GRACE_S = 60

# Zipkin gives a call's two halves one id. Microseconds, so that a span counts once whatever format it came in.
SPAN_IDENTITY = "trace_id, span_id, name, start_ns // 1000, coalesce(nullif(kind, 0), 1)"
_IDENTITIES = {"spans": SPAN_IDENTITY, "resources": "resource_id", "file_problems": "path"}

PathLike = str | os.PathLike[str]
Loader = Callable[[Connection], None]
"""Appends spans to `store`."""

_logger = logging.getLogger(__name__)


@explaining_shortage()
@working("Storing spans")
def add_to_store(target: Path, files: list[SniffedFile], loaders: Sequence[Loader]) -> int:
    """Creates it if need be. On any error it is left as it was. Returns the number of distinct spans now in it."""
    _remove_abandoned_drafts(target)
    if target.exists():
        if not is_duckdb(target):
            raise TracekitError(f"{target} exists and is not a tracekit store; it was left as it is")
        return _add_to_file(target, [file for file in files if not file.path.samefile(target)], loaders, is_new=False)
    # A new store gets its name only once it is whole.
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.draft")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        num_spans = _add_to_file(draft, files, loaders, is_new=True)
        draft.rename(target)
    except OSError as error:
        raise TracekitError(f"cannot write the store {target}: {error.strerror}") from error
    finally:
        _remove_draft(draft)
    return num_spans


def is_trace(path: Path) -> bool:
    return not path.is_file() or is_duckdb(path) or sniff(path).holds_spans


def attach_trace(db: Connection, trace: Path, listed: list[SniffedFile] | None = None) -> None:
    """Make `store` hold the trace's spans, and expose their digest. A store is only read; files go into memory."""
    if is_duckdb(trace):
        _attach_existing(db, trace, "store", read_only=True)
        run_script(db, __package__, "attributes")
    else:
        files = span_files(trace, listed)
        _add(attach_empty_store(db), files)
    digest.expose(db, str(trace))


def attach_empty_store(db: Connection) -> Connection:
    """In memory."""
    db.execute("ATTACH ':memory:' AS store")
    for name in ("format", "attributes"):
        run_script(db, __package__, name)
    return db


def _remove_abandoned_drafts(target: Path) -> None:
    """Those that killed ingests left in its folder. DuckDB's lock tells which are still being written."""
    for draft in target.parent.glob(_DRAFT_PATTERN):
        with suppress(OSError):
            if draft.name.startswith(f".{target.name}.") or time.time() - draft.stat().st_mtime > _DRAFT_GRACE_S:
                with closing(connect()) as db:
                    try:
                        db.execute(f"ATTACH {quote(str(draft.absolute()))} AS draft (TYPE duckdb, READ_ONLY)")
                    except duckdb.Error as error:
                        if _is_open_elsewhere(error):
                            continue
                _remove_draft(draft)


def _remove_draft(draft: Path) -> None:
    for leftover in (draft.with_name(f"{draft.name}.wal"), draft):
        if leftover.exists():
            leftover.unlink()


def _is_open_elsewhere(error: duckdb.Error) -> bool:
    reason = str(error).splitlines()[0]
    return "lock" in reason.lower().split() or "already attached" in reason


def _add_to_file(path: Path, files: list[SniffedFile], loaders: Sequence[Loader], *, is_new: bool) -> int:
    with closing(connect()) as db:
        try:
            if is_new:
                db.execute(f"ATTACH {quote(str(path.absolute()))} AS store (TYPE duckdb)")
                run_script(db, "tracekit.store", "format")
            else:
                _attach_existing(db, path, "store", read_only=False)
            run_script(db, __package__, "attributes")
            _add(db, files, loaders)
            query = "FROM store.file_problems WHERE list_contains(?, path) ORDER BY path"
            for found in rows(db, query, [str(file.path.resolve()) for file in files]):
                for problem in found["problem"].splitlines():
                    _logger.warning("%s", problem)
            return int(value(db, "SELECT count(*) FROM store.spans"))
        except (duckdb.IOException, duckdb.TransactionException) as error:
            raise TracekitError(f"cannot write the store: {str(error).splitlines()[0]}") from error


def _add(db: Connection, files: list[SniffedFile], loaders: Sequence[Loader] = ()) -> None:
    """One transaction: a caller that meets an error closes the connection, which rolls it back."""
    aliases = attach_stores(db, files)
    db.begin()
    load_files(db, files, aliases, are_several=len(files) > 1)
    for load in loaders:
        load(db)
    if not value(db, "SELECT count(*) FROM store.spans"):
        raise holds_no_span(files, value(db, "SELECT problem FROM store.file_problems ORDER BY path"))
    drop_repeats(db)
    digest.update(db)
    db.commit()


def attach_stores(db: Connection, files: list[SniffedFile]) -> dict[Path, str]:
    """Those of the files that are stores. Returns the alias of each."""
    aliases = {file.path.resolve(): f"source_{index}" for index, file in enumerate(files) if is_duckdb(file.path)}
    for path, alias in aliases.items():
        _attach_existing(db, path, alias, read_only=True)
    return aliases


def load_files(db: Connection, files: list[SniffedFile], aliases: dict[Path, str], *, are_several: bool) -> None:
    """Appends their spans to `store`, repeats included."""
    db.execute("SET preserve_insertion_order = false")
    for number, file in enumerate(files, 1):
        if alias := aliases.get(file.path.resolve()):
            for table in _IDENTITIES:
                db.execute(f"INSERT INTO store.{table} FROM {alias}.{table}")
            refuse_newer_schema(db, str(file.path))
        else:
            with working(f"Reading file {number} of {len(files)}") as activity:
                load_file(db, file, activity, is_one_of_several=are_several)
    db.execute("RESET preserve_insertion_order")


def drop_repeats(db: Connection) -> None:
    for table, identity in _IDENTITIES.items():
        # Hashes first: they find the few repeats without sorting every span's id.
        db.execute(f"""
            DELETE FROM store.{table} WHERE rowid IN (
                SELECT rowid FROM store.{table}
                WHERE hash({identity}) IN (SELECT hash({identity}) FROM store.{table} GROUP BY 1 HAVING count(*) > 1)
                QUALIFY row_number() OVER (PARTITION BY {identity} ORDER BY rowid) > 1
            )
        """)


def holds_no_span(files: list[SniffedFile], problem: str | None) -> TracekitError:
    damage = f". {problem.splitlines()[0]}" if problem else ""
    return TracekitError(f"none of these holds a span: {', '.join(file.path.name for file in files[:5])}{damage}")


def _attach_existing(db: Connection, path: Path, alias: str, *, read_only: bool) -> None:
    options = "TYPE duckdb, READ_ONLY" if read_only else "TYPE duckdb"
    try:
        db.execute(f"ATTACH {quote(str(path.absolute()))} AS {alias} ({options})")
        version = value(db, f"SELECT version FROM {alias}.store_format")
    except duckdb.CatalogException:
        raise TracekitError(f"{path} is a DuckDB file, but not a tracekit store") from None
    except duckdb.Error as error:
        reason = str(error).splitlines()[0]
        if _is_open_elsewhere(error):
            reason = "it is open elsewhere, and a store has either one writer or only readers"
        raise TracekitError(f"cannot open the store {path}: {reason}") from error
    if version != STORE_FORMAT:
        raise TracekitError(f"{path} has store format {version}, and this tracekit reads {STORE_FORMAT}: upgrade it")


def refuse_newer_schema(db: Connection, name: str) -> None:
    newest = value(db, "SELECT max(try_cast(attributes['tracekit.schema.version'] AS INT)) FROM store.resources")
    if newest is not None and newest > SPAN_SCHEMA:
        raise TracekitError(f"{name} has span schema {newest}, and this tracekit reads {SPAN_SCHEMA}: upgrade it")


def is_duckdb(path: Path) -> bool:
    if not path.is_file():  # Looking into a pipe would use up its start.
        return False
    try:
        with path.open("rb") as file:
            return file.read(12)[8:] == b"DUCK"
    except OSError:
        return False
