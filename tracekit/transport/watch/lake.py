"""Follows a lake, a few minutes of it at a time, while files are added and merged."""

from collections import deque
from collections.abc import Iterator

from tracekit.analysis.moments import Extent
from tracekit.errors import TracekitError
from tracekit.lake.layout import WINDOW_NS, Part
from tracekit.lake.parts import load_parts
from tracekit.lake.place import Lake
from tracekit.store.database import Connection
from tracekit.transport.watch.feeds import Complain, Unreachable
from tracekit.transport.watch.state import State

_BATCH_SPANS = 50_000


class LakeFeed:
    def __init__(self, lake: Lake, state: State, complain: Complain) -> None:
        self._lake, self._read, self._complain = lake, state.lake_parts, complain
        self._unread = deque[Part]()
        self.unread_from_ns: int | None = None

    def extent(self) -> Extent | None:
        windows = self._lake.windows()
        if not (windows and (latest := self._lake.parts(windows[-1]))):
            return None
        return Extent(windows[0], max(part.last_ns for part in latest))

    def read(self, db: Connection, since_ns: int) -> Iterator[None]:
        for path in [path for path, last_ns in self._read.items() if last_ns < since_ns]:
            del self._read[path]
        if not self._unread:
            self._list(since_ns)
        until_ns = self._unread[0].first_ns + WINDOW_NS if self._unread else 0
        while batch := self._next_batch(until_ns):
            try:
                self._load(db, batch, since_ns)
            except FileNotFoundError:
                self._list(since_ns)  # It was merged into another, which is new to us.
                break
            for part in batch:
                self._read[self._unread.popleft().path] = part.last_ns
            yield
        self.unread_from_ns = self._unread[0].first_ns if self._unread else None

    def _list(self, since_ns: int) -> None:
        try:
            unread = (part for part in self._lake.parts(since_ns) if part.path not in self._read)
        except TracekitError as error:
            raise Unreachable(str(error)) from error
        self._unread = deque(sorted(unread, key=lambda part: part.first_ns))

    def _next_batch(self, until_ns: int) -> list[Part]:
        batch: list[Part] = []
        for part in self._unread:
            if part.first_ns >= until_ns or sum(one.spans for one in batch) >= _BATCH_SPANS:
                break
            batch.append(part)
        return batch

    def _load(self, db: Connection, parts: list[Part], since_ns: int) -> None:
        """A damaged file is passed over. One that cannot be fetched is not, as it may be there next time."""
        try:
            load_parts(db, self._lake, parts, since_ns=since_ns)
        except TracekitError as error:
            try:
                with self._lake.fetched([part.path for part in parts]):
                    pass
            except TracekitError:
                raise Unreachable(str(error)) from error
            if len(parts) == 1:
                self._complain(str(error))
                return
            for part in parts:
                self._load(db, [part], since_ns)
