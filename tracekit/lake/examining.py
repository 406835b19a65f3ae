"""Runs the diagnosis over a lake, a few peers and a window to a task, and keeps what it found by partition."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

from tracekit.analysis.incident_search import warnings_of
from tracekit.diagnosis.facts import Period
from tracekit.diagnosis.incidents import Incident, find_incidents
from tracekit.diagnosis.targets import Targets
from tracekit.lake.catalog import Catalog, Entry
from tracekit.lake.excerpt import Excerpt
from tracekit.lake.families import Family, families
from tracekit.lake.layout import SECOND_NS, WINDOW_NS, Partition
from tracekit.lake.parts import list_partitions
from tracekit.lake.place import LOOK_BACK_NS
from tracekit.lake.planning import FOR_A_ROLLUP, plan_excerpt
from tracekit.lake.rollup import QUANTILES, Examined, Piece
from tracekit.lake.tasks import Runner
from tracekit.ledger.scope import Scope
from tracekit.sources.runs import RunChoice
from tracekit.store.database import Connection, explaining_shortage, row, rows, run_script, value

# Four windows of a replica that runs 256 sequences a step. That takes about 1.5 GB.
_BATCH_SPANS = 560_000
_LEAST_FAMILIES = 3
_SETTLING_NS = 5 * SECOND_NS

_SEEN = f"""
    SELECT
        quantile_cont(ttft_ns / 1e6, {list(QUANTILES)}::DOUBLE[]) AS ttft_ms,
        quantile_cont(tpot_ns / 1e6, {list(QUANTILES)}::DOUBLE[]) AS tpot_ms,
        list_filter([
            if(2 * count(*) FILTER (is_lost OR is_slowed) >= count(*), 'anyway', NULL),
            if(2 * count(*) FILTER (list_contains(felt_stages, 'ttft')) >= count(*), 'ttft', NULL),
            if(2 * count(*) FILTER (list_contains(felt_stages, 'stream')) >= count(*), 'stream', NULL)
        ], lambda way: way IS NOT NULL) AS shows_in
    FROM _own_hurt(?)
"""


@dataclass(frozen=True)
class Question:
    targets: Targets = field(default_factory=Targets)
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


def examine(
    catalog: Catalog, entries: list[Entry], is_needed: Callable[[Entry], bool], question: Question
) -> Iterator[dict[Partition, Examined]]:
    """Each task's results, for the entries that are needed and for the peers that were read with them."""
    tasks = []
    for service, own in _by_service(entries).items():
        for batch in _batches(own, is_needed):
            if any(map(is_needed, batch)):
                tasks.append((batch, *_plan(catalog, service, batch)))
    task = partial(_examine, question)
    items = [([entry.partition for entry in batch], excerpt, wider) for batch, excerpt, wider in tasks]
    return catalog.runner.map("Looking for incidents", task, items)


def service_of(entry: Entry) -> tuple[str, bool]:
    """Runs are examined apart, since their instances may have nothing to do with each other."""
    return entry.survey.fleet or entry.survey.run, entry.survey.source == "client"


def _by_service(entries: list[Entry]) -> dict[tuple[str, bool], list[Entry]]:
    services = defaultdict(list)
    for entry in entries:
        services[service_of(entry)].append(entry)
    return services


def _batches(entries: list[Entry], is_needed: Callable[[Entry], bool]) -> Iterator[list[Entry]]:
    """A full window is split among tasks, and quiet ones share a task."""
    batch: list[Entry] = []
    in_order = sorted(entries, key=lambda one: one.partition)
    for window_ns, found in groupby(in_order, lambda one: one.partition.window_ns):
        own = list(found)
        if batch and (_weight(batch + own) > _BATCH_SPANS or window_ns - batch[-1].partition.window_ns > LOOK_BACK_NS):
            yield batch
            batch = []
        if _weight(own) <= _BATCH_SPANS:
            batch += own
        elif any(map(is_needed, own)):
            yield from _split(own, is_needed)
    if batch:
        yield batch


