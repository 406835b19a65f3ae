"""The engine thread: between steps it takes in new requests and aborts, and hands out tokens."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from queue import SimpleQueue

from instrumented_engine.errors import EngineError, first_line
from instrumented_engine.loop import EngineLoop
from instrumented_engine.records import Status
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.updates import Ending, Load, Update


class Worker:
    def __init__(self, loop: EngineLoop, emit: Callable[[Update], None], context: AbstractContextManager[None]) -> None:
        """`emit` is called on the engine thread, and `context` is entered there for as long as it runs."""
        self._loop = loop
        self._emit = emit
        self._context = context
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """What to do between steps, or None to stop."""
        self._open: dict[int, Sequence] = {}
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, seq: Sequence) -> None:
        self._inbox.put(lambda: self._add(seq))

    def abort(self, key: int) -> None:
        self._inbox.put(lambda: self._abort(key))

    def stop(self) -> None:
        """Finish the current step, then abort whatever is still open."""
        self._inbox.put(None)
        self._thread.join()

    def raise_if_failed(self) -> None:
        if self._failure:
            raise EngineError(self._failure)

    def _run(self) -> None:
        with self._context:
            while self._read_inbox():
                if self._failure:
                    self._end_all()
                elif self._loop.has_work:
                    self._step()
        self._end_all()

    def _read_inbox(self) -> bool:
        """Apply every message, waiting for one if idle. Returns False when told to stop."""
        must_wait = not self._loop.has_work
        while must_wait or not self._inbox.empty():
            must_wait = False
            errand = self._inbox.get()
            self._loop.end_blockage()
            if errand is None:
                return False
            errand()
        return True

    def _add(self, seq: Sequence) -> None:
        self._open[seq.key] = seq
        self._loop.scheduler.add(seq)

    def _abort(self, key: int) -> None:
        if key in self._open:
            self._report([], [self._open[key]], "aborted")

    def _step(self) -> None:
        try:
            advanced = self._loop.step()
        except Exception as error:
            # The failed step's blocks were published but not written, so nothing more can be served.
            kind = "" if isinstance(error, EngineError) else f" on {type(error).__name__}"
            self._failure = f"the engine stopped{kind}: {first_line(error)}"
            self._end_all()
            return
        self._report(advanced, [seq for seq in advanced if seq.finish_reason], "ok")

    def _end_all(self) -> None:
        self._report([], list(self._open.values()), "failed" if self._failure else "aborted")

    def _report(self, advanced: list[Sequence], ended: list[Sequence], status: Status) -> None:
        endings = {}
        for seq in ended:
            self._loop.retire(self._open.pop(seq.key), status, self._failure)
            reason = seq.finish_reason or status
            endings[seq.key] = Ending(status, reason, seq.num_prompt_tokens, seq.num_cached_tokens, self._failure)
        tokens = [(seq.key, seq.token_ids[-1], seq.num_cached_tokens, seq.finish_reason) for seq in advanced]
        self._emit(Update(tokens, endings, self._load(), self._failure))

    def _load(self) -> Load:
        scheduler = self._loop.scheduler
        return Load(
            len(scheduler.running), len(scheduler.waiting), scheduler.kv.pool.num_used, scheduler.num_preemptions
        )
