"""Messages between processes, pickled over a pair of pipes."""

import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any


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


def to_parent() -> Sender:
    """Takes standard output for messages. A library's print would corrupt them, so that goes to standard error."""
    sender = Sender(os.fdopen(os.dup(sys.stdout.fileno()), "wb"))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return sender
