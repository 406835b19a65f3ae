"""What the HTTP process and the engine's process say to each other, pickled over a pair of pipes."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

from instrumented_engine.config import EngineConfig, SamplingParams, TraceConfig
from instrumented_engine.records import Arrival
from instrumented_engine.scheduling.limits import Limits


class Start(NamedTuple):
    model: str
    load_options: dict[str, Any]
    config: EngineConfig
    trace: TraceConfig | None
    clock_anchor_ns: int


class Ready(NamedTuple):
    limits: Limits
    vocab_size: int
    resource: dict[str, Any]


class Submit(NamedTuple):
    arrival: Arrival
    params: SamplingParams


class Refuse(NamedTuple):
    arrival: Arrival
    reason: str


class Sender:
    """Writes on a thread of its own, so that a busy reader holds up neither the engine nor the event loop."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._queue: SimpleQueue[object] = SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, args=[pipe], daemon=True)
        self._thread.start()

    def send(self, message: object) -> None:
        self._queue.put(message)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _write_all(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:  # A dead reader shows as the end of the other pipe.
            while (message := self._queue.get()) is not None:
                pipe.write(pickle.dumps(message))
                pipe.flush()


def receive(pipe: IO[bytes]) -> Iterator[Any]:
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(pipe)
