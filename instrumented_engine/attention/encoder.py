"""Turns a step's members into one buffer for the device. The work follows its tokens, not their contexts."""

import numpy as np
import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Extents, Ints, Members, Shape, Tokens, upload
from instrumented_engine.attention.block_tables import BlockTables
from instrumented_engine.attention.interface import Backend
from instrumented_engine.attention.kv_cache import KVCache


class BatchEncoder:
    def __init__(self, cache: KVCache, backend: type[Backend], max_seqs: int, longest_table: int) -> None:
        self.cache = cache
        self.backend = backend
        self._tables = BlockTables(max_seqs, longest_table, cache.spare_block, cache.device)

    def build(self, members: Members, shape: Shape | None = None) -> Batch:
        shape = shape or members.shape()
        return self.view(members, shape, upload(self.encode(members, shape), self.cache.device))

    def encode(self, members: Members, shape: Shape) -> Tensor:
        """In host memory, padded to `shape`, which alone decides its length. Also sends any new blocks."""
        num_tokens, contexts = len(members.token_ids), _ints(members.context_tokens)
        words = np.zeros(3 * shape.tokens + shape.sampled, np.int64)
        token_ids, positions, table_starts = words[: 3 * shape.tokens].reshape(3, -1)
        token_ids[:num_tokens] = _ints(members.token_ids)
        table_starts[num_tokens:] = self._tables.padding_start
        rows = np.arange(num_tokens)
        if num_tokens == len(contexts):  # Most steps only decode, and then a row is a segment.
            extents, last_rows = Extents(rows, np.ones_like(rows), contexts + 1), rows
            positions[:num_tokens] = contexts
            table_starts[:num_tokens] = self._tables.update(members.block_tables, contexts // self.cache.block_size)
        else:
            lengths = _ints(members.new_tokens)
            last_rows = lengths.cumsum() - 1
            extents = Extents(last_rows + 1 - lengths, lengths, contexts + lengths)
            positions[:num_tokens] = rows + (contexts - extents.first_rows).repeat(lengths)
            last_blocks = (extents.kv_tokens - 1) // self.cache.block_size
            table_starts[:num_tokens] = self._tables.update(members.block_tables, last_blocks).repeat(lengths)
        sampled_rows = last_rows if all(members.samples) else last_rows[members.samples]
        words[3 * shape.tokens :][: len(sampled_rows)] = sampled_rows
        return torch.from_numpy(np.concatenate([words, self.backend.lay_out(extents, shape, self.cache)]))

    def view(self, members: Members, shape: Shape, words: Tensor) -> Batch:
        """`words` is on the device, and holds `encode` of these members or of any others in this shape."""
        sizes = [shape.tokens] * 3 + [shape.sampled]
        ids, positions, table_starts, sampled_rows, layout = words.split([*sizes, len(words) - sum(sizes)])
        return Batch(members, shape, Tokens(ids, positions, sampled_rows), table_starts, layout, self._tables.blocks)

    def attention(self, batch: Batch) -> Backend:
        return self.backend(batch, self.cache)


def _ints(numbers: list[int]) -> Ints:
    return np.fromiter(numbers, np.int64, len(numbers))
