"""One tick of trace time: screen the replicas, diagnose those that need it, and open or close incidents."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import duckdb

from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.transport.watch.agenda import MOST_SUBJECTS, subjects_at
from tracekit.transport.watch.examining import Examiner, Outcome, window_ns
from tracekit.transport.watch.feeds import Complain
from tracekit.transport.watch.roster import Roster, Wanted
from tracekit.transport.watch.screen import Vitals, screen
from tracekit.transport.watch.spool import Spool
from tracekit.transport.watch.state import SECOND_NS, TICK_NS, Replica, State
from tracekit.transport.watch.tracker import Change, Tracker

SILENT_TICKS = 120 * SECOND_NS // TICK_NS

_LEAST_COMPARED = 4
_REFERENCE_SHARE = 1 / 3
# An onset is an estimate, so the calm before it ends this much earlier.
_MARGIN_NS = 10 * SECOND_NS

_logger = logging.getLogger(__name__)


@dataclass
class Effort:
    diagnoses: int = 0
    failures: int = 0
    seconds: float = 0


@dataclass
class Judge:
    state: State
    roster: Roster
    spool: Spool
    wanted: Wanted
    targets: Targets
    complain: Complain
    effort: Effort = field(default_factory=Effort)

    def __post_init__(self) -> None:
        self._tracker = Tracker(self.state)
        self._examiner = Examiner(self.spool, self.wanted, self.targets)

    def tick(self, tick_ns: int, vitals: Mapping[str, Vitals], ready: Mapping[str, Replica]) -> Iterator[Change]:
        """`vitals` are of the replicas that have spans in it, and `ready` those whose spans up to it have arrived."""
        for key, own in vitals.items():
            screen(self.state.replicas[key], tick_ns, own, self.targets, ready.values())
        selected = {key: one for key, one in ready.items() if self.roster.is_selected(one)}
        if subjects := subjects_at(tick_ns, selected, self.state.incidents):
            yield from self._diagnose(subjects, tick_ns)
        for key, replica in self.roster.followed().items() if vitals else ():
            if 0 < replica.judged_ns < tick_ns:
                replica.quiet_ticks += 1
                if replica.quiet_ticks >= SILENT_TICKS:
                    yield from self._tracker.give_up_on(key, tick_ns)

    def last_looks(self, replicas: Mapping[str, Replica]) -> Iterator[list[Change]]:
        """At what no diagnosis has seen yet, when no more spans are expected. A group at a time."""
        unseen = [key for key, one in replicas.items() if one.examined_ns < one.judged_ns]
        unseen = [key for key in unseen if self.roster.is_selected(replicas[key])]
        unseen.sort(key=lambda key: (replicas[key].judged_ns, key))
        while unseen:
            first_ns = replicas[unseen[0]].judged_ns
            group = [key for key in unseen[:MOST_SUBJECTS] if replicas[key].judged_ns <= first_ns + 6 * TICK_NS]
            del unseen[: len(group)]
            yield list(self._diagnose(group, replicas[group[-1]].judged_ns, is_last_look=True))

    def _diagnose(self, keys: list[str], as_of_ns: int, *, is_last_look: bool = False) -> Iterator[Change]:
        subjects = {key: self.state.replicas[key] for key in keys}
        length_ns = window_ns(list(subjects.values()))
        for replica in subjects.values():
            replica.examined_ns = as_of_ns
        if not (outcome := self._examine(subjects, max(as_of_ns - length_ns, self.state.since_ns or 0), as_of_ns)):
            return
        # With no request to judge by, only one that no longer looks off can be taken for calm.
        judged = [key for key in keys if key in outcome.with_requests or subjects[key].off_ns < as_of_ns - TICK_NS]
        changes = list(self._tracker.observe(outcome.troubles, judged, as_of_ns, is_last_look=is_last_look))
        self._keep_references(subjects, outcome, round(_REFERENCE_SHARE * length_ns), as_of_ns)
        yield from changes

    def _examine(self, subjects: dict[str, Replica], since_ns: int, as_of_ns: int) -> Outcome | None:
        """One stretch that cannot be diagnosed must not end the watch, nor stop it again at each restart."""
        peers = self.roster.peers(list(subjects), since_ns, max(_LEAST_COMPARED - len(subjects), 2))
        start_s = time.monotonic()
        self.effort.diagnoses += 1
        try:
            outcome = self._examiner.examine(
                subjects, [self.state.replicas[key] for key in peers], self.roster.clients(), since_ns, as_of_ns
            )
        except Exception as error:
            self.effort.failures += 1
            self.complain(f"cannot diagnose {next(iter(subjects.values())).name}: {str(error).partition(chr(10))[0]}")
            if not isinstance(error, TracekitError | duckdb.Error):
                _logger.warning("that is a fault in tracekit", exc_info=error)
            return None
        finally:
            self.effort.seconds += time.monotonic() - start_s
        self.state.has_selected |= bool(outcome.with_requests)
        if outcome.lacks_spans:
            self.complain("spans are missing, so some waits cannot be explained; that alone raises no alert")
        return outcome

    def _keep_references(self, subjects: dict[str, Replica], outcome: Outcome, length_ns: int, as_of_ns: int) -> None:
        """A slowdown shows only beside the same work done faster, which a long one pushes out of the window."""

        def keep(name: str, replica: Replica, until_ns: int) -> None:
            if name in replica.references:
                return
            if kept := self.spool.keep_as_reference(replica.resource_ids, until_ns - length_ns, until_ns):
                replica.references[name] = kept

        onsets_ns = {key: one.start_ns for one in reversed(self._tracker.having("open")) for key in one.replicas}
        for key, replica in subjects.items():
            if key in onsets_ns:
                keep("before", replica, onsets_ns[key] - _MARGIN_NS)
                continue
            replica.references.pop("before", None)
            is_calm = (
                not any(key in one.replicas for one in outcome.troubles) and not replica.off_ns > as_of_ns - length_ns
            )
            if is_calm and as_of_ns - replica.first_ns >= length_ns:
                keep("first", replica, as_of_ns)
