"""Reference-counted KV blocks. A free block keeps its contents until it is handed out again."""

from collections import OrderedDict


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self._ref_counts = [0] * num_blocks
        # In eviction order. An OrderedDict lets a cache hit take one from the middle in O(1).
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))
        self._block_of_hash: dict[bytes, int] = {}
        self._hash_of_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_used(self) -> int:
        return len(self._ref_counts) - len(self._free)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of_hash.get(block_hash)

    def allocate(self) -> int:
        """Take the least recently used free block, evicting whatever it cached."""
        block, _ = self._free.popitem(last=False)
        self._unpublish(block)
        self._ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        self._free.pop(block, None)
        self._ref_counts[block] += 1

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full block for reuse. It replaces an older copy, which would be evicted sooner."""
        older = self._block_of_hash.get(block_hash)
        if older is not None:
            self._unpublish(older)
            if older in self._free:
                self._free.move_to_end(older, last=False)
        self._block_of_hash[block_hash] = block
        self._hash_of_block[block] = block_hash

    def release(self, block: int) -> None:
        assert self._ref_counts[block] > 0, f"block {block} freed twice"
        self._ref_counts[block] -= 1
        if self._ref_counts[block] == 0:
            self._free[block] = None
            # A block that nobody can reuse goes before any that somebody might.
            self._free.move_to_end(block, last=block in self._hash_of_block)

    def _unpublish(self, block: int) -> None:
        if block in self._hash_of_block:
            del self._block_of_hash[self._hash_of_block.pop(block)]
