"""A lake behind a `Trace`. Nothing is read until a question is asked, and then only what its selection needs."""

import logging
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Self

from tracekit.analysis.incident_search import IncidentSearch, search
from tracekit.analysis.moments import Extent
from tracekit.analysis.recording import Answer, Connect
from tracekit.analysis.selecting import selected
from tracekit.diagnosis.facts import Period
from tracekit.diagnosis.series.beside import Beside
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.lake.catalog import Catalog
from tracekit.lake.examining import service_of
from tracekit.lake.excerpt import Excerpt, Tables, spans_in
from tracekit.lake.incidents import search_rollups
from tracekit.lake.layout import NEVER_NS
from tracekit.lake.locating import RESTART, Locator, arrivals_of, of_runs
from tracekit.lake.place import Lake
from tracekit.lake.planning import FOR_A_DIAGNOSIS, FOR_ONE_REQUEST, plan_excerpt
from tracekit.lake.tasks import Runner
from tracekit.ledger.scope import Scope
from tracekit.sources.runs import RunChoice, title_of
from tracekit.store.database import Connection, explaining_shortage
from tracekit.store.progress import working

MOST_SPANS = 20_000_000
# So few are quicker to search than to explain.
_FEW_SPANS = 200_000

_logger = logging.getLogger(__name__)


class LakeRecording:
    is_lazy = True
    beside: Beside | None = None

    def __init__(self, lake: Lake, choice: RunChoice, runner: Runner) -> None:
        self._lake, self._choice, self._runner = lake, choice, runner
        self._catalog = Catalog(lake, runner)
        self._locator = Locator(self._catalog, choice)
        self._excerpts: dict[str, Excerpt] = {}
        self._opened: list[tuple[Excerpt, Connection]] = []
        self._with_spans: list[Excerpt] = []

    def runs(self, scope: Scope) -> list[str]:
        return self._locator.locate(scope).runs

    def extent(self) -> Extent:
        return self._locator.extent()

    @working("Opening the lake")
    def connect(self, scope: Scope) -> Connection:
        return selected(self._open(scope), _within(scope, self._excerpt(scope)), title_of(self.runs(scope)))

    def ask(self, scope: Scope, question: Callable[[Connection], Answer], connect: Connect) -> Answer:
        if not self._runner.is_remote:
            return question(connect())
        excerpt = self._excerpt(scope)
        finish = partial(_answer, excerpt, _within(scope, excerpt), question)
        return self._runner.reduce("Analysing", excerpt.task, excerpt.slices, finish)

    @working("Reading the rollups")
    def search_incidents(self, scope: Scope, targets: Targets, connect: Connect) -> IncidentSearch:
        located = self._locator.locate(scope)
        is_as_kept = scope == Scope() and not targets.given and len(set(map(service_of, located.own))) == 1
        spans = spans_in((entry.partition for entry in located.own), located.arrivals)
        if spans <= _FEW_SPANS and not is_as_kept:
            return self.ask(scope, partial(search, targets), connect)
        return search_rollups(self._catalog, located.entries, located.own, scope, targets)

    def require_spans(self, scope: Scope) -> None:
        if (excerpt := self._excerpt(scope)) not in self._with_spans:
            excerpt.load_digested_spans(self._open(scope))
            self._with_spans.append(excerpt)

    def reopened(self) -> Self:
        return type(self)(self._lake, self._choice, self._runner)

    def close(self) -> None:
        for _, db in self._opened:
            db.close()

    def _open(self, scope: Scope) -> Connection:
        """Selections that need the same spans share them."""
        excerpt = self._excerpt(scope)
        if (db := next((db for other, db in self._opened if other == excerpt), None)) is None:
            self._opened.append((excerpt, db := excerpt.open(self._runner)))
        return db

    def _excerpt(self, scope: Scope) -> Excerpt:
        if repr(scope) not in self._excerpts:
            if not (scope.places or scope.request_id or self._choice.names):  # Then the listing alone can tell.
                _require_few(spans_in(self._locator.listed(scope), arrivals_of(scope)))
            located = self._locator.locate(scope)
            context = FOR_A_DIAGNOSIS if scope.request_id is None else FOR_ONE_REQUEST
            choice = RunChoice(tuple(located.runs), takes_fleet=self._choice.takes_fleet)
            is_chosen = of_runs(located.entries, choice)
            excerpt, _ = plan_excerpt(self._catalog, choice, is_chosen, located.own, located.arrivals, context)
            _require_few(excerpt.spans)
            self._excerpts[repr(scope)] = replace(excerpt, origin_ns=self._locator.origin_ns)
        return self._excerpts[repr(scope)]


@explaining_shortage()
def _answer(
    excerpt: Excerpt, scope: Scope, question: Callable[[Connection], Answer], digests: Iterable[Tables]
) -> Answer:
    """A task."""
    with closing(excerpt.assemble(digests)) as db:
        return question(selected(db, scope, title_of(list(excerpt.choice.names))))


def _within(scope: Scope, excerpt: Excerpt) -> Scope:
    """An excerpt numbers an instance's restarts afresh, so a number from elsewhere could select the wrong one."""
    places = tuple(RESTART.sub("", place) for place in scope.places)
    if excerpt.period == Period(0, NEVER_NS) or places == scope.places:
        return scope
    _logger.warning("in a part of a lake, only the time tells restarts apart: selecting %s", " and ".join(places))
    return replace(scope, places=places)


def _require_few(spans: float) -> None:
    if spans > MOST_SPANS:
        raise TracekitError(
            f"the selection holds about {spans:,.0f} spans, and an analysis reads at most {MOST_SPANS:,}: "
            "find the bad minutes with `tracekit incidents`, and then give --since, --until or --instance"
        )
