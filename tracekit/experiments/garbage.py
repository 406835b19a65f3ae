"""A host program with a bad habit: a large heap, and a full collection every so often."""

import gc
import random
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_NODES_PER_RING = 50_000
_MAX_RINGS = 240  # About 1 GB.
_PAUSES_BETWEEN = 2.5


@contextmanager
def collecting(pause_ns: float) -> Iterator[None]:
    """Inside the block, real collections of about `pause_ns` stop every thread."""
    heap = _grow_heap(pause_ns)
    stopping = threading.Event()

    def collect_now_and_then() -> None:
        while not stopping.wait(_PAUSES_BETWEEN * pause_ns / 1e9):
            _ring(1000)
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
    heap: list[Any] = []
    gc.disable()  # Or it would run again and again while the heap is built.
    try:
        while len(heap) < _MAX_RINGS:
            gc.collect()  # The first pass reorders the collector's lists, which slows later ones.
            start_ns = time.perf_counter_ns()
            gc.collect()
            if time.perf_counter_ns() - start_ns >= pause_ns:
                break
            heap += [_ring(_NODES_PER_RING) for _ in range(1 + len(heap) // 3)]
    finally:
        gc.enable()
    return heap


def _ring(num_nodes: int) -> list[Any]:
    """A cycle, which reference counting cannot free, linked in random order like a long-lived heap."""
    nodes: list[list[Any]] = [[None] for _ in range(num_nodes)]
    random.Random(0).shuffle(nodes)
    for index, node in enumerate(nodes):
        node[0] = nodes[index - 1]
    return nodes
