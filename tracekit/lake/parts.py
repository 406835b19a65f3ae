"""Spans between a connection's `store` and a lake's Parquet files."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import duckdb

from tracekit.errors import TracekitError
from tracekit.lake import layout
from tracekit.lake.layout import NEVER_NS, WINDOW_NS, Part, Partition
from tracekit.lake.place import Lake
from tracekit.store.database import Connection, quote, row, value
from tracekit.store.files import SPAN_IDENTITY, drop_repeats, refuse_newer_schema

# In order of name and time, and in small row groups, so that a reader can skip those that it does not need.
_WRITE = """
    COPY (
        SELECT *, {resource} AS resource FROM (FROM store.spans WHERE {own} ORDER BY name, start_ns)
    ) TO {path} (FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, PARQUET_VERSION v2, ROW_GROUP_SIZE 16384)
"""
_FACTS = f"""
    SELECT
        min(start_ns) AS first_ns, max(greatest(start_ns, end_ns)) AS last_ns, count(*) AS spans,
        (sum(hash({SPAN_IDENTITY})) % 18446744073709551616)::UBIGINT AS content_hash
    FROM store.spans WHERE {{own}}
"""
# A merge removes its parts only after it has written their successor, so one listing more nearly always does.
_MOST_LISTINGS = 5


def _writers(db: Connection) -> dict[int, str]:
    """The folders of each resource in `store`."""
    named = db.execute("SELECT resource_id, given_run, given_id FROM _writers").fetchall()
    return {resource_id: layout.writer_folders(run, instance) for resource_id, run, instance in named}


def list_partitions(db: Connection, partitions: list[Partition]) -> None:
    """As `_partitions`, by which SQL finds the one that a span of `store` is in. They are numbered from 0."""
    columns = "partition_no INT, resource_id UBIGINT, since_ns BIGINT, until_ns BIGINT, last_ns BIGINT"
    db.execute(f"CREATE TEMP TABLE _partitions ({columns})")
    resources = _writers(db).items()
    for number, one in enumerate(partitions):
        own = [resource_id for resource_id, writer in resources if writer == one.writer]
        values = [number, own, one.window_ns, one.end_ns - 1, max(part.last_ns for part in one.parts)]
        db.execute("INSERT INTO _partitions SELECT ?, unnest(?::UBIGINT[]), ?, ?, ?", values)


def write_parts(db: Connection, lake: Lake) -> list[Part]:
    """All of `store`, which must hold no repeats: a part for each instance and window."""
    folders, resource_ids = _writers(db), defaultdict(list)
    query = f"SELECT DISTINCT start_ns // {WINDOW_NS} * {WINDOW_NS}, resource_id FROM store.spans ORDER BY ALL"
    for window_ns, resource_id in db.execute(query).fetchall():
        resource_ids[window_ns, folders[resource_id]].append(resource_id)
    return [_write_part(db, lake, window_ns, writer, ids) for (window_ns, writer), ids in resource_ids.items()]


def _write_part(db: Connection, lake: Lake, window_ns: int, writer: str, resource_ids: list[int]) -> Part:
    is_own = f"resource_id IN ({', '.join(map(str, resource_ids))})"
    own = f"{is_own} AND start_ns BETWEEN {window_ns} AND {min(window_ns + WINDOW_NS - 1, NEVER_NS)}"
    path = layout.part_path(window_ns, writer, **row(db, _FACTS.format(own=own)))
    texts = db.execute(f"SELECT resource_id, to_json(attributes) FROM store.resources WHERE {is_own}").fetchall()
    resource = f"CASE resource_id {' '.join(f'WHEN {one} THEN {quote(text)}' for one, text in texts)} END::JSON"
    with lake.writing(path) as draft:
        try:
            db.execute(_WRITE.format(resource=resource, own=own, path=quote(str(draft))))
        except duckdb.IOException as error:
            raise TracekitError(f"cannot write a file for the lake: {str(error).splitlines()[0]}") from error
    part = layout.parse_part(path)
    assert part is not None
    return part


def load_parts(
    db: Connection,
    lake: Lake,
    parts: Sequence[Part],
    *,
    since_ns: int = 0,
    until_ns: int = NEVER_NS,
    condition: str = "true",
) -> None:
    """Appends to `store` the spans that overlap that time and meet the SQL condition, repeats included.

    Raises `FileNotFoundError`, having added nothing, if a part has been merged away.
    """
    if not (parts := [part for part in parts if part.overlaps(since_ns, until_ns)]):
        return
    with lake.fetched([part.path for part in parts]) as files:
        source = f"read_parquet([{', '.join(quote(str(file)) for file in files)}], hive_partitioning = false)"
        is_then = f"start_ns < {until_ns} AND (end_ns >= {since_ns} OR start_ns >= {since_ns})"
        try:
            db.execute(f"""
                INSERT INTO store.spans BY NAME SELECT * EXCLUDE resource FROM {source} WHERE {is_then} AND {condition}
            """)
            known = "SELECT resource_id FROM store.resources"
            query = f"SELECT list(DISTINCT resource_id) FROM {source} WHERE resource_id NOT IN ({known})"
            for resource_id in value(db, query) or ():
                first = f"SELECT resource_id, resource FROM {source} WHERE resource_id = {resource_id} LIMIT 1"
                db.execute(
                    f"INSERT INTO store.resources SELECT resource_id, resource::MAP(VARCHAR, JSON) FROM ({first})"
                )
        except duckdb.OutOfMemoryException:
            raise
        except duckdb.Error as error:
            raise _damaged(lake, dict(zip(files, parts, strict=True)), error) from error
    refuse_newer_schema(db, lake.name)


def load_partitions(
    db: Connection,
    lake: Lake,
    partitions: Sequence[Partition],
    since_ns: int = 0,
    until_ns: int = NEVER_NS,
    condition: str = "true",
) -> list[Part]:
    """Likewise, but each span once, and whatever merges go on. Returns the parts that held them in the end."""
    parts = [part for partition in partitions for part in partition.parts]
    for _ in range(_MOST_LISTINGS):
        try:
            load_parts(db, lake, parts, since_ns=since_ns, until_ns=until_ns, condition=condition)
        except FileNotFoundError:
            parts = [part for own in lake.each(lake.parts_in, [one.folders for one in partitions]) for part in own]
        else:
            if len(parts) > len(partitions):
                drop_repeats(db)
            return parts
    raise TracekitError(f"files of the lake {lake.name} keep going missing between being listed and being read")


def _damaged(lake: Lake, parts: dict[Path, Part], error: duckdb.Error) -> TracekitError:
    reason = str(error).splitlines()[0]
    suspects = [file for file in parts if str(file) in reason] or list(parts)
    for file in suspects:
        reason = reason.replace(str(file), parts[file].path)
    which = parts[suspects[0]].path + (f" or one of {len(suspects) - 1} after it" if suspects[1:] else "")
    return TracekitError(f"in the lake {lake.name}, {which} is damaged; remove it to read the rest: {reason}")
