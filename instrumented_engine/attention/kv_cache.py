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

    def gather(self, blocks: list[int]) -> Tensor:
        """Those blocks of every layer, end to end in host memory."""
        index = torch.tensor(blocks, device=self.keys[0].device)
        return torch.cat([layer.index_select(0, index).flatten() for layer in (*self.keys, *self.values)]).cpu()

    def empty_payload(self, num_blocks: int) -> Tensor:
        size = num_blocks * sum(layer[0].numel() for layer in (*self.keys, *self.values))
        return torch.empty(size, dtype=self.keys[0].dtype, pin_memory=self.keys[0].is_cuda)

    def scatter(self, blocks: list[int], payload: Tensor) -> None:
        """The reverse of `gather`."""
        layers, device = (*self.keys, *self.values), self.keys[0].device
        index = torch.tensor(blocks, device=device)
        parts = payload.to(device).split([len(blocks) * layer[0].numel() for layer in layers])
        for layer, part in zip(layers, parts, strict=True):
            layer.index_copy_(0, index, part.view(len(blocks), *layer.shape[1:]))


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
