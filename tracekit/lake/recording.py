"""A lake behind a `Trace`. Nothing is read until a question is asked, and then only what its selection needs."""

import logging
import re
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Self

from tracekit.analysis.incident_search import IncidentSearch, search
from tracekit.analysis.moments import Extent
from tracekit.analysis.recording import Answer, Connect
from tracekit.analysis.selecting import holds_no_request, no_such_place, selected
from tracekit.diagnosis.facts import Period
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.lake import id_index
from tracekit.lake.catalog import FILES_PER_TASK, SPANS_PER_TASK, Catalog, Entry
from tracekit.lake.examining import service_of
from tracekit.lake.excerpt import Excerpt, Tables, spans_in
from tracekit.lake.families import has_several_processes
from tracekit.lake.incidents import search_rollups
from tracekit.lake.layout import NEVER_NS, Partition
from tracekit.lake.place import Lake
from tracekit.lake.planning import FOR_A_DIAGNOSIS, FOR_ONE_REQUEST, plan_excerpt
from tracekit.lake.survey import find_request
from tracekit.lake.tasks import Runner, packed
from tracekit.ledger.scope import Scope, spellings
from tracekit.present.clock import clock_range
from tracekit.sources.runs import RunChoice, choose_runs, title_of
from tracekit.store.database import Connection, explaining_shortage
from tracekit.store.progress import working

MOST_SPANS = 20_000_000
# So few are quicker to search than to explain.
_FEW_SPANS = 200_000
_RESTART = re.compile(r"#\d+$")

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Located:
    """Where a selection's requests are."""

    runs: list[str]
    entries: list[Entry]
    """Of those runs, in the selection's windows."""
    own: list[Entry]
    """Those of them on the selected instances."""
    arrivals: Period


class LakeRecording:
    is_lazy = True

    def __init__(self, lake: Lake, choice: RunChoice, runner: Runner) -> None:
        self._lake, self._choice, self._runner = lake, choice, runner
        self._catalog = Catalog(lake, runner)
        self._located: dict[str, _Located] = {}
        self._excerpts: dict[str, Excerpt] = {}
        self._opened: list[tuple[Excerpt, Connection]] = []
        self._with_spans: list[Excerpt] = []

    def runs(self, scope: Scope) -> list[str]:
        return self._locate(scope).runs

    def extent(self) -> Extent:
        return Extent(self._origin_ns, self._end_ns)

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
        located = self._locate(scope)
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
                _require_few(spans_in(self._listed(scope), _arrivals(scope)))
            located = self._locate(scope)
            context = FOR_A_DIAGNOSIS if scope.request_id is None else FOR_ONE_REQUEST
            choice = RunChoice(tuple(located.runs), takes_fleet=self._choice.takes_fleet)
            is_chosen = _of_runs(located.entries, choice)
            excerpt, _ = plan_excerpt(self._catalog, choice, is_chosen, located.own, located.arrivals, context)
            _require_few(excerpt.spans)
            self._excerpts[repr(scope)] = replace(excerpt, origin_ns=self._origin_ns)
        return self._excerpts[repr(scope)]

    def _locate(self, scope: Scope) -> _Located:
        if repr(scope) not in self._located:
            by_id = scope.request_id is not None
            self._located[repr(scope)] = self._by_id(scope) if by_id else self._by_time_and_place(scope)
        return self._located[repr(scope)]

    def _by_time_and_place(self, scope: Scope) -> _Located:
        arrivals, held = _arrivals(scope), self._catalog.entries(self._listed(scope))
        if not any(map(self._counts, held)) or arrivals.start_ns >= arrivals.end_ns:
            raise holds_no_request(scope, f"the lake runs from {clock_range(*self.extent(), with_date=True)}")
        runs, entries = self._chosen(held)
        return _Located(runs, entries, _on_places(entries, scope.places, title_of(runs)), arrivals)

    def _by_id(self, scope: Scope) -> _Located:
        assert scope.request_id is not None
        ids = tuple(one.encode(errors="replace").decode() for one in spellings(scope.request_id))
        since_ns, until_ns = astuple(_arrivals(scope))
        packs = packed(self._listed(scope), lambda _: 1, FILES_PER_TASK)
        likely = self._runner.map("Looking for the id", partial(id_index.candidates, self._lake, ids), packs)
        packs = packed(chain.from_iterable(likely), lambda one: one.spans, SPANS_PER_TASK)
        found = self._runner.map("Looking for the id", partial(find_request, self._lake, ids), packs)
        starts_ns = [(one, start_ns) for one, start_ns in chain.from_iterable(found) if since_ns <= start_ns < until_ns]
        holders = self._catalog.entries(list(dict.fromkeys(one for one, _ in starts_ns)))
        if not (holders := [one for one in holders if self._may_be_chosen(one)]):
            where = "the lake" if replace(scope, request_id=None) == Scope() else "the selection"
            raise TracekitError(f"no request in {where} has the id {ids[0]!r}, as its own, its span's or its trace's")
        runs, own = self._chosen(holders)
        arrivals_ns = [start_ns for one, start_ns in starts_ns if one in {entry.partition for entry in own}]
        return _Located(runs, own, own, Period(min(arrivals_ns), max(arrivals_ns) + 1))

    def _listed(self, scope: Scope) -> list[Partition]:
        return self._catalog.partitions(self._catalog.windows_in(*astuple(_arrivals(scope))))

    def _chosen(self, held: list[Entry]) -> tuple[list[str], list[Entry]]:
        """A client's spans belong to their requests' run, unless they are all there is, or were asked for."""
        served = [entry for entry in held if self._counts(entry)]
        engines = [entry for entry in served if entry.survey.source != "client"]
        others = set(self._choice.names) - _names_of(engines)
        offered = engines + [entry for entry in served if entry.survey.run in others] if engines else served
        choice = replace(self._choice, skips_absent=True)
        runs = choose_runs((entry.survey.as_run for entry in offered), self._lake.name, choice)
        chosen = [entry for entry in offered if entry.survey.run in runs]
        return runs, list(filter(_of_runs(chosen, RunChoice(tuple(runs))), held))

    def _counts(self, entry: Entry) -> bool:
        """Whether it has requests, other than a load tool's warm-up that nobody asked for."""
        is_asked_for = self._choice.takes_all or entry.survey.run in self._choice.names
        return bool(entry.survey.requests) and (is_asked_for or not entry.survey.is_warm_up)

    def _may_be_chosen(self, entry: Entry) -> bool:
        return self._counts(entry) and (not self._choice.names or entry.survey.run in self._choice.names)

    @cached_property
    def _origin_ns(self) -> int:
        return min(entry.survey.first_ns or 0 for entry in self._outermost(self._catalog.windows))

    @cached_property
    def _end_ns(self) -> int:
        last = self._outermost(self._catalog.windows[::-1])
        # A long request may outlast all that arrived after it.
        end_ns = max(entry.survey.last_ns or 0 for entry in last)
        others = self._catalog.entries(self._catalog.overlapping(Period(end_ns, end_ns)))
        return max(entry.survey.last_ns or 0 for entry in _engines_first(filter(self._may_be_chosen, last + others)))

    def _outermost(self, windows: Iterable[int]) -> list[Entry]:
        """The entries with requests in the first of these windows to have any."""
        for window_ns in windows:
            if found := list(filter(self._may_be_chosen, self._catalog.entries(self._catalog.partitions([window_ns])))):
                return _engines_first(found)
        of_runs = f" of a run named {self._choice.names[0]!r}" if self._choice.names else ""
        raise TracekitError(f"the lake {self._lake.name} holds no LLM requests{of_runs}")


