"""The engine thread: between steps it takes in new requests and aborts, and hands out tokens."""

import threading
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import NamedTuple

from instrumented_engine.errors import EngineError, first_line
from instrumented_engine.loop import EngineLoop
from instrumented_engine.records import Status
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.stream import Channel, Ending


class _Submit(NamedTuple):
    seq: Sequence
    channel: Channel


class _Abort(NamedTuple):
    seq: Sequence


class Worker:
    def __init__(self, loop: EngineLoop, context: AbstractContextManager[None]) -> None:
        """`context` is entered on the engine thread, for as long as it runs."""
        self._loop = loop
        self._context = context
        self._inbox: SimpleQueue[_Submit | _Abort | None] = SimpleQueue()
        self._channels: dict[Sequence, Channel] = {}
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, seq: Sequence, channel: Channel) -> None:
        self._inbox.put(_Submit(seq, channel))

    def abort(self, seq: Sequence) -> None:
        self._inbox.put(_Abort(seq))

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
                    self._end_all("failed")
                elif self._loop.has_work:
                    self._step()
        self._end_all("failed" if self._failure else "aborted")

    def _read_inbox(self) -> bool:
        """Apply every message, waiting for one if idle. Returns False when told to stop."""
        must_wait = not self._loop.has_work
        while must_wait or not self._inbox.empty():
            must_wait = False
            match self._inbox.get():
                case None:
                    return False
                case _Submit(seq, channel):
                    self._channels[seq] = channel
                    self._loop.scheduler.add(seq)
                case _Abort(seq) if seq in self._channels:
                    self._end(seq, "aborted")
        return True

    def _step(self) -> None:
        try:
            advanced = self._loop.step()
        except Exception as error:
            # The failed step's blocks were published but not written, so nothing more can be served.
            kind = "" if isinstance(error, EngineError) else f" on {type(error).__name__}"
            self._failure = f"the engine stopped{kind}: {first_line(error)}"
            self._end_all("failed")
            return
        for seq in advanced:
            self._channels[seq].put(seq.token_ids[-1])
            if seq.finish_reason:
                self._end(seq, "ok")

    def _end(self, seq: Sequence, status: Status) -> None:
        self._loop.retire(seq, status, self._failure)
        reason = seq.finish_reason or status
        ending = Ending(status, reason, seq.num_prompt_tokens, seq.num_cached_tokens, self._failure)
        self._channels.pop(seq).put(ending)

    def _end_all(self, status: Status) -> None:
        for seq in list(self._channels):
            self._end(seq, status)
