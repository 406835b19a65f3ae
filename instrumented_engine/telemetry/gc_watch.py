"""Records garbage collections, which hold the GIL and so hold up the engine whichever thread runs them."""

import gc

from instrumented_engine.clock import now_ns
from instrumented_engine.records import Pause, Recorder

# Young-generation passes are shorter than this and come many times a step.
_MIN_PAUSE_NS = 200_000


class GcWatch:
    def __init__(self, record: Recorder) -> None:
        self._record = record
        self._start_ns: int | None = None
        gc.callbacks.append(self._on_collection)

    def close(self) -> None:
        gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _: dict[str, int]) -> None:
        time_ns = now_ns()
        if phase == "start":
            self._start_ns = time_ns
        elif self._start_ns is not None and time_ns - self._start_ns >= _MIN_PAUSE_NS:
            self._record(Pause(self._start_ns, time_ns, "gc"))
