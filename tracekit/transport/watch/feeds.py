"""What the watcher asks of a place where spans arrive."""

from collections.abc import Callable, Iterator
from typing import Protocol

from tracekit.analysis.moments import Extent
from tracekit.errors import TracekitError
from tracekit.store.database import Connection

Complain = Callable[[str], None]


class Unreachable(TracekitError):
    """Trying again later may help."""


class Feed(Protocol):
    unread_from_ns: int | None
    """If the last reading left some spans for later: all that end before this have been read."""

    def extent(self) -> Extent | None:
        """Of all its spans, if that is known without reading them."""

    def read(self, db: Connection, since_ns: int) -> Iterator[None]:
        """Adds what is new to `store`, and yields after each batch. Those that end before `since_ns` may be left out.

        Spans may come twice. The state says that they were read no sooner than the yield that follows them.
        """
