"""The tensors behind the block pool, and one step's use of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from instrumented_engine.attention.interface import Backend, LayerOptions, Segment


class LayerShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class KVCache:
    """Per layer, keys and values as (blocks, block size, KV heads, head dim)."""

    def __init__(
        self, layers: list[LayerShape], num_blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.block_size = block_size
        self.device = device
        shapes = [(num_blocks, block_size, layer.num_kv_heads, layer.head_dim) for layer in layers]
        # Zeros, not `empty`: a NaN in masked padding would still spoil the result.
        self.keys = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        self.values = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]


class PagedStep:
    """Stands in for a model's attention during one forward pass over a packed batch."""

    def __init__(self, cache: KVCache, segments: list[Segment], backend: type[Backend]) -> None:
        size = cache.block_size
        slots = [
            segment.block_table[position // size] * size + position % size
            for segment in segments
            for position in range(segment.context_tokens, segment.kv_tokens)
        ]
        self._cache = cache
        self._slots = torch.tensor(slots, device=cache.device)
        self._backend = backend(segments, size, cache.device)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """`query`, `key` and `value` are (tokens, heads, dim)."""
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        keys.flatten(0, 1).index_copy_(0, self._slots, key)
        values.flatten(0, 1).index_copy_(0, self._slots, value)
        return self._backend(query, keys, values, options)
