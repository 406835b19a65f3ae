"""The two engine threads. Each has a second thread for the link, so that no copy waits for a step."""

import copy
import threading
from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Protocol

from instrumented_engine.clock import now_ns
from instrumented_engine.loop import EngineLoop
from instrumented_engine.pools.messages import Offer
from instrumented_engine.records import Departure, Recorder, Status
from instrumented_engine.scheduling.landing import Incoming, Landing
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.updates import Ending, Update
from instrumented_engine.worker import Worker

LINK_BROKE = "the prefill worker ended before this request's KV had been copied"

Emit = Callable[[Update, list[Offer]], None]


class Link(Protocol):
    def next_key(self) -> int: ...

    def send(self, blocks: list[int]) -> None: ...

    def pull(self, key: int, blocks: list[int]) -> int: ...


class PrefillWorker(Worker):
    def __init__(self, loop: EngineLoop, link: Link, emit: Emit, context: AbstractContextManager[None]) -> None:
        self._parked: dict[int, Sequence] = {}
        self._offers: list[Offer] = []
        super().__init__(loop, partial(self._emit_with_offers, emit), context)
        threading.Thread(target=self._send_forever, args=[link], daemon=True).start()

    def release(self, key: int) -> None:
        self._inbox.put(lambda: self._release(key))

    def _report(self, advanced: list[Sequence], ended: list[Sequence], status: Status) -> None:
        for seq in advanced:
            if not seq.finish_reason:
                self._loop.scheduler.park(seq)
                self._parked[seq.key] = self._open.pop(seq.key)
                travelling = copy.copy(seq)
                travelling.block_table, travelling.block_hashes = array("q"), []
                self._offers.append(Offer(travelling, self._loop.stepped_ns))
        super()._report(advanced, ended, status)

    def _emit_with_offers(self, emit: Emit, update: Update) -> None:
        offers, self._offers = self._offers, []
        emit(update, offers)

    def _release(self, key: int) -> None:
        if seq := self._parked.pop(key, None):
            self._loop.scheduler.remove(seq)
            self._report([], [], "ok")

    def _send_forever(self, link: Link) -> None:
        with suppress(RuntimeError):  # The coordinator sees the other worker's death for itself.
            while True:
                key = link.next_key()
                link.send(list(self._parked[key].block_table))
                self.release(key)


class DecodeWorker(Worker):
    def __init__(
        self, loop: EngineLoop, link: Link, emit: Emit, context: AbstractContextManager[None], record: Recorder
    ) -> None:
        self._record = record
        self._landing = Landing(loop.scheduler)
        self._copying: dict[int, Incoming] = {}
        self._doomed: set[int] = set()
        """Aborted during their copy. Their blocks cannot be freed until it ends."""
        self._to_pull: SimpleQueue[Incoming] = SimpleQueue()
        super().__init__(loop, lambda update: emit(update, []), context)
        threading.Thread(target=self._pull_forever, args=[link], daemon=True).start()

    def offer(self, offer: Offer) -> None:
        def take() -> None:
            self._landing.offer(*offer)
            self._report([], [], "ok")

        self._inbox.put(take)

    def _abort(self, key: int) -> None:
        if key in self._copying:
            self._doomed.add(key)
        elif key in self._landing.waiting:
            self._drop(self._landing.waiting.pop(key), "aborted")
        else:
            super()._abort(key)

    def _report(self, advanced: list[Sequence], ended: list[Sequence], status: Status) -> None:
        super()._report(advanced, ended, status)
        for incoming in self._landing.make_room(now_ns()):
            self._copying[incoming.seq.key] = incoming
            self._to_pull.put(incoming)

    def _drop(self, incoming: Incoming, status: Status, error: str | None = None) -> None:
        seq, end_ns = incoming.seq, now_ns()
        self._record(incoming.transfer(end_ns, 0, has_landed=False))
        self._record(Departure(seq.key, end_ns, status, None, seq.output, error))
        ending = Ending(status, status, seq.num_prompt_tokens, seq.num_cached_tokens, error)
        self._emit(Update([], {seq.key: ending}, self._load(), None))
        self._report([], [], "ok")

    def _land(self, incoming: Incoming, end_ns: int, num_bytes: int | None) -> None:
        seq = self._copying.pop(incoming.seq.key).seq
        is_doomed = seq.key in self._doomed
        self._doomed.discard(seq.key)
        if num_bytes is None:
            self._loop.scheduler.remove(seq)
            self._drop(incoming, "failed", LINK_BROKE)
            return
        self._record(incoming.transfer(end_ns, num_bytes))
        self._loop.scheduler.unpark(seq)
        self._open[seq.key] = seq
        if is_doomed:
            self._abort(seq.key)

    def _pull_forever(self, link: Link) -> None:
        while True:
            incoming, num_bytes = self._to_pull.get(), None
            seq = incoming.seq
            with suppress(RuntimeError):
                num_blocks = self._loop.scheduler.limits.blocks_for(seq.num_computed_tokens)
                num_bytes = link.pull(seq.key, list(seq.block_table[:num_blocks]))
            self._inbox.put(partial(self._land, incoming, now_ns(), num_bytes))
