"""The tensors behind the block pool."""

from typing import NamedTuple

import torch
from torch import Tensor


class LayerShape(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class KVCache:
    """Per layer, keys and values as (blocks, KV heads, block size, head dim), so that one head reads whole runs."""

    def __init__(
        self, layers: list[LayerShape], num_blocks: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.shapes, self.block_size, self.dtype, self.device = frozenset(layers), block_size, dtype, device
        self.spare_block = num_blocks
        """One more than the scheduler knows of, for padding and warming up."""
        shapes = [(num_blocks + 1, layer.num_kv_heads, block_size, layer.head_dim) for layer in layers]
        # Zeros, not `empty`: a NaN in masked padding would still spoil the result.
        self.keys = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        self.values = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]

    def clear(self) -> None:
        for layer in (*self.keys, *self.values):
            layer.zero_()

    def gather(self, blocks: list[int]) -> Tensor:
        """Those blocks of every layer, end to end in host memory."""
        index = torch.tensor(blocks, device=self.device)
        return torch.cat([layer.index_select(0, index).flatten() for layer in (*self.keys, *self.values)]).cpu()

    def empty_payload(self, num_blocks: int) -> Tensor:
        size = num_blocks * sum(layer[0].numel() for layer in (*self.keys, *self.values))
        return torch.empty(size, dtype=self.dtype, pin_memory=self.keys[0].is_cuda)

    def scatter(self, blocks: list[int], payload: Tensor) -> None:
        """The reverse of `gather`."""
        layers, index = (*self.keys, *self.values), torch.tensor(blocks, device=self.device)
        parts = payload.to(self.device).split([len(blocks) * layer[0].numel() for layer in layers])
        for layer, part in zip(layers, parts, strict=True):
            layer.index_copy_(0, index, part.view(len(blocks), *layer.shape[1:]))
