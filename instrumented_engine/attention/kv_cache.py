"""The tensors behind the block pool, and one step's use of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch
from instrumented_engine.attention.interface import Backend, LayerOptions


class LayerShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class KVCache:
    """Per layer, keys and values as (blocks, KV heads, block size, head dim), so that one head reads whole runs."""

    def __init__(
        self, layers: list[LayerShape], num_blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.block_size = block_size
        shapes = [(num_blocks, layer.num_kv_heads, block_size, layer.head_dim) for layer in layers]
        # Zeros, not `empty`: a NaN in masked padding would still spoil the result.
        self.keys = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        self.values = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]


class PagedStep:
    """Stands in for a model's attention during one forward pass over a packed batch."""

    def __init__(self, cache: KVCache, batch: Batch, backend: type[Backend]) -> None:
        self._cache = cache
        self._backend = backend(batch, cache.block_size)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """`query`, `key` and `value` are (tokens, heads, dim)."""
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        self._backend.store(keys, key)
        self._backend.store(values, value)
        return self._backend.attend(query, keys, values, options)
