"""One load through one engine, or through a pair of pools."""

import math
from collections import Counter
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

from instrumented_engine.config import SamplingParams
from instrumented_engine.records import Arrival, Delivery, Departure, Fetch, OnDecodeWorker, Pause, Record, Step
from instrumented_engine.scheduling.kv_manager import KVManager
from instrumented_engine.scheduling.landing import Incoming, Landing
from instrumented_engine.scheduling.limits import Limits, PoolLimits
from instrumented_engine.scheduling.sequence import Sequence
from tracekit.model.step_cost import Shape
from tracekit.prediction.kv import Admitting, HeldHits, PoolMayFill, RoomyPool
from tracekit.prediction.loads import Load
from tracekit.prediction.step_times import Lean
from tracekit.prediction.worker import Replayed, Worker


@dataclass(kw_only=True)
class Replay:
    load: Load
    limits: list[Limits]
    origin_ns: int
    holds_hits: bool
    transfer_ns_per_byte: float
    seed: int
    lean: Lean
    keeps_records: bool

    def run(self) -> None:
        first, shared_tokens = self.limits[0], self.load.deployment.most_shared_tokens or 0
        reuses_blocks = first.prefix_caching and not self.holds_hits and shared_tokens >= first.block_size
        if len(self.limits) == 1 and not reuses_blocks and not self.keeps_records:
            with suppress(PoolMayFill):
                return self._run(RoomyPool(replace(first, num_blocks=1), self._held_tokens, first.num_blocks))
        # Setting up blocks that this load could never use would take longer than the replay.
        lengths = ((one.request.input_tokens or 0) + one.request.output_tokens for one in self.load.requests)
        enough = replace(first, num_blocks=min(first.num_blocks, sum(map(first.blocks_for, lengths))))
        by_chunk = self.load.deployment.admits_by_chunk
        if self.holds_hits:
            return self._run(HeldHits(replace(enough, prefix_caching=False), self._held_tokens, by_chunk=by_chunk))
        return self._run(Admitting(enough, by_chunk=by_chunk))

    def _run(self, kv: KVManager) -> None:
        self.records: list[Record] = []
        self.refusal: str | None = None
        self.step_ns = Counter[str | None]()
        """Time in steps, by how they lie outside those recorded."""
        self.ns_by_batch = Counter[int]()
        self._token_of: dict[str, int] = {}
        self.requests = [
            Replayed(one, self.origin_ns + one.request.arrival_ns, self._token(one.own_part))
            for one in self.load.requests
        ]
        self._start_workers(kv)
        self._num_sent = 0
        for replayed in self.requests[: self.load.clients]:
            self._send_next(replayed.arrival_ns)
        gap_ns = self.load.deployment.gap_ns
        while (worker := self._first if self._first.next_ns <= self._last.next_ns else self._last).next_ns < math.inf:
            for seq in worker.take_turn():
                self._deliver(worker, seq)
            if worker is not self._first:
                self._make_room()
            worker.now_ns += gap_ns * worker.loop.has_work
        self.limited_ns = sum((worker.limited_ns for worker in {self._first, self._last}), Counter[str]())
        del self._first, self._last, self._landing  # A search keeps dozens of replays, and needs none of their pools.

    def _start_workers(self, kv: KVManager) -> None:
        first, last = self.limits[0], self.limits[-1]
        start = partial(
            Worker,
            requests=self.requests,
            timer=self._step_ns,
            seed=self.seed,
            plans_ahead=self.load.deployment.plans_ahead,
        )
        self._first = self._last = start(first, kv, record=self._keep if self.keeps_records else None)
        self._both = first
        if len(self.limits) == 2:
            self._last = start(last, KVManager(last), record=self._keep_as_decodes if self.keeps_records else None)
            self._both = PoolLimits.of(first, last)
        moved = (
            Pause(self.origin_ns + start_ns, self.origin_ns + end_ns, why) for start_ns, end_ns, why in self.load.pauses
        )
        self._last.pauses.extend(moved)
        self._landing, self._link_free_ns = Landing(self._last.loop.scheduler), 0

    def _step_ns(self, shape: Shape, start_ns: int, draw: float) -> int:
        step_times = self.load.deployment.step_times
        step_ns = step_times.duration_ns(shape, self.load.recorded_ns(start_ns - self.origin_ns), draw, self.lean)
        self.step_ns[step_times.novelty(shape)] += step_ns
        self.ns_by_batch[shape.seqs] += step_ns
        return step_ns

    def _token(self, part_name: str) -> int:
        return self._token_of.setdefault(part_name, len(self._token_of))

    def _held_tokens(self, seq: Sequence) -> int:
        recorded = self.requests[seq.key].recorded
        return recorded.cached_tokens * (self.holds_hits and self.limits[0].prefix_caching) + recorded.remote_tokens

    def _keep(self, record: Record) -> None:
        if self.keeps_records:
            self.records.append(record)

    def _keep_as_decodes(self, record: Record) -> None:
        self.records.append(OnDecodeWorker(record) if isinstance(record, Step | Pause) else record)

    def _send_next(self, at_ns: int) -> None:
        replayed = self.requests[self._num_sent]
        replayed.arrival_ns = at_ns
        ready_ns = at_ns + replayed.recorded.frontend_ns + replayed.recorded.held_ns
        self._first.post(ready_ns, partial(self._arrive, self._num_sent))
        self._num_sent += 1

    def _follow_up(self, ended: Replayed) -> None:
        if (loop := self.load.deployment.closed_loop) and self._num_sent < len(self.requests):
            self._send_next(ended.end_ns + loop.lag_ns)

    def _arrive(self, key: int) -> None:
        replayed = self.requests[key]
        request, queued_ns = replayed.recorded.request, replayed.arrival_ns + replayed.recorded.frontend_ns
        prompt: list[int] = []
        for part in request.parts:
            prompt += [self._token(part.name)] * part.tokens
        refusal = self._both.why_never_fits(len(prompt), request.output_tokens)
        arrival = Arrival(key, request.request_id or "", replayed.arrival_ns, None, queued_ns, prompt)
        self._keep(arrival._replace(awaits_delivery=not refusal, explains_cache=not self.holds_hits))
        if replayed.recorded.remote_tokens:
            self._keep(Fetch(key, replayed.recorded.remote_tokens))
        if refusal:
            self.refusal = self.refusal or refusal
            self._keep(Departure(key, queued_ns, "refused", None, [], refusal))
            self._follow_up(replayed)
        else:
            params = SamplingParams(max_tokens=request.output_tokens, seed=0)
            self._first.loop.scheduler.add(Sequence(key, prompt, params))

    def _deliver(self, worker: Worker, seq: Sequence) -> None:
        replayed = self.requests[seq.key]
        replayed.token_times_ns.append(worker.now_ns)
        if seq.finish_reason:
            replayed.cached_tokens = max(seq.num_cached_tokens - replayed.recorded.remote_tokens, 0)
            worker.loop.retire(seq)
            self._keep(Delivery(seq.key, replayed.end_ns, "ok", seq.finish_reason, None))
            self._follow_up(replayed)
        elif worker is not self._last:
            worker.loop.scheduler.park(seq)
            self._last.post(worker.now_ns, partial(self._offer, seq, worker.now_ns))

    def _offer(self, seq: Sequence, since_ns: int) -> None:
        self._landing.offer(copy(seq), since_ns)
        self._make_room()

    def _make_room(self) -> None:
        for incoming in self._landing.make_room(self._last.now_ns):
            limits, token_bytes = self.limits[0], self.load.deployment.facts.get("tracekit.model.kv_bytes_per_token", 0)
            num_bytes = limits.blocks_for(incoming.seq.num_computed_tokens) * limits.block_size * token_bytes
            copy_ns = round(num_bytes * self.transfer_ns_per_byte)
            self._link_free_ns = max(self._link_free_ns, self._last.now_ns) + copy_ns
            self._last.post(self._link_free_ns, partial(self._land, incoming, self._link_free_ns, num_bytes))
            self._first.post(self._link_free_ns, partial(self._release, incoming.seq.key))

    def _land(self, incoming: Incoming, end_ns: int, num_bytes: int) -> None:
        self._keep(incoming.transfer(end_ns, num_bytes))
        self._last.loop.scheduler.unpark(incoming.seq)

    def _release(self, key: int) -> None:
        scheduler = self._first.loop.scheduler
        scheduler.remove(next(seq for seq in scheduler.parked if seq.key == key))
