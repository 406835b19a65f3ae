"""Maps sequences to blocks, reusing those whose whole prefix is already cached."""

import hashlib
from array import array

from instrumented_engine.scheduling.block_pool import BlockPool
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.sequence import Sequence


class KVManager:
    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.num_blocks)
        self._limits = limits

    def cached_prefix(self, seq: Sequence) -> list[int]:
        """The blocks `seq` could reuse now. Its last token is always left to run, for the logits."""
        if not self._limits.prefix_caching:
            return []
        blocks = []
        for index in range((len(seq.token_ids) - 1) // self._limits.block_size):
            block = self.pool.find(self._block_hash(seq, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def has_room_for(self, seq: Sequence, cached: list[int]) -> bool:
        """Whether all known tokens fit, not just a first chunk: else a long prompt would thrash."""
        in_use = sum(self.pool.ref_count(block) > 0 for block in cached)
        return self._limits.blocks_for(len(seq.token_ids)) - in_use <= self.pool.num_free

    def adopt(self, seq: Sequence, cached: list[int]) -> None:
        for block in cached:
            self.pool.share(block)
        seq.block_table = array("q", cached)
        seq.num_computed_tokens = len(cached) * self._limits.block_size

    def try_grow(self, seq: Sequence, num_new_tokens: int) -> bool:
        """Give `seq` blocks for its next tokens, or return False and change nothing."""
        end = seq.num_computed_tokens + num_new_tokens
        if end % self._limits.block_size > num_new_tokens:  # Most decodes neither start a block nor fill one.
            return True
        num_needed = self._limits.blocks_for(end) - len(seq.block_table)
        if num_needed > self.pool.num_free:
            return False
        seq.block_table.extend(self.pool.allocate() for _ in range(num_needed))
        if self._limits.prefix_caching:
            # Published before they are written, so that members of one step can share them.
            # That is safe because each layer writes all of a step's KV before reading any.
            size = self._limits.block_size
            for index in range(seq.num_computed_tokens // size, end // size):
                self.pool.publish(seq.block_table[index], self._block_hash(seq, index))
        return True

    def release(self, seq: Sequence) -> None:
        # Tail first: a prefix is useless without its head, so the head is evicted last.
        for block in reversed(seq.block_table):
            self.pool.release(block)
        seq.block_table = array("q")

    def _block_hash(self, seq: Sequence, index: int) -> bytes:
        """Chained, so it stands for the salt and every token up to the block's end."""
        hashes, size = seq.block_hashes, self._limits.block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else hashlib.sha256(ascii(seq.cache_salt).encode()).digest()
            tokens = array("q", seq.token_ids[len(hashes) * size : (len(hashes) + 1) * size])
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[index]
