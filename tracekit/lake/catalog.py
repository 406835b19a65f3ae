"""What a lake holds, window by window. Each is listed, and its rollups read, only when first asked for."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from tracekit.diagnosis.facts import Period
from tracekit.lake.layout import WINDOW_NS, Partition, partitions_of, window_folder
from tracekit.lake.place import LOOK_BACK_NS, Lake
from tracekit.lake.rollup import Examined, Rollup, read_rollups
from tracekit.lake.survey import Survey, survey
from tracekit.lake.tasks import Runner, packed

SPANS_PER_TASK = 150_000
FILES_PER_TASK = 500
_PEERS_OF_A_WRITER = 2


class Entry(NamedTuple):
    partition: Partition
    survey: Survey
    kept: Rollup | None

    @property
    def writer(self) -> str:
        return self.partition.writer

    @property
    def is_kept(self) -> bool:
        return self.kept is not None

    @property
    def examined(self) -> Examined | None:
        return self.kept.examined if self.kept else None


class Catalog:
    def __init__(self, lake: Lake, runner: Runner, filled_by: set[str] | None = None) -> None:
        """`filled_by` is for whoever is adding those writers' spans. Its surveys also index ids."""
        self.lake, self.runner, self._filled_by = lake, runner, filled_by
        self.windows = lake.windows()
        self._partitions: dict[int, list[Partition]] = {}
        self._entries: dict[Partition, Entry | None] = {}

    def windows_in(self, since_ns: int, until_ns: int) -> list[int]:
        return self.windows[bisect_left(self.windows, since_ns - WINDOW_NS + 1) : bisect_left(self.windows, until_ns)]

    def partitions(self, windows: Sequence[int]) -> list[Partition]:
        unlisted = [one for one in windows if one not in self._partitions]
        listings = self.lake.each(self.lake.parts_in, map(window_folder, unlisted))
        self._partitions.update(zip(unlisted, map(partitions_of, listings), strict=True))
        return [partition for one in windows for partition in self._partitions[one]]

    def overlapping(self, period: Period, writers: set[str] | None = None) -> list[Partition]:
        """Those with a span that was open in that time."""
        listed = self.partitions(self.windows_in(period.start_ns - LOOK_BACK_NS, period.end_ns))
        own = (one for one in listed if writers is None or one.writer in writers)
        return [one for one in own if one.overlaps(period.start_ns, period.end_ns)]

    def kept(self, partitions: Sequence[Partition]) -> list[Entry]:
        """Of those that have a rollup."""
        unread = [one for one in partitions if one not in self._entries]
        packs = packed(unread, lambda _: 1, FILES_PER_TASK)
        runner = self.runner if len(packs) > 1 else Runner()
        rollups = chain.from_iterable(runner.map("Reading rollups", partial(read_rollups, self.lake), packs))
        for one, rollup in zip(unread, rollups, strict=True):
            self._entries[one] = Entry(one, rollup.survey, rollup) if rollup else None
        return [entry for one in partitions if (entry := self._entries[one]) and entry.is_kept]

    def entries(self, partitions: Sequence[Partition]) -> list[Entry]:
        """Those without a rollup are surveyed. Of what others are still filling, a writer takes just a few peers."""
        self.kept(partitions)
        unknown = [one for one in partitions if self._entries[one] is None]
        if (own := self._filled_by) and sum(one.spans for one in unknown if one.writer not in own) > SPANS_PER_TASK:
            # Those that follow it by name, so that the writers of a fleet choose different ones.
            others = sorted({one.writer for one in partitions} - own, key=lambda writer: (writer < min(own), writer))
            unknown = [one for one in unknown if one.writer in own or one.writer in others[:_PEERS_OF_A_WRITER]]
        packs = packed(unknown, lambda one: one.spans, SPANS_PER_TASK)
        task = partial(survey, self.lake, indexes_ids=own is not None)
        surveys = chain.from_iterable(self.runner.map("Listing requests", task, packs))
        self._entries |= {one: Entry(one, found, None) for one, found in zip(unknown, surveys, strict=True)}
        return [entry for one in partitions if (entry := self._entries[one])]
