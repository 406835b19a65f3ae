"""What a partition holds, in brief: enough to plan which partitions a question needs."""

from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from tracekit.lake import id_index
from tracekit.lake.layout import SECOND_NS, Partition
from tracekit.lake.parts import list_partitions, load_partitions
from tracekit.lake.place import Lake
from tracekit.sources.reading import recognize
from tracekit.store.database import Connection, connect, explaining_shortage, rows, run_script
from tracekit.store.files import attach_empty_store

LONG_BACKLOG_NS = 5 * SECOND_NS

# The spans that say which requests there were, where they went, and how they queued.
_TELLING = "name NOT IN ('tokenize', 'prefill_chunk', 'decode_step', 'preempted', 'engine_step', 'host_pause')"


@dataclass(frozen=True, kw_only=True)
class Survey:
    instance: str = ""
    places: list[list[str | None]] = field(default_factory=list)
    """The pod and host of each of its processes."""
    source: str | None = None
    """None for a service that has nothing to do with LLMs."""
    run: str = ""
    fleet: str | None = None
    is_predicted: bool = False
    is_warm_up: bool = False
    model: str | None = None
    version: str | None = None
    partners: list[str] = field(default_factory=list)
    """The instances that it hands requests to."""

    requests: int = 0
    """Those that arrived in the window. The next four are of them."""
    first_ns: int | None = None
    busy_ns: int | None = None
    """When a tenth had arrived."""
    last_ns: int | None = None
    longest_ns: int | None = None
    backlogs_ns: list[list[int]] = field(default_factory=list)
    """The start and end of each long time in which one of them was always queued."""

    @property
    def as_run(self) -> dict[str, Any]:
        return {**vars(self), "sources": [self.source]}


@explaining_shortage()
def survey(lake: Lake, partitions: list[Partition], *, indexes_ids: bool) -> list[Survey]:
    """A task."""
    with closing(connect()) as db:
        _list_requests(db, lake, partitions)
        found = {row.pop("partition_no"): Survey(**row) for row in rows(db, "FROM _surveys")}
        for number, partition in enumerate(partitions if indexes_ids else ()):
            id_index.write(db, lake, partition, f"FROM _listed_requests WHERE partition_no = {number}")
    return [found.get(number, Survey()) for number in range(len(partitions))]


@explaining_shortage()
def find_request(lake: Lake, ids: tuple[str, ...], partitions: list[Partition]) -> list[tuple[Partition, int]]:
    """A task: the partition and start of each request with one of these as its own id, its span's or trace's."""
    query = """
        SELECT partition_no, start_ns FROM _listed_requests
        WHERE list_has_any([request_id, span_id, trace_id], ?::VARCHAR[])
    """
    with closing(connect()) as db:
        _list_requests(db, lake, partitions)
        return [(partitions[number], start_ns) for number, start_ns in db.execute(query, [list(ids)]).fetchall()]


def _list_requests(db: Connection, lake: Lake, partitions: list[Partition]) -> None:
    load_partitions(attach_empty_store(db), lake, partitions, condition=_TELLING)
    recognize(db)
    list_partitions(db, partitions)
    db.execute(f"SET VARIABLE long_backlog_ns = {LONG_BACKLOG_NS}")
    run_script(db, __package__, "survey")
