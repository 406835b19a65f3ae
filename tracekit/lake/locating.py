"""Which of a lake's partitions hold a selection's requests, from rollups and indexes alone."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, replace
from functools import cached_property, partial
from itertools import chain

from tracekit.analysis.moments import Extent
from tracekit.analysis.selecting import holds_no_request, no_such_place
from tracekit.diagnosis.facts import Period
from tracekit.errors import TracekitError
from tracekit.lake import id_index
from tracekit.lake.catalog import FILES_PER_TASK, SPANS_PER_TASK, Catalog, Entry
from tracekit.lake.families import has_several_processes
from tracekit.lake.layout import NEVER_NS, Partition
from tracekit.lake.survey import find_request
from tracekit.lake.tasks import packed
from tracekit.ledger.scope import Scope, spellings
from tracekit.present.clock import clock_range
from tracekit.sources.runs import RunChoice, choose_runs, title_of

RESTART = re.compile(r"#\d+$")

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Located:
    """Where a selection's requests are."""

    runs: list[str]
    entries: list[Entry]
    """Of those runs, in the selection's windows."""
    own: list[Entry]
    """Those of them on the selected instances."""
    arrivals: Period


class Locator:
    def __init__(self, catalog: Catalog, choice: RunChoice) -> None:
        self._catalog, self._choice = catalog, choice
        self._lake, self._runner = catalog.lake, catalog.runner
        self._located: dict[str, Located] = {}

    def extent(self) -> Extent:
        return Extent(self.origin_ns, self._end_ns)

    def locate(self, scope: Scope) -> Located:
        if repr(scope) not in self._located:
            by_id = scope.request_id is not None
            self._located[repr(scope)] = self._by_id(scope) if by_id else self._by_time_and_place(scope)
        return self._located[repr(scope)]

    def _by_time_and_place(self, scope: Scope) -> Located:
        arrivals, held = arrivals_of(scope), self._catalog.entries(self.listed(scope))
        if not any(map(self._counts, held)) or arrivals.start_ns >= arrivals.end_ns:
            raise holds_no_request(scope, f"the lake runs from {clock_range(*self.extent(), with_date=True)}")
        runs, entries = self._chosen(held)
        return Located(runs, entries, _on_places(entries, scope.places, title_of(runs)), arrivals)

    def _by_id(self, scope: Scope) -> Located:
        assert scope.request_id is not None
        ids = tuple(one.encode(errors="replace").decode() for one in spellings(scope.request_id))
        since_ns, until_ns = astuple(arrivals_of(scope))
        packs = packed(self.listed(scope), lambda _: 1, FILES_PER_TASK)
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
        return Located(runs, own, own, Period(min(arrivals_ns), max(arrivals_ns) + 1))

    def listed(self, scope: Scope) -> list[Partition]:
        return self._catalog.partitions(self._catalog.windows_in(*astuple(arrivals_of(scope))))

    def _chosen(self, held: list[Entry]) -> tuple[list[str], list[Entry]]:
        """A client's spans belong to their requests' run, unless they are all there is, or were asked for."""
        served = [entry for entry in held if self._counts(entry)]
        engines = [entry for entry in served if entry.survey.source != "client"]
        others = set(self._choice.names) - _names_of(engines)
        offered = engines + [entry for entry in served if entry.survey.run in others] if engines else served
        choice = replace(self._choice, skips_absent=True)
        runs = choose_runs((entry.survey.as_run for entry in offered), self._lake.name, choice)
        for name in sorted(set(self._choice.names) - set(runs)):
            _logger.warning("the selection holds no request of a run named %r", name)
        chosen = [entry for entry in offered if entry.survey.run in runs]
        return runs, list(filter(of_runs(chosen, RunChoice(tuple(runs))), held))

    def _counts(self, entry: Entry) -> bool:
        """Whether it has requests, other than a load tool's warm-up that nobody asked for."""
        is_asked_for = self._choice.takes_all or entry.survey.run in self._choice.names
        return bool(entry.survey.requests) and (is_asked_for or not entry.survey.is_warm_up)

    def _may_be_chosen(self, entry: Entry) -> bool:
        return self._counts(entry) and (not self._choice.names or entry.survey.run in self._choice.names)

    @cached_property
    def origin_ns(self) -> int:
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
        named = f" of a run named {self._choice.names[0]!r}" if self._choice.names else ""
        raise TracekitError(f"the lake {self._lake.name} holds no LLM requests{named}")


def arrivals_of(scope: Scope) -> Period:
    return Period(max(scope.since_ns or 0, 0), NEVER_NS if scope.until_ns is None else scope.until_ns)


def _names_of(entries: list[Entry]) -> set[str]:
    return {entry.survey.run for entry in entries}


def _engines_first(entries: Iterable[Entry]) -> list[Entry]:
    everyone = list(entries)
    return [entry for entry in everyone if entry.survey.source != "client"] or everyone


def of_runs(examples: list[Entry], choice: RunChoice) -> Callable[[Entry], bool]:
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

    words = {place: {place, RESTART.sub("", place)} for place in places}
    for place, spelled in words.items():
        if not any(spelled & names(entry) for entry in entries):
            known = {
                name for entry in entries for name in (entry.survey.instance, *chain(*entry.survey.places)) if name
            }
            raise no_such_place(run, place, sorted(known))
    return [entry for entry in entries if names(entry) & set().union(*words.values())]
