"""Decode steps captured once and replayed, so that the device does not wait for Python a thousand times a step."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Segment, encode, upload
from instrumented_engine.model.capture import Capture, Work
from instrumented_engine.scheduling.limits import Limits

_SIZES = {
    "cuda": (1, 2, 4, *range(8, 64, 8), *range(64, 513, 16)),
    # Here a padding row is real work, and in a larger step Python's share is small.
    "cpu": (*range(1, 8), *range(8, 17, 2)),
}


def graph_sizes(limits: Limits, device: torch.device) -> list[int]:
    sizes = _SIZES[device.type]
    most = min(limits.max_seqs, limits.token_budget, sizes[-1])
    return [size for size in sizes if size < most] + [most]


class DecodeGraphs:
    """A step is padded to the next captured size, with rows that read and write only `spare_block`."""

    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        capture: Capture,
        limits: Limits,
        spare_block: int,
        device: torch.device,
    ) -> None:
        self._block_size = limits.block_size
        self._device = device
        self._padding = Segment(0, [0], [spare_block])
        self._sizes = graph_sizes(limits, device)
        largest = self._sizes[-1]
        longest_table = min(limits.blocks_for(limits.max_context_tokens), limits.num_blocks)
        words = len(encode([self._padding] * largest, limits.block_size)) + largest * longest_table
        self._inputs = torch.zeros(words, dtype=torch.int64, device=device)
        self._logits = torch.empty_like(forward(Batch.view(self._write([], largest), self._inputs)))
        self._replays: dict[int, Work] = {}
        # Largest first, so that the others fit in the memory that it leaves in the pool.
        for size in reversed(self._sizes):
            self._replays[size] = capture(partial(self._run, forward, Batch.view(self._write([], size), self._inputs)))

    def covers(self, segments: list[Segment]) -> bool:
        return len(segments) <= self._sizes[-1] and all(s.samples and len(s.token_ids) == 1 for s in segments)

    def load(self, segments: list[Segment]) -> Callable[[], Tensor]:
        """Returns the function that runs the step. Its logits last until the next."""
        size = self._sizes[bisect_left(self._sizes, len(segments))]
        self._write(segments, size)

        def replay() -> Tensor:
            self._replays[size]()
            return self._logits[: len(segments)]

        return replay

    def _write(self, segments: list[Segment], size: int) -> list[Segment]:
        padded = segments + [self._padding] * (size - len(segments))
        words = encode(padded, self._block_size)
        self._inputs[: len(words)].copy_(upload(words, self._device))
        return padded

    def _run(self, forward: Callable[[Batch], Tensor], batch: Batch) -> None:
        self._logits[: len(batch.segments)].copy_(forward(batch))
