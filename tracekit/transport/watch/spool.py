"""The spans that may still be needed, as Parquet files in the state's folder.

Every feed fills it, so a span is parsed once, may arrive in any order, and outlives the file that it came in.
"""

import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from tracekit.analysis.moments import Extent
from tracekit.errors import TracekitError
from tracekit.store.database import Connection, quote
from tracekit.transport.watch.state import replacing

_REFERENCE = "reference-"
# These only repeat the members of steps.
_WITH_RESOURCES = """
    SELECT span.*, resource
    FROM store.spans AS span
    JOIN (SELECT resource_id, any_value(to_json(attributes)::VARCHAR) AS resource FROM store.resources GROUP BY ALL)
        USING (resource_id)
    WHERE name NOT IN ('prefill_chunk', 'decode_step') AND end_ns BETWEEN {since_ns} AND {until_ns}
"""
_EXTENTS = "SELECT resource_id, min(end_ns), max(end_ns) FROM read_parquet(?) GROUP BY ALL"
# A request that the stretch's end cut off would seem to be open ever since.
_OF_OUR_REQUESTS = "('request', 'request_arrived', 'tokenize', 'queue', 'preempted', 'kv_transfer')"


class Spool:
    def __init__(self, folder: Path, db: Connection) -> None:
        self._folder, self._db = folder, db
        self._parts: dict[Path, dict[int, Extent]] = {}
        """For each file and resource, when its first and its last span ended."""
        for path in sorted(folder.glob("spans-*.parquet")):
            try:
                self._index(path)
            except duckdb.Error as error:
                raise TracekitError(f"{path} is damaged: remove it") from error

    def take(self, since_ns: int, until_ns: int) -> None:
        """Moves here the spans in `store` that ended between those times, and empties it."""
        path = self._folder / f"spans-{uuid.uuid4().hex}.parquet"
        self._write(_WITH_RESOURCES.format(since_ns=since_ns, until_ns=until_ns), path)
        self._index(path)
        # Rows that were merely deleted would keep their memory.
        for table in ("spans", "resources"):
            self._db.execute(f"CREATE OR REPLACE TABLE store.{table} AS FROM store.{table} LIMIT 0")

    def extents(self) -> Iterator[tuple[int, Extent]]:
        """By resource, a file at a time."""
        return (entry for extents in self._parts.values() for entry in extents.items())

    def spans(self, resource_ids: Collection[int], since_ns: int, until_ns: int) -> str | None:
        """SQL for those that ended after `since_ns` and by `until_ns`, repeats included. None if there can be none."""
        wanted = set(resource_ids)
        paths = [
            path
            for path, extents in self._parts.items()
            if any(
                one in wanted and ends.end_ns > since_ns and ends.start_ns <= until_ns for one, ends in extents.items()
            )
        ]
        condition = f"resource_id IN ({', '.join(map(str, wanted))}) AND end_ns > {since_ns} AND end_ns <= {until_ns}"
        return f"{_reading(paths)} WHERE {condition}" if paths else None

    def keep_as_reference(self, resource_ids: Collection[int], since_ns: int, until_ns: int) -> str | None:
        """A copy of the work done in that stretch, which stays until `prune` is no longer given its name."""
        if not (spans := self.spans(resource_ids, since_ns, until_ns)):
            return None
        name = f"{_REFERENCE}{uuid.uuid4().hex}.parquet"
        self._write(f"{spans} AND name NOT IN {_OF_OUR_REQUESTS}", self._folder / name)
        return name

    def reference(self, name: str) -> str:
        """SQL for its spans."""
        return _reading([self._folder / name])

    def prune(self, needed_from_ns: Callable[[int], float], references: Collection[str]) -> None:
        """`needed_from_ns` is given a resource."""
        for path, extents in list(self._parts.items()):
            if all(ends.end_ns < needed_from_ns(one) for one, ends in extents.items()):
                path.unlink(missing_ok=True)
                del self._parts[path]
        for path in (*self._folder.glob(f"{_REFERENCE}*"), *self._folder.glob("*.draft")):
            if path.name not in references:
                path.unlink()

    def _index(self, path: Path) -> None:
        found = self._db.execute(_EXTENTS, [_literally(path)]).fetchall()
        self._parts[path] = {resource_id: Extent(*ends_ns) for resource_id, *ends_ns in found}

    def _write(self, query: str, path: Path) -> None:
        with replacing(path) as draft, _explaining_a_full_disk(path):
            self._db.execute(f"COPY ({query}) TO {quote(str(draft))} (FORMAT parquet, COMPRESSION zstd)")


@contextmanager
def _explaining_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except duckdb.IOException as error:
        raise TracekitError(f"cannot write {path}: {str(error).splitlines()[0]}") from error


def _reading(paths: list[Path]) -> str:
    return f"FROM read_parquet([{', '.join(quote(_literally(path)) for path in paths)}], hive_partitioning = false)"


def _literally(path: Path) -> str:
    """DuckDB takes every path for a pattern."""
    return "".join(f"[{character}]" if character in "[*?" else character for character in str(path))
