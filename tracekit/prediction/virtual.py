"""The engine's own loop and scheduler on a virtual clock, as one engine or as a pair of pools."""

import heapq
import math
from array import array
from collections import Counter, deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from instrumented_engine.config import SamplingParams
from instrumented_engine.loop import EngineLoop, Execution
from instrumented_engine.records import Arrival, Delivery, Departure, OnDecodeWorker, Pause, Record, Recorder, Step
from instrumented_engine.scheduling.kv_manager import KVManager
from instrumented_engine.scheduling.landing import Incoming, Landing
from instrumented_engine.scheduling.limits import Limits, PoolLimits
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from tracekit.prediction.incident import Deployment, Recorded
from tracekit.prediction.step_times import draws, shape_of


@dataclass
class Life:
    """One request in a replay. It has no tokens if it was refused."""

    recorded: Recorded
    arrival_ns: int
    prompt: list[int]
    own_token: int
    """What it generates, so that a later turn of its conversation finds the answer cached."""
    token_times_ns: list[int] = field(default_factory=list)


class _HeldHits(KVManager):
    """For a trace that says how much of each prompt was cached, and not from where."""

    def __init__(self, limits: Limits, lives: list[Life]) -> None:
        super().__init__(limits)
        self._lives = lives

    def cached_prefix(self, seq: Sequence) -> list[int]:
        return [-1] * (self._lives[seq.key].recorded.cached_tokens // self._limits.block_size)

    def has_room_for(self, seq: Sequence, cached: list[int]) -> bool:
        return super().has_room_for(seq, [])

    def adopt(self, seq: Sequence, cached: list[int]) -> None:
        seq.block_table = array("q", (self.pool.allocate() for _ in cached))
        seq.num_computed_tokens = len(cached) * self._limits.block_size


class _Worker:
    """Like the engine's thread, it reads its inbox only between steps."""

    def __init__(self, replay: "Replay", scheduler: Scheduler, record: Recorder | None) -> None:
        self.now_ns = 0
        self.loop = EngineLoop(scheduler, self._execute, lambda: self.now_ns, record)
        self.pauses: deque[Pause] = deque()
        self._replay, self._record = replay, record
        self._inbox: list[tuple[int, int, Callable[[], None]]] = []
        self._order, self._draws = count(), {False: draws(replay.seed), True: draws(replay.seed)}

    @property
    def next_ns(self) -> float:
        return self.now_ns if self.loop.has_work else max(self.now_ns, self._inbox[0][0]) if self._inbox else math.inf

    def post(self, at_ns: int, errand: Callable[[], None]) -> None:
        heapq.heappush(self._inbox, (at_ns, next(self._order), errand))

    def take_turn(self) -> list[Sequence]:
        self.now_ns = int(self.next_ns)
        while self.pauses and self.pauses[0].end_ns <= self.now_ns:  # It was idle meanwhile.
            self.pauses.popleft()
        while self._inbox and self._inbox[0][0] <= self.now_ns:
            self.loop.end_blockage()
            heapq.heappop(self._inbox)[2]()
        return self.loop.step() if self.loop.has_work else []

    def _execute(self, plan: Plan) -> Execution:
        replay, shape = self._replay, shape_of(plan)
        step_times = replay.deployment.step_times
        step_ns = step_times.duration_ns(
            shape, replay.recorded_ns(self.now_ns), next(self._draws[shape.prompt_seqs > 0])
        )
        replay.step_ns[step_times.novelty(shape)] += step_ns
        began_ns, self.now_ns = self.now_ns, self.now_ns + step_ns
        while self.pauses and self.pauses[0].start_ns < self.now_ns:
            start_ns, end_ns, reason = self.pauses.popleft()
            began_ns = max(start_ns, began_ns)
            self.now_ns += max(end_ns - began_ns, 0)
            if self._record:
                self._record(Pause(began_ns, end_ns, reason))
        return Execution(
            [replay.lives[key].own_token for key, samples in zip(plan.keys, plan.samples, strict=True) if samples]
        )


@dataclass(kw_only=True)
class Replay:
    deployment: Deployment
    limits: list[Limits]
    lives: list[Life]
    """A request's key is its place here."""
    pauses: list[Pause]
    recorded_ns: Callable[[int], float]
    """From this replay's clock to the recording's, for the device's pace."""
    holds_hits: bool
    transfer_ns_per_byte: float
    seed: int
    keeps_records: bool
    records: list[Record] = field(default_factory=list)
    refusal: str | None = None
    step_ns: Counter[str | None] = field(default_factory=Counter)
    """Time in steps, by how they lie outside those recorded."""

    def run(self) -> None:
        keep = self.records.append if self.keeps_records else None
        first = self.limits[0]
        hits = _HeldHits(first, self.lives) if self.holds_hits and first.prefix_caching else None
        self._first = self._last = _Worker(self, Scheduler(first, hits), keep)
        if len(self.limits) == 2:
            self._last = _Worker(self, Scheduler(self.limits[1]), keep and self._keep_as_decodes)
        self._last.pauses.extend(self.pauses)
        self._landing, self._link_free_ns = Landing(self._last.loop.scheduler), 0
        self._both = PoolLimits.of(*self.limits) if len(self.limits) == 2 else first
        for key, life in enumerate(self.lives):
            self._first.post(life.arrival_ns + life.recorded.frontend_ns, partial(self._arrive, key))
        while (worker := self._first if self._first.next_ns <= self._last.next_ns else self._last).next_ns < math.inf:
            advanced = worker.take_turn()
            for seq in advanced:
                self._deliver(worker, seq)
            if worker is self._last:
                self._make_room()
            worker.now_ns += self.deployment.gap_ns * worker.loop.has_work

    def _keep(self, record: Record) -> None:
        if self.keeps_records:
            self.records.append(record)

    def _keep_as_decodes(self, record: Record) -> None:
        self.records.append(OnDecodeWorker(record) if isinstance(record, Step | Pause) else record)

    def _arrive(self, key: int) -> None:
        life = self.lives[key]
        request, queued_ns = life.recorded.request, life.arrival_ns + life.recorded.frontend_ns
        refusal = self._both.why_never_fits(len(life.prompt), request.output_tokens)
        arrival = Arrival(key, request.request_id or "", life.arrival_ns, None, queued_ns, life.prompt)
        self._keep(arrival._replace(awaits_delivery=not refusal, explains_cache=not self.holds_hits))
        if refusal:
            self.refusal = self.refusal or refusal
            self._keep(Departure(key, queued_ns, "refused", None, [], refusal))
        else:
            self._first.loop.scheduler.add(Sequence(key, life.prompt, SamplingParams(max_tokens=request.output_tokens)))

    def _deliver(self, worker: _Worker, seq: Sequence) -> None:
        life = self.lives[seq.key]
        life.token_times_ns.append(worker.now_ns)
        if seq.finish_reason:
            worker.loop.retire(seq)
            self._keep(Delivery(seq.key, worker.now_ns + life.recorded.delivery_ns, "ok", seq.finish_reason, None))
        elif worker is not self._last:
            worker.loop.scheduler.park(seq)
            self._last.post(worker.now_ns, partial(self._offer, seq, worker.now_ns))

    def _offer(self, seq: Sequence, since_ns: int) -> None:
        self._landing.offer(copy(seq), since_ns)
        self._make_room()

    def _make_room(self) -> None:
        for incoming in self._landing.make_room(self._last.now_ns):
            limits, token_bytes = self.limits[0], self.deployment.facts.get("tracekit.model.kv_bytes_per_token", 0)
            num_bytes = limits.blocks_for(incoming.seq.num_computed_tokens) * limits.block_size * token_bytes
            self._link_free_ns = max(self._link_free_ns, self._last.now_ns) + round(
                num_bytes * self.transfer_ns_per_byte
            )
            self._last.post(self._link_free_ns, partial(self._land, incoming, self._link_free_ns, num_bytes))
            self._first.post(self._link_free_ns, partial(self._release, incoming.seq.key))

    def _land(self, incoming: Incoming, end_ns: int, num_bytes: int) -> None:
        self._keep(incoming.transfer(end_ns, num_bytes))
        self._last.loop.scheduler.unpark(incoming.seq)

    def _release(self, key: int) -> None:
        scheduler = self._first.loop.scheduler
        scheduler.remove(next(seq for seq in scheduler.parked if seq.key == key))
