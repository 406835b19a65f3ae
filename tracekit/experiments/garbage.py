"""A host program with a bad habit: a large heap, and a full collection every so often."""

import gc
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_NUM_RECORDS = 500_000
_MAX_INDEXES = 200  # About 1 GB.
_PAUSES_BETWEEN = 2.5


@contextmanager
def collecting(pause_ns: float) -> Iterator[None]:
    """Inside the block, real collections of about `pause_ns` stop every thread."""
    heap = _grow_heap(pause_ns)
    stopping = threading.Event()

    def collect_now_and_then() -> None:
        while not stopping.wait(_PAUSES_BETWEEN * pause_ns / 1e9):
            _leave_a_cycle()
            gc.collect()

    collector = threading.Thread(target=collect_now_and_then, name="collector", daemon=True)
    collector.start()
    try:
        yield
    finally:
        stopping.set()
        collector.join()
        heap.clear()
        gc.collect()


def _grow_heap(pause_ns: float) -> list[Any]:
    """Records, and ever more indexes over them: a collection follows every reference."""
    records: list[Any] = [[number] for number in range(_NUM_RECORDS)]
    random.Random(0).shuffle(records)
    heap = [records]
    while len(heap) < _MAX_INDEXES and _collection_ns() < pause_ns:
        heap += [records.copy() for _ in range(1 + len(heap) // 3)]
    return heap


def _collection_ns() -> int:
    gc.collect()  # A first pass reorders the collector's lists, which changes the pace of the next.
    start_ns = time.perf_counter_ns()
    gc.collect()
    return time.perf_counter_ns() - start_ns


def _leave_a_cycle() -> None:
    cycle: list[Any] = []
    cycle.append(cycle)
