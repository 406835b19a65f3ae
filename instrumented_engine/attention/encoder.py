"""Turns a step's members into one buffer for the device. The work follows its tokens, not their contexts."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Extents, Ints, Members, Shape, Tokens, upload
from instrumented_engine.attention.block_tables import BlockTables
from instrumented_engine.attention.interface import Backend
from instrumented_engine.attention.kv_cache import KVCache

# Any division of a decode's keys gives the right result, but the best one drifts as the contexts grow.
_MOST_STEADY_STEPS = 32


class _Decodes(NamedTuple):
    """The last step, if every member decoded. The next is often the same but for its tokens and positions."""

    shape: Shape
    block_tables: Sequence[Sequence[int]]
    words: Ints
    as_tensor: Tensor


class BatchEncoder:
    def __init__(self, cache: KVCache, backend: type[Backend], max_seqs: int, longest_table: int) -> None:
        self.cache = cache
        self.backend = backend
        self._tables = BlockTables(max_seqs, longest_table, cache.spare_block, cache.device)
        self._last: _Decodes | None = None
        self._steady_steps = 0

    def build(self, members: Members, shape: Shape | None = None) -> Batch:
        shape = shape or members.shape()
        return self.view(members, shape, upload(self.encode(members, shape).clone(), self.cache.device))

    def encode(self, members: Members, shape: Shape) -> Tensor:
        """In host memory until the next call, padded to `shape`, which alone decides its length. Sends new blocks."""
        last, num_tokens = self._last, len(members.token_ids)
        all_decode = num_tokens == len(members.samples) and all(members.samples)
        is_steady = all_decode and self._steady_steps < _MOST_STEADY_STEPS
        if last and is_steady and last.shape == shape and last.block_tables == members.block_tables:
            self._steady_steps += 1
            _write(last.words, 0, members.token_ids)
            _write(last.words, shape.tokens, members.context_tokens)
            positions = last.words[shape.tokens : shape.tokens + num_tokens]
            self._tables.extend(members.block_tables, positions // self.cache.block_size)
            return last.as_tensor
        words = self._encode_afresh(members, shape)
        as_tensor = torch.from_numpy(words)
        self._last = _Decodes(shape, members.block_tables, words, as_tensor) if all_decode else None
        self._steady_steps = 0
        return as_tensor

    def _encode_afresh(self, members: Members, shape: Shape) -> Ints:
        num_tokens, contexts, lengths = len(members.token_ids), _ints(members.context_tokens), _ints(members.new_tokens)
        words = np.zeros(3 * shape.tokens + shape.sampled, np.int64)
        _write(words, 0, members.token_ids)
        _, positions, table_starts = words[: 3 * shape.tokens].reshape(3, -1)
        ends = lengths.cumsum()
        extents = Extents(ends - lengths, lengths, contexts + lengths)
        positions[:num_tokens] = np.arange(num_tokens) + (extents.kv_tokens - ends).repeat(lengths)
        starts = self._tables.place(members.block_tables)
        self._tables.extend(members.block_tables, (extents.kv_tokens - 1) // self.cache.block_size)
        table_starts[:num_tokens], table_starts[num_tokens:] = starts.repeat(lengths), self._tables.padding_start
        sampled_ends = ends if all(members.samples) else ends[members.samples]
        words[3 * shape.tokens :][: len(sampled_ends)] = sampled_ends - 1
        return np.concatenate([words, self.backend.lay_out(extents, shape, self.cache)])

    def view(self, members: Members, shape: Shape, words: Tensor) -> Batch:
        """`words` is on the device, and holds `encode` of these members or of any others in this shape."""
        sizes = [shape.tokens] * 3 + [shape.sampled]
        ids, positions, table_starts, sampled_rows, layout = words.split([*sizes, len(words) - sum(sizes)])
        return Batch(members, shape, Tokens(ids, positions, sampled_rows), table_starts, layout, self._tables.blocks)

    def attention(self, batch: Batch) -> Backend:
        return self.backend(batch, self.cache)


def _write(words: Ints, start: int, numbers: list[int]) -> None:
    """A few times as fast as NumPy's own reading of a list."""
    struct.pack_into(f"{len(numbers)}q", words.data, start * words.itemsize, *numbers)


def _ints(numbers: list[int]) -> Ints:
    words = np.empty(len(numbers), np.int64)
    _write(words, 0, numbers)
    return words