def _split(entries: list[Entry], is_needed: Callable[[Entry], bool]) -> Iterator[list[Entry]]:
    """Each instance gets peers of its own model, and of the other versions that are running."""

    def model(family: Family) -> str:
        return family.entries[0].survey.model or ""

    kin = sorted(families(entries), key=lambda family: (model(family), family.entries[0].survey.version or ""))
    for _, found in groupby(kin, model):
        alike = list(found)
        chosen = [family for family in alike if any(map(is_needed, family.entries))]
        spare = [family for family in alike if not any(map(is_needed, family.entries))]
        chosen += spare[:: max(len(spare) - 1, 1)][: max(_LEAST_FAMILIES - len(chosen), 0)]  # The first and the last.
        weight = sum(_weight(family.entries) for family in chosen)
        tasks = max(min(math.ceil(weight / _BATCH_SPANS), len(chosen) // 2), 1)
        yield from ([entry for family in chosen[first::tasks] for entry in family.entries] for first in range(tasks))


def _weight(entries: list[Entry]) -> int:
    """Spans of single tokens are gone once they are digested."""
    return sum(min(entry.partition.spans, 5 * entry.survey.requests + 60_000) for entry in entries)


def _plan(catalog: Catalog, service: tuple[str, bool], batch: list[Entry]) -> tuple[Excerpt, Period]:
    def is_chosen(entry: Entry) -> bool:
        return entry.survey.source is not None and service_of(entry) == service

    windows = [entry.partition.window_ns for entry in batch]
    choice = RunChoice(tuple({entry.survey.run for entry in batch if entry.survey.requests}), takes_fleet=True)
    return plan_excerpt(catalog, choice, is_chosen, batch, Period(min(windows), max(windows) + WINDOW_NS), FOR_A_ROLLUP)


@explaining_shortage()
def _examine(question: Question, item: tuple[list[Partition], Excerpt, Period]) -> dict[Partition, Examined]:
    """A task. It judges a wider time than its own, and counts only the requests that arrived in its own partitions."""
    partitions, excerpt, wider = item
    nothing = dict.fromkeys(partitions, Examined())
    if not excerpt.choice.names:
        return nothing
    since_ns = wider.start_ns + _SETTLING_NS if excerpt.period.start_ns else None
    scope = Scope(since_ns=since_ns, until_ns=None if excerpt.is_whole else wider.end_ns, labels=question.labels)
    with closing(excerpt.open(Runner())) as db:
        scope.apply(db)
        if not value(db, "SELECT count(*) FROM _picked"):
            return nothing
        found = find_incidents(db, question.targets)
        list_partitions(db, partitions)
        run_script(db, __package__, "examining")
        pieces = defaultdict(list)
        for incident in found:
            for number, piece in _pieces(db, incident):
                pieces[number].append(piece)
        results = {one.pop("partition_no"): one for one in rows(db, "FROM _partition_totals")}
        examined = [Examined(pieces=pieces[number], **results.get(number, {})) for number in range(len(partitions))]
        warnings = _own_warnings(db, partitions)
    return {one: replace(own, warnings=warnings) for one, own in zip(partitions, examined, strict=True)}


def _own_warnings(db: Connection, partitions: list[Partition]) -> list[str]:
    """It narrows the selection. A request in the margin is another task's, and may only not have ended yet."""
    db.execute("SET VARIABLE since_ns = ?", [min(one.window_ns for one in partitions)])
    db.execute("SET VARIABLE until_ns = ?", [max(one.end_ns for one in partitions)])
    return warnings_of(db) if value(db, "SELECT count(*) FROM _picked") else []


def _pieces(db: Connection, incident: Incident) -> Iterator[tuple[int, Piece]]:
    request_nos = json.dumps(incident.request_nos)
    if not (tolls := rows(db, "FROM _tolls(?, ?)", request_nos, incident.row["cause"])):
        return
    seen = row(db, _SEEN, request_nos) | {name: incident.row[name] for name in ("cause", "start_ns", "end_ns")}
    seen |= {"hurt_since_ns": incident.extent.start_ns, "hurt_until_ns": incident.extent.end_ns}
    for toll in tolls:
        yield toll.pop("partition_no"), Piece(**seen, **toll)
