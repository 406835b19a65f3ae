"""Keeps a lake's rollups up to date with its spans."""

from collections.abc import Iterable

from tracekit.diagnosis.facts import Period
from tracekit.lake import id_index, rollup
from tracekit.lake.catalog import Catalog, Entry
from tracekit.lake.examining import Question, examine
from tracekit.lake.layout import CACHE, WINDOW_NS, Partition, partitions_of, window_folder
from tracekit.lake.place import LOOK_BACK_NS, Lake
from tracekit.lake.rollup import Examined, Rollup, write_rollup
from tracekit.lake.tasks import Runner

# Stragglers add less than this to the hour before a partition. A missing window adds more.
_BACKFILL_SHARE = 0.05


def roll_up(lake: Lake, changed: set[tuple[int, str]], runner: Runner) -> None:
    """For these windows and writers, for others that their spans bear on, and for the peers read with either."""
    writers = {writer for _, writer in changed}
    catalog = Catalog(lake, runner, filled_by=writers)
    hours = (catalog.windows_in(one - WINDOW_NS, one + LOOK_BACK_NS + 1) for one in {one for one, _ in changed})
    nearby = [one for one in catalog.partitions(sorted(set().union(*hours))) if one.writer in writers]
    stale = [entry for entry in catalog.entries([one for one in nearby if one[:2] in changed]) if not entry.is_kept]
    needed = {entry.partition for entry in stale}
    needed |= {entry.partition for entry in catalog.kept(nearby) if _has_more_context(catalog, entry)}
    for client in (entry.survey for entry in stale if entry.survey.source == "client"):
        needed.update(catalog.partitions(catalog.windows_in(client.first_ns or 0, (client.last_ns or 0) + 1)))

    entries = catalog.entries(catalog.partitions(sorted({one.window_ns for one in needed})))
    served = {one.partition.window_ns for one in entries if one.survey.requests and one.survey.source != "client"}
    surveys = {entry.partition: entry.survey for entry in entries}

    def is_examined(entry: Entry) -> bool:
        source = entry.survey.source
        return source is not None and (source != "client" or entry.partition.window_ns not in served)

    def keep(result: tuple[Partition, Examined | None]) -> None:
        partition, examined = result
        write_rollup(lake, partition, Rollup(surveys[partition], examined, _spans_around(catalog, partition)))

    examined = list(filter(is_examined, entries))
    for results in examine(catalog, examined, lambda entry: entry.partition in needed, Question()):
        lake.each(keep, results.items())
    # A client's own rollup comes last, so it says that the engines have been examined with its spans.
    lake.each(keep, [(entry.partition, None) for entry in stale if not is_examined(entry)])
    _remove_outdated(lake, {entry.partition.window_ns for entry in stale})


def _spans_around(catalog: Catalog, partition: Partition) -> list[int]:
    hour_before = Period(partition.window_ns - LOOK_BACK_NS, partition.window_ns)
    sides = (hour_before, Period(partition.end_ns, partition.end_ns + 1))
    listed = (catalog.partitions(catalog.windows_in(side.start_ns, side.end_ns)) for side in sides)
    return [sum(one.spans for one in side if one.writer == partition.writer) for side in listed]


def _has_more_context(catalog: Catalog, entry: Entry) -> bool:
    """Earlier spans show the pace that it should have had, and the next window ends its last requests."""
    assert entry.kept is not None
    (had_before, had_after), (before, after) = entry.kept.spans_around, _spans_around(catalog, entry.partition)
    return before > (1 + _BACKFILL_SHARE) * had_before or after > had_after == 0


def _remove_outdated(lake: Lake, windows: Iterable[int]) -> None:
    """The cache is listed before the spans, so that what another writer derives meanwhile is not taken for old."""
    for folder in map(window_folder, windows):
        cached = [path for kind in (rollup.KIND, id_index.KIND) for path in lake.files(f"{CACHE}/{kind}/{folder}")]
        current = {one.fingerprint for one in partitions_of(lake.parts_in(folder))}
        lake.remove(path for path in cached if path.rpartition("/")[2].partition(".")[0] not in current)
