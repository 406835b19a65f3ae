"""Feeds a lake from the collector. Spans are first made safe in a folder here, so the lake may be slow or away."""

import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_state_path

from tracekit.errors import TracekitError
from tracekit.formats.sniffing import SniffedFile
from tracekit.lake.filling import append, settle
from tracekit.lake.layout import WINDOW_NS, short_hash
from tracekit.lake.place import Lake
from tracekit.lake.pruning import prune
from tracekit.lake.tasks import Runner
from tracekit.store.progress import quietly
from tracekit.transport.collector.folder import SpanFolder

_SHIP_EVERY_S = 5.0
# A window is settled once its spans have stopped coming, but again for stragglers only so often.
_QUIET_S, _AGAIN_S = 30.0, 300.0

_logger = logging.getLogger(__name__)


class LakeSpool(SpanFolder):
    def __init__(self, lake: Lake, spool: Path | None, runner: Runner, *, keep_s: float, keep_bytes: float) -> None:
        super().__init__(spool or user_state_path("tracekit") / "spool" / short_hash(lake.place))
        self._lake, self._runner, self._keep_s, self._keep_bytes = lake, runner, keep_s, keep_bytes
        self._unsettled: dict[tuple[int, str], float] = {}
        """When each window and writer last got spans."""
        self._settled_s: dict[int, float] = {}
        self._has_warned_of_age = False
        self._stopping, self._noting = threading.Event(), threading.Lock()
        jobs = ((self._ship, _SHIP_EVERY_S), (self._settle_due, _QUIET_S))
        self._threads = [threading.Thread(target=self._repeat, args=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """It is safe to kill meanwhile."""
        self._stopping.set()
        self._threads[0].join()
        try:
            self._ship()
        except TracekitError as error:
            raise TracekitError(f"{error}. The spans wait in {self.path}, and go with the next start") from error
        finally:
            super().close()
            self._threads[1].join()
        self._settle(dict(self._unsettled))

    def _ship(self) -> None:
        """Collectors that share the folder take turns. Any files that an earlier one left go too."""
        with FileLock(self.path / ".shipping"):
            self._ship_finished_files()

    def _ship_finished_files(self) -> None:
        if files := self.finished_files():
            parts, problems = append(self._lake, list(map(SniffedFile, files)), Runner(), are_several=True)
            with self._noting:
                self._unsettled |= {(part.window_ns, part.writer): time.monotonic() for part in parts}
            if not self._has_warned_of_age and any(time.time() - one.last_ns / 1e9 > self._keep_s for one in parts):
                problems.append("some spans are already older than --keep-hours, so they will be deleted at once")
                self._has_warned_of_age = True
            for problem in problems:
                _logger.warning("%s", problem)
            for file in files:
                file.unlink(missing_ok=True)

    def _settle_due(self) -> None:
        with self._noting:
            waiting, now_s = dict(self._unsettled), time.monotonic()
        newest_ns = max((window_ns for window_ns, _ in waiting), default=0)
        busy = {window_ns for (window_ns, _), at_s in waiting.items() if now_s - at_s < _QUIET_S}
        self._settled_s = {one: at_s for one, at_s in self._settled_s.items() if now_s - at_s < _AGAIN_S}
        not_yet = {one for one in busy if one >= newest_ns - WINDOW_NS} | self._settled_s.keys()
        self._settle({place: at_s for place, at_s in waiting.items() if place[0] not in not_yet})

    def _settle(self, due: dict[tuple[int, str], float]) -> None:
        if due:
            settle(self._lake, set(due), self._runner)
            self._settled_s |= dict.fromkeys((window_ns for window_ns, _ in due), time.monotonic())
            with self._noting:
                self._unsettled = {place: at_s for place, at_s in self._unsettled.items() if due.get(place) != at_s}
        # Its size takes a listing of all of it, so that is checked only when it has grown.
        prune(self._lake, keep_s=self._keep_s, keep_bytes=self._keep_bytes if due else math.inf)

    def _repeat(self, job: Callable[[], None], every_s: float) -> None:
        last_warning = None
        while not self._stopping.wait(every_s):
            try:
                with quietly():
                    job()
                last_warning = None
            except Exception as error:  # Nothing may stop the spans from going on to the lake.
                if str(error) != last_warning:
                    _logger.warning("%s; this is tried again, and meanwhile spans wait in %s", error, self.path)
                last_warning = str(error)
