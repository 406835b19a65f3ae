"""What a `Trace` asks of the spans behind it, and the usual answer: files or a store, read whole."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, Self, TypeVar

from tracekit.analysis.incident_search import IncidentSearch, search
from tracekit.analysis.moments import Extent
from tracekit.analysis.selecting import extent_of, selected
from tracekit.diagnosis.series.beside import Beside, place_beside
from tracekit.diagnosis.targets import Targets
from tracekit.formats.sources import STANDARD_INPUT
from tracekit.ledger.scope import Scope
from tracekit.sources.reading import read_run
from tracekit.sources.runs import RunChoice, title_of
from tracekit.sources.series.reading import Found, read_series
from tracekit.store.database import Connection, connect, explaining_shortage
from tracekit.store.files import attach_trace
from tracekit.store.progress import working

Answer = TypeVar("Answer")
Connect = Callable[[], Connection]
"""Gives the selection's own connection, opening it if need be."""


class Recording(Protocol):
    is_lazy: bool
    """Whether a selection is read, and so checked, only at its first question."""
    beside: Beside | None
    """Metrics or logs that came with the spans."""

    def runs(self, scope: Scope) -> list[str]: ...

    def extent(self) -> Extent: ...

    def connect(self, scope: Scope) -> Connection: ...

    def ask(self, scope: Scope, question: Callable[[Connection], Answer], connect: Connect) -> Answer:
        """It may be answered on another machine, so the question and its answer must pickle."""

    def search_incidents(self, scope: Scope, targets: Targets, connect: Connect) -> IncidentSearch: ...

    def require_spans(self, scope: Scope) -> None:
        """So that the view `spans` is whole, in the connections that this scope was given."""

    def reopened(self) -> Self: ...

    def close(self) -> None: ...


class WholeRecording:
    is_lazy = False

    @explaining_shortage()
    @working("Opening the trace")
    def __init__(self, path: Path, choice: RunChoice, found: Found) -> None:
        self._db = connect()
        try:
            attach_trace(self._db, path, found.other_files)
            self._choice = replace(choice, names=tuple(read_run(self._db, str(path), choice)))
            self.beside = place_beside(self._db, found.series, found.problems) if found.series else None
        except BaseException:
            self._db.close()
            raise
        self._path = path if path == STANDARD_INPUT else path.absolute()

    def runs(self, scope: Scope) -> list[str]:
        return list(self._choice.names)

    def extent(self) -> Extent:
        return extent_of(self._db)

    def connect(self, scope: Scope) -> Connection:
        return selected(self._db, scope, title_of(self.runs(scope)))

    def ask(self, scope: Scope, question: Callable[[Connection], Answer], connect: Connect) -> Answer:
        return question(connect())

    def search_incidents(self, scope: Scope, targets: Targets, connect: Connect) -> IncidentSearch:
        return self.ask(scope, partial(search, targets), connect)

    def require_spans(self, scope: Scope) -> None:
        """They are all there."""

    def reopened(self) -> Self:
        return type(self)(self._path, self._choice, read_series(self._path))

    def close(self) -> None:
        self._db.close()
