"""Reads some of a lake as if it were a store. Tasks digest the instances, and their rows are put together."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tracekit.diagnosis.facts import Period
from tracekit.lake.layout import NEVER_NS, SECOND_NS, Partition
from tracekit.lake.parts import load_partitions
from tracekit.lake.place import Lake
from tracekit.lake.problems import load_problems
from tracekit.lake.tasks import Runner
from tracekit.sources.reading import read_run
from tracekit.sources.request_traces import LACKING_PROCESSES
from tracekit.sources.runs import RunChoice
from tracekit.store import digest
from tracekit.store.database import Connection, connect, explaining_shortage, value
from tracekit.store.files import attach_empty_store, drop_repeats

if TYPE_CHECKING:
    import pyarrow as pa

Tables = dict[str, "pa.Table"]

_TIMELINE = "name IN ('engine_step', 'host_pause')"
# Analyses read these through the digest, but for `_standing_in`. Other engines use some of the same names.
_DIGESTED = """(
    resource_id IN (SELECT resource_id FROM store.resources WHERE attributes['tracekit.schema.version'] IS NOT NULL)
    AND name IN (
        'request', 'request_arrived', 'tokenize', 'queue', 'prefill_chunk', 'decode_step', 'preempted', 'kv_transfer',
        'engine_step', 'host_pause'
    )
)"""
# If one pool lacks steps, all are read without them.
_UNTIMED_RESOURCES = f"""
    SELECT list(resource_id) FROM (
        SELECT
            resource_id,
            writer_id IN (SELECT writer_id FROM _digest_processes WHERE process_id IN ({LACKING_PROCESSES})) AS lacks,
            if(_text(attributes, 'tracekit.engine.role') IN ('prefill', 'decode'), NULL, writer_id) AS kin
        FROM _writers QUALIFY bool_or(lacks) OVER (PARTITION BY kin)
    )
"""
# Steps that list only their changes cannot be read until the next full list.
_LEAD_IN_NS = 5 * SECOND_NS
_FEW_SPANS = 1_000_000


class Reference(NamedTuple):
    """An earlier time of which only steps are read, to show an instance's pace then."""

    partition: Partition
    period: Period

    @property
    def writer(self) -> str:
        return self.partition.writer


class Slice(NamedTuple):
    """One task's share: whole instances, over the excerpt's time."""

    partitions: list[Partition]
    references: list[Reference]


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    lake: Lake
    choice: RunChoice
    slices: list[Slice]
    period: Period
    """An edge beyond which the lake holds nothing is 0 or `NEVER_NS`."""
    lacks_instances: bool
    origin_ns: int | None = None

    @property
    def is_whole(self) -> bool:
        return self.period == Period(0, NEVER_NS) and not self.lacks_instances

    @property
    def spans(self) -> float:
        return sum(spans_in(one.partitions, self.period) for one in self.slices)

    def open(self, runner: Runner) -> Connection:
        return self.assemble(runner.map("Reading the lake", self.task, self.slices))

    @property
    def task(self) -> "partial[Tables]":
        return partial(_digest, self.lake, self.period)

    @explaining_shortage()
    def assemble(self, digests: Iterable[Tables]) -> Connection:
        """The model of the chosen runs."""
        db = _empty_store(self.spans)
        try:
            for tables in digests:
                _append(db, tables)
            if standing_in := _standing_in(db):
                self._load(db, standing_in)
            load_problems(db, self.lake)
            self._describe(db)
            read_run(db, self.lake.name, self.choice)
        except BaseException:
            db.close()
            raise
        return db

    @explaining_shortage()
    def load_digested_spans(self, db: Connection) -> None:
        """For those who want the spans themselves."""
        self._load(db, f"{_DIGESTED} AND NOT ({_standing_in(db) or 'false'})")

    def _load(self, db: Connection, condition: str) -> None:
        for one in self.slices:
            load_partitions(db, self.lake, one.partitions, *_edges(self.period), condition)

    def _describe(self, db: Connection) -> None:
        if self.is_whole:
            return
        since_ns, until_ns = _edges(self.period)
        facts = [self.origin_ns, since_ns, until_ns, self.lacks_instances]
        db.execute("INSERT INTO _excerpt VALUES (?, ?, ?, ?)", facts)
        for from_ns, to_ns in ((0, since_ns), (until_ns, NEVER_NS)):
            if from_ns < to_ns:
                db.execute("INSERT INTO _unread VALUES (?, ?)", [from_ns, min(to_ns + _LEAD_IN_NS, NEVER_NS)])


def spans_in(partitions: Iterable[Partition], period: Period) -> float:
    """An estimate, from the files' names."""
    return sum(part.spans_in(*_edges(period)) for one in partitions for part in one.parts)


@explaining_shortage()
def _digest(lake: Lake, period: Period, own: Slice) -> Tables:
    """A task."""
    with closing(_empty_store(sum(one.spans for one in own.partitions))) as db:
        for partition, earlier in own.references:
            load_partitions(db, lake, [partition], *_edges(earlier), _TIMELINE)
        load_partitions(db, lake, own.partitions, *_edges(period))
        if own.references:
            drop_repeats(db)
        digest.update(db)
        db.execute("SET arrow_lossless_conversion = true")
        queries = {f"_digest_{table}": f"FROM store.digest.{table}" for table in digest.TABLES}
        queries |= {"store.resources": "FROM store.resources", "store.spans": f"FROM store.spans WHERE NOT {_DIGESTED}"}
        return {name: db.sql(query).to_arrow_table() for name, query in queries.items()}


def _standing_in(db: Connection) -> str | None:
    """A condition for the chunk and decode spans that stand in for missing steps. None if no steps are missing."""
    if not (value(db, "SELECT 1 FROM _digest_token_spans LIMIT 1") and (ids := value(db, _UNTIMED_RESOURCES))):
        return None
    return f"name IN ('prefill_chunk', 'decode_step') AND resource_id IN ({', '.join(map(str, ids))})"


def _empty_store(spans: float) -> Connection:
    """Compressing tables that fit in memory anyway would take a quarter of the time."""
    db = attach_empty_store(connect())
    if spans <= _FEW_SPANS:
        db.execute("SET checkpoint_threshold = '1TB'; SET enable_optimistic_write = false")
    return db


def _append(db: Connection, tables: Tables) -> None:
    for name, table in tables.items():
        db.register("arrived", table)
        db.execute(f"CREATE TABLE IF NOT EXISTS {name} AS FROM arrived LIMIT 0; INSERT INTO {name} FROM arrived")
        db.unregister("arrived")


def _edges(period: Period) -> tuple[int, int]:
    return period.start_ns, period.end_ns