@explaining_shortage()
def _answer(
    excerpt: Excerpt, scope: Scope, question: Callable[[Connection], Answer], digests: Iterable[Tables]
) -> Answer:
    """A task."""
    with closing(excerpt.assemble(digests)) as db:
        return question(selected(db, scope, title_of(list(excerpt.choice.names))))


def _within(scope: Scope, excerpt: Excerpt) -> Scope:
    """An excerpt numbers an instance's restarts afresh, so a number from elsewhere could select the wrong one."""
    places = tuple(_RESTART.sub("", place) for place in scope.places)
    if excerpt.period == Period(0, NEVER_NS) or places == scope.places:
        return scope
    _logger.warning("in a part of a lake, only the time tells restarts apart: selecting %s", " and ".join(places))
    return replace(scope, places=places)


def _arrivals(scope: Scope) -> Period:
    return Period(max(scope.since_ns or 0, 0), NEVER_NS if scope.until_ns is None else scope.until_ns)


def _require_few(spans: float) -> None:
    if spans > MOST_SPANS:
        raise TracekitError(
            f"the selection holds about {spans:,.0f} spans, and an analysis reads at most {MOST_SPANS:,}: "
            "find the bad minutes with `tracekit incidents`, and then give --since, --until or --instance"
        )


def _names_of(entries: list[Entry]) -> set[str]:
    return {entry.survey.run for entry in entries}


def _engines_first(entries: Iterable[Entry]) -> list[Entry]:
    everyone = list(entries)
    return [entry for entry in everyone if entry.survey.source != "client"] or everyone


def _of_runs(examples: list[Entry], choice: RunChoice) -> Callable[[Entry], bool]:
    """Whether an entry is of the same runs as these, and seen from the same side."""
    are_clients = all(entry.survey.source == "client" for entry in examples)
    fleets = {entry.survey.fleet for entry in examples} - {None} if choice.takes_fleet else set()

    def is_chosen(entry: Entry) -> bool:
        is_alike = entry.survey.source is not None and (entry.survey.source == "client") == are_clients
        return is_alike and (entry.survey.run in choice.names or entry.survey.fleet in fleets)

    return is_chosen


def _on_places(entries: list[Entry], places: tuple[str, ...], run: str) -> list[Entry]:
    """An engine of several processes names its instances in its spans, so there any entry may hold any place."""
    if not places or any(has_several_processes(entry.survey.source or "") for entry in entries):
        return entries

    def names(entry: Entry) -> set[str | None]:
        instance, own = entry.survey.instance, entry.survey.places
        return {instance, *chain.from_iterable(own), *(f"{pod or host}/{instance}" for pod, host in own)}

    words = {place: {place, _RESTART.sub("", place)} for place in places}
    for place, spelled in words.items():
        if not any(spelled & names(entry) for entry in entries):
            known = {
                name for entry in entries for name in (entry.survey.instance, *chain(*entry.survey.places)) if name
            }
            raise no_such_place(run, place, sorted(known))
    return [entry for entry in entries if names(entry) & set().union(*words.values())]
