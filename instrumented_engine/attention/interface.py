"""What every attention backend is given and must return."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Extents, Ints, Shape
from instrumented_engine.attention.kv_cache import KVCache


class LayerOptions(NamedTuple):
    scale: float
    window: int | None = None
    """A query sees this many positions, its own included."""
    softcap: float | None = None


class Backend(ABC):
    """Stands in for a model's attention during one forward pass over a packed batch.

    A layer's keys, and its values, are (blocks, KV heads, block size, dim). Every other tensor is (tokens, heads, dim).
    """

    name: ClassVar[str]
    can_replay: ClassVar[bool] = False
    """Whether it reads the batch's tensors and never its members, so that a captured step can run on new contents."""

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self.batch = batch
        self.cache = cache

    @classmethod
    def lay_out(cls, extents: Extents, shape: Shape, cache: KVCache) -> Ints:
        """Whatever else its kernels need to be told, worked out on the host once a step."""
        return np.empty(0, np.int64)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        """All of the step's keys and values are stored before any is read, since its members may share blocks."""
        keys, values = self.cache.keys[layer], self.cache.values[layer]
        self.store(keys, values, key, value)
        return self.attend(query, keys, values, options)

    def store(self, keys: Tensor, values: Tensor, key: Tensor, value: Tensor) -> None:
        keys.transpose(1, 2).index_put_(self._blocks_and_offsets, key)
        values.transpose(1, 2).index_put_(self._blocks_and_offsets, value)

    @cached_property
    def _blocks_and_offsets(self) -> tuple[Tensor, Tensor]:
        batch, block_size = self.batch, self.cache.block_size
        positions = batch.tokens.positions
        return batch.block_tables[batch.table_starts + positions // block_size], positions % block_size

    @abstractmethod
    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor: ...


def dense_by_token(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As the kernels take it. Tokens may lie apart, as in a slice of a wider projection; a token's heads may not."""
    is_dense = tensor.dtype == dtype and tensor.stride()[1:] == (tensor.shape[2], 1)
    return tensor if is_dense else tensor.to(dtype).contiguous()
