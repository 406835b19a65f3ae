"""What a lake holds, window by window. Each is listed, and its rollups read, only when first asked for."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from tracekit.lake.layout import WINDOW_NS, Partition, partitions_of, window_folder
from tracekit.lake.place import Lake
from tracekit.lake.rollup import Examined, Rollup, read_rollups
from tracekit.lake.survey import Survey, survey
from tracekit.lake.tasks import Runner, packed

SPANS_PER_TASK = 150_000
FILES_PER_TASK = 500


class Entry(NamedTuple):
    partition: Partition
    survey: Survey
    examined: Examined | None
    is_kept: bool
    """Whether the lake has its rollup."""

    @property
    def writer(self) -> str:
        return self.partition.writer


class Catalog:
    def __init__(self, lake: Lake, runner: Runner) -> None:
        self.lake, self.runner = lake, runner
        self.windows = lake.windows()
        self._partitions: dict[int, list[Partition]] = {}
        self._entries: dict[Partition, Entry] = {}

    def windows_in(self, since_ns: int, until_ns: int) -> list[int]:
        return self.windows[bisect_left(self.windows, since_ns - WINDOW_NS + 1) : bisect_left(self.windows, until_ns)]

    def partitions(self, windows: Sequence[int]) -> list[Partition]:
        unlisted = [one for one in windows if one not in self._partitions]
        listings = self.lake.each(self.lake.parts_in, map(window_folder, unlisted))
        self._partitions.update(zip(unlisted, map(partitions_of, listings), strict=True))
        return [partition for one in windows for partition in self._partitions[one]]

    def entries(self, partitions: Sequence[Partition], *, indexes_ids: bool = False) -> list[Entry]:
        """Those without a rollup are surveyed."""
        unread = [one for one in partitions if one not in self._entries]
        packs = packed(unread, lambda _: 1, FILES_PER_TASK)
        runner = self.runner if len(packs) > 1 else Runner()
        kept = chain.from_iterable(runner.map("Reading rollups", partial(read_rollups, self.lake), packs))
        self._add(((one, rollup) for one, rollup in zip(unread, kept, strict=True) if rollup), is_kept=True)

        unknown = [one for one in unread if one not in self._entries]
        packs = packed(unknown, lambda one: one.spans, SPANS_PER_TASK)
        task = partial(survey, self.lake, indexes_ids=indexes_ids)
        surveys = chain.from_iterable(self.runner.map("Listing requests", task, packs))
        self._add(zip(unknown, map(Rollup, surveys), strict=True), is_kept=False)
        return [self._entries[one] for one in partitions]

    def _add(self, rollups: Iterable[tuple[Partition, Rollup]], *, is_kept: bool) -> None:
        self._entries.update((one, Entry(one, rollup.survey, rollup.examined, is_kept)) for one, rollup in rollups)
