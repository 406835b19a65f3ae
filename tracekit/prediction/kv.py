"""Stand-ins for the engine's KV manager, for replays that need less than all of it."""

from array import array
from collections.abc import Callable

from instrumented_engine.scheduling.kv_manager import KVManager
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.sequence import Sequence

HitsOf = Callable[[Sequence], int]
"""The tokens that the cache supplied to a request in the recording."""


class Admitting(KVManager):
    """Some engines start a prompt as soon as its first chunk fits, and may then have to preempt it."""

    def __init__(self, limits: Limits, *, by_chunk: bool) -> None:
        super().__init__(limits)
        self._by_chunk = by_chunk and limits.chunked_prefill

    def has_room_for(self, seq: Sequence, cached: list[int]) -> bool:
        chunk_blocks = len(cached) + self._limits.blocks_for(self._limits.token_budget)
        return super().has_room_for(seq, self._shared(cached)) or (
            self._by_chunk and chunk_blocks <= self.pool.num_free
        )

    def _shared(self, cached: list[int]) -> list[int]:
        return cached


class HeldHits(Admitting):
    """Each request keeps its recorded cache hits, in blocks of its own."""

    def __init__(self, limits: Limits, hits_of: HitsOf, *, by_chunk: bool = False) -> None:
        super().__init__(limits, by_chunk=by_chunk)
        self._hits_of = hits_of

    def cached_prefix(self, seq: Sequence) -> list[int]:
        return [-1] * (self._hits_of(seq) // self._limits.block_size)

    def _shared(self, cached: list[int]) -> list[int]:
        return []

    def adopt(self, seq: Sequence, cached: list[int]) -> None:
        seq.block_table = array("q", (self.pool.allocate() for _ in cached))
        seq.num_computed_tokens = len(cached) * self._limits.block_size


class PoolMayFill(Exception):
    pass


class RoomyPool(HeldHits):
    """Hands out no blocks. It only checks that all who run could grow to their ends at once, and else gives up."""

    def __init__(self, limits: Limits, hits_of: HitsOf, num_blocks: int) -> None:
        super().__init__(limits, hits_of)
        self._spare_blocks = num_blocks

    def has_room_for(self, seq: Sequence, cached: list[int]) -> bool:
        if self._most_blocks(seq) > self._spare_blocks:
            raise PoolMayFill
        return True

    def adopt(self, seq: Sequence, cached: list[int]) -> None:
        self._spare_blocks -= self._most_blocks(seq)
        seq.block_table = array("q", [0])  # The scheduler takes an empty table to mean that it is not running.
        seq.num_computed_tokens = len(cached) * self._limits.block_size

    def try_grow(self, seq: Sequence, num_new_tokens: int) -> bool:
        return True

    def release(self, seq: Sequence) -> None:
        self._spare_blocks += self._most_blocks(seq)

    def _most_blocks(self, seq: Sequence) -> int:
        return self._limits.blocks_for(seq.num_prompt_tokens + seq.params.max_tokens)
