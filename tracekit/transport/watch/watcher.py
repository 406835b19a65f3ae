"""Takes in what has arrived, and judges each tick of trace time that is complete."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tracekit.analysis.moments import Extent, moment_ns
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.lake.place import Lake, is_lake, is_url
from tracekit.store.database import Connection, connect, explaining_shortage, run_script, value
from tracekit.store.files import attach_empty_store
from tracekit.transport.watch.agenda import AFTERMATH_NS
from tracekit.transport.watch.complaints import Complaints
from tracekit.transport.watch.examining import LEAD_IN_NS, MOST_WINDOW_NS
from tracekit.transport.watch.feeds import Feed
from tracekit.transport.watch.folder import FolderFeed, require_followable
from tracekit.transport.watch.judge import SILENT_TICKS, Judge
from tracekit.transport.watch.lake import LakeFeed
from tracekit.transport.watch.roster import Roster, Wanted
from tracekit.transport.watch.spool import Spool
from tracekit.transport.watch.state import SECOND_NS, SPOOL, TICK_NS, Event, Keeper, Replica, claimed, default_folder
from tracekit.transport.watch.ticks import Unjudged, ticks
from tracekit.transport.watch.tracker import Change
from tracekit.transport.watch.watermarks import Watermarks

_KEPT_NS = MOST_WINDOW_NS + LEAD_IN_NS + AFTERMATH_NS
_DEPARTED_TICKS = 900 * SECOND_NS // TICK_NS
# One span from a wrong clock would otherwise put its replica's real ones in the past.
_MOST_AHEAD_NS = 600 * SECOND_NS


@dataclass(frozen=True, kw_only=True)
class Brief:
    """What to watch, and how."""

    trace: str
    wanted: Wanted = field(default_factory=Wanted)
    targets: Targets = field(default_factory=Targets)
    since: str | None = None
    max_lag_s: float = 15
    state_folder: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Hooks:
    describe: Callable[[Change], Event]
    tell: Callable[[Event], None]
    should_stop: Callable[[], bool] = lambda: False
    on_progress: Callable[["Watcher"], None] = lambda _: None
    monotonic_s: Callable[[], float] = time.monotonic


@contextmanager
def watching(brief: Brief, hooks: Hooks) -> Iterator["Watcher"]:
    lake = Lake.open(brief.trace) if is_lake(brief.trace) else None
    if not lake:
        require_followable(Path(brief.trace))
    place = lake.name if lake and is_url(brief.trace) else str(Path(brief.trace).resolve())
    subject = " ".join([place.rstrip("/"), *brief.wanted.flags])
    folder = (brief.state_folder or default_folder(subject)).absolute()
    if folder.resolve() == Path(brief.trace).resolve():
        raise TracekitError("--state must be a folder of its own, not the trace")
    with ExitStack() as stack:
        keeper = stack.enter_context(claimed(folder, subject))
        db = stack.enter_context(closing(attach_empty_store(connect())))
        run_script(db, "tracekit.sources", "macros")
        yield Watcher(brief, hooks, lake, keeper, db)


class Watcher:
    def __init__(self, brief: Brief, hooks: Hooks, lake: Lake | None, keeper: Keeper, db: Connection) -> None:
        self._brief, self._hooks, self._keeper, self._db = brief, hooks, keeper, db
        state, folder = keeper.state, keeper.folder
        self.state, self.folder, self.complaints, self.num_spans = state, folder, Complaints(), 0
        self.watermarks = Watermarks(brief.max_lag_s)
        (spool_folder := folder / SPOOL).mkdir(exist_ok=True)
        self._spool = Spool(spool_folder, db)
        self.roster = Roster(state, brief.wanted, lake.name if lake else brief.trace, self.complaints)
        self.judge = Judge(state, self.roster, self._spool, brief.wanted, brief.targets, self.complaints)
        self._feed: Feed = (
            LakeFeed(lake, state, self.complaints)
            if lake
            else FolderFeed(Path(brief.trace), state, spool_folder, self.complaints)
        )
        self._since = brief.since

    @explaining_shortage()
    def catch_up(self, *, is_final: bool = False) -> None:
        """With all that has arrived. If it `is_final`, the last ticks are judged with what they have."""
        self._tell([])
        while not self._hooks.should_stop():
            if not self._take_in():
                return
            unread_from_ns = self._feed.unread_from_ns
            finished = self.watermarks.finished(unread_from_ns, is_final=is_final)
            limits_ns = self.watermarks.limits_ns(finished)
            self._judge_until({key: min(ns, unread_from_ns or ns) for key, ns in limits_ns.items()})
            if unread_from_ns is None and finished == limits_ns.keys():
                replicas = {key: self.state.replicas[key] for key in limits_ns}
                self._look_last({key: one for key, one in replicas.items() if is_final or not one.examined_ns})
            self._prune()
            if unread_from_ns is None:
                return

    def unmet_selection(self) -> TracekitError | None:
        effort, labels = self.judge.effort, self._brief.wanted.labels
        if labels and effort.diagnoses > effort.failures and not self.state.has_selected:
            wanted = " and ".join(f"{name}={' or '.join(values)}" for name, values in labels.items())
            return TracekitError(f"none of the requests that were diagnosed has {wanted}")
        return self.roster.unmet_selection()

    def _take_in(self) -> bool:
        """False if it was stopped. A cursor is saved only once the spans before it are in the spool."""
        self._settle_since(self._feed.extent() if self._since else None)
        floor_ns = max((self.state.since_ns or 0) - LEAD_IN_NS, 0)
        judged_ns = min((one.judged_ns for one in self.roster.followed().values() if one.judged_ns), default=0)
        for _ in self._feed.read(self._db, max(floor_ns, judged_ns - _KEPT_NS)):
            ceiling_ns = time.time_ns() + _MOST_AHEAD_NS
            if value(self._db, "SELECT max(end_ns) > ? FROM store.spans", ceiling_ns):
                self.complaints("spans that end over ten minutes ahead of this machine's clock were left out")
            self.num_spans += value(self._db, "SELECT count(*) FROM store.spans")
            self.roster.enrol(self._db)
            self._spool.take(floor_ns, ceiling_ns)
            self._save()
            if self._hooks.should_stop():
                return False
        if self._since and (ends := [extent for _, extent in self._spool.extents()]):
            self._settle_since(Extent(min(one.start_ns for one in ends), max(one.end_ns for one in ends)))
        self._note_arrivals()
        return True

    def _settle_since(self, extent: Extent | None) -> None:
        """`--since` is for a first start. Applied again, it would skip what happened while the watcher was down."""
        if self.state.judged_ns:
            self._since = None
        elif self._since and extent:
            self.state.since_ns, self._since = moment_ns(self._since, extent), None

    def _note_arrivals(self) -> None:
        newest_ns = {key: one.judged_ns for key, one in self.roster.followed().items()}
        for resource_id, extent in self._spool.extents():
            if (key := self.roster.owners.get(resource_id)) in newest_ns:
                newest_ns[key] = max(newest_ns[key], extent.end_ns)
        self.watermarks.note(newest_ns, self._hooks.monotonic_s())

    def _judge_until(self, limits_ns: dict[str, int]) -> None:
        replicas, effort, floor_ns = self.state.replicas, self.judge.effort, self.state.since_ns or 0
        unjudged = {key: Unjudged(max(replicas[key].judged_ns, floor_ns), ns) for key, ns in limits_ns.items()}
        for tick_ns, vitals in ticks(self._db, self._spool, self.roster.owners, unjudged):
            if self._hooks.should_stop():
                break
            ready, diagnoses = {key: replicas[key] for key, ns in limits_ns.items() if ns >= tick_ns}, effort.diagnoses
            changes = list(self.judge.tick(tick_ns, vitals, ready))
            if changes or effort.diagnoses > diagnoses:
                self._tell(changes)

    def _look_last(self, replicas: dict[str, Replica]) -> None:
        looks = self.judge.last_looks(replicas)
        while not self._hooks.should_stop() and (changes := next(looks, None)) is not None:
            self._tell(changes)

    def _tell(self, changes: Iterable[Change]) -> None:
        """An event is saved before it is told, so a kill between the two can repeat it but never lose it."""
        self.state.untold += map(self._hooks.describe, changes)
        self.state.has_told |= bool(self.state.untold)
        self._save()
        while self.state.untold:
            self._hooks.tell(self.state.untold[0])
            del self.state.untold[0]
            self._save()

    def _save(self) -> None:
        self._keeper.save()
        self._hooks.on_progress(self)

    def _prune(self) -> None:
        """So that neither the spool nor the state grows with time, however many replicas come and go."""
        followed, owners, floor_ns = self.roster.followed(), self.roster.owners, self.state.since_ns or 0
        spooled = {owners.get(resource_id) for resource_id, _ in self._spool.extents()}
        needs_ns = {}
        for key, replica in list(self.state.replicas.items()):
            judged_ns = max(replica.judged_ns, floor_ns)
            is_behind, is_live = self.watermarks.newest_ns.get(key, 0) > judged_ns, replica.judged_ns > 0
            if key in followed and (is_behind or (is_live and replica.quiet_ticks < SILENT_TICKS)):
                needs_ns[key] = judged_ns - _KEPT_NS
            elif replica.quiet_ticks >= _DEPARTED_TICKS or (not is_live and key not in spooled):
                self.roster.dismiss(key)
        # Other spans, such as a client's, may belong to any replica's requests.
        newest_ns = max((one.end_ns for _, one in self._spool.extents()), default=0)
        others_ns = min(needs_ns.values(), default=newest_ns - _KEPT_NS)
        self._save()
        self._spool.prune(
            lambda resource_id: needs_ns.get(owners.get(resource_id, ""), others_ns),
            {name for one in self.state.replicas.values() for name in one.references.values()},
        )
