"""Adds spans to a lake. Each step can be repeated, or killed, and leaves the lake readable."""

import logging
from contextlib import closing
from functools import partial
from itertools import chain

from tracekit.formats.sniffing import SniffedFile
from tracekit.lake.catalog import SPANS_PER_TASK, Catalog
from tracekit.lake.layout import Part, Partition, partitions_of
from tracekit.lake.parts import load_partitions, write_parts
from tracekit.lake.place import Lake
from tracekit.lake.problems import load_problems, store_problems
from tracekit.lake.rolling_up import roll_up
from tracekit.lake.tasks import Runner, packed
from tracekit.store.database import Connection, connect, explaining_shortage
from tracekit.store.files import attach_empty_store, attach_stores, drop_repeats, holds_no_span, load_files
from tracekit.store.progress import working

_BYTES_PER_TASK = 64 * 2**20

_logger = logging.getLogger(__name__)


@working("Filling the lake")
def fill(lake: Lake, files: list[SniffedFile], others: list[Lake], runner: Runner) -> int:
    """From files and lakes. Naming the lake itself keeps any rollups that it lacks. Returns its distinct spans."""
    added, problems = append(lake, files, runner, are_several=len(files) > 1)
    if files and not added:
        raise holds_no_span(files, next(iter(problems), None))
    for problem in problems:
        _logger.warning("%s", problem)
    for other in others:
        added += lake.parts() if other.place == lake.place else _copied(other, lake, runner)
    # A span counts once only when its partition is one file, so those that other writers left are merged too.
    partitions = _merged(lake, partitions_of(lake.parts()), runner)
    settle(lake, {(part.window_ns, part.writer) for part in added}, runner)
    return sum(one.spans for one in partitions)


def append(lake: Lake, files: list[SniffedFile], runner: Runner, *, are_several: bool) -> tuple[list[Part], list[str]]:
    """Their spans can be read at once, though readers have to leave out any repeats. Also returns their damage."""
    if runner.is_remote:
        files = [file._replace(path=file.path.absolute()) for file in files]
        runner = runner if runner.can_read([file.path for file in files]) else Runner()
    packs = packed(files, lambda file: file.path.stat().st_size, _BYTES_PER_TASK)
    results = list(runner.map("Storing spans", partial(_append, lake, are_several), packs))
    return [part for parts, _ in results for part in parts], [one for _, problems in results for one in problems]


def settle(lake: Lake, changed: set[tuple[int, str]], runner: Runner) -> None:
    """Makes one file and a rollup of each of these windows and writers."""
    catalog = Catalog(lake, runner)
    listed = catalog.partitions(sorted({window_ns for window_ns, _ in changed}.intersection(catalog.windows)))
    _merged(lake, [one for one in listed if one[:2] in changed], runner)
    roll_up(lake, changed, runner)
    lake.remove_abandoned_drafts()


def load_lake(db: Connection, lake: Lake) -> None:
    """All of it, into `store`."""
    for pack in packed(partitions_of(lake.parts()), lambda one: one.spans, SPANS_PER_TASK):
        load_partitions(db, lake, pack)
    load_problems(db, lake)


def _copied(source: Lake, target: Lake, runner: Runner) -> list[Part]:
    packs = packed(partitions_of(source.parts()), lambda one: one.spans, SPANS_PER_TASK)
    return list(chain.from_iterable(runner.map("Copying", partial(_copy, source, target), packs)))


def _merged(lake: Lake, partitions: list[Partition], runner: Runner) -> list[Partition]:
    """Each into one file, which holds each span once."""
    packs = packed((one for one in partitions if len(one.parts) > 1), lambda one: one.spans, SPANS_PER_TASK)
    merged = partitions_of(chain.from_iterable(runner.map("Merging files", partial(_merge, lake), packs)))
    return sorted([one for one in partitions if len(one.parts) == 1] + merged)


@explaining_shortage()
def _append(lake: Lake, are_several: bool, files: list[SniffedFile]) -> tuple[list[Part], list[str]]:
    """A task."""
    with closing(attach_empty_store(connect())) as db:
        load_files(db, files, attach_stores(db, files), are_several=are_several)
        drop_repeats(db)
        problems = store_problems(db, lake, [str(file.path.resolve()) for file in files])
        return write_parts(db, lake), problems


@explaining_shortage()
def _copy(source: Lake, target: Lake, partitions: list[Partition]) -> list[Part]:
    """A task."""
    with closing(attach_empty_store(connect())) as db:
        load_partitions(db, source, partitions)
        load_problems(db, source)
        store_problems(db, target, [])
        return write_parts(db, target)


@explaining_shortage()
def _merge(lake: Lake, partitions: list[Partition]) -> list[Part]:
    """A task. It removes only files whose spans it has written again, so others may merge the same ones meanwhile."""
    with closing(attach_empty_store(connect())) as db:
        read = load_partitions(db, lake, partitions)
        written = write_parts(db, lake)
    lake.remove(part.path for part in set(read) - set(written))
    return written
