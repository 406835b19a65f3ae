"""Which partitions may hold a request, by any of its ids. Sorted hashes let a look-up read a few kilobytes of each."""

import hashlib
from collections.abc import Iterable

from tracekit.lake.layout import Partition
from tracekit.lake.place import Lake
from tracekit.store.database import Connection, quote

KIND = "ids-1"
_DIGITS = 12
_WRITE = f"""
    COPY (
        SELECT DISTINCT ('0x' || md5(id)[:{_DIGITS}])::BIGINT AS id_hash
        FROM (SELECT unnest([request_id, span_id, trace_id]) AS id FROM ({{requests}})) WHERE id IS NOT NULL
        ORDER BY id_hash
    ) TO {{path}} (FORMAT parquet, PARQUET_VERSION v2, ROW_GROUP_SIZE 4096)
"""


def write(db: Connection, lake: Lake, partition: Partition, requests: str) -> None:
    with lake.writing(partition.cached(KIND, "parquet")) as draft:
        db.execute(_WRITE.format(requests=requests, path=quote(str(draft))))


def candidates(lake: Lake, ids: Iterable[str], partitions: list[Partition]) -> list[Partition]:
    """A task. One that has no index yet may hold any request."""
    from pyarrow import ArrowException  # These are slow to import.
    from pyarrow.parquet import ParquetFile

    hashes = {int(hashlib.md5(one.encode(), usedforsecurity=False).hexdigest()[:_DIGITS], 16) for one in ids}

    def may_hold(partition: Partition) -> bool:
        try:
            with lake.opened(partition.cached(KIND, "parquet")) as file:
                index = ParquetFile(file)
                for group in range(index.num_row_groups):
                    bounds = index.metadata.row_group(group).column(0).statistics
                    is_within = any(bounds.min <= one <= bounds.max for one in hashes)
                    if is_within and hashes.intersection(index.read_row_group(group).column(0).to_pylist()):
                        return True
        except (FileNotFoundError, ArrowException):
            return True
        return False

    return [one for one, is_candidate in zip(partitions, lake.each(may_hold, partitions), strict=True) if is_candidate]
