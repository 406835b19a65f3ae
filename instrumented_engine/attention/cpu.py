"""One call of the C kernel for a whole mixed batch, with no gathering."""

import numpy as np
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Extents, Ints, Shape
from instrumented_engine.attention.interface import Backend, LayerOptions, dense_by_token
from instrumented_engine.attention.kv_cache import KVCache
from instrumented_engine.cpu_kernels.build import kernels

# From attention.c.
DIM_MULTIPLE, MAX_DIM = 4, 512
_NO_WINDOW = 2**30


class CpuAttention(Backend):
    name = "c"
    can_replay = True

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        super().__init__(batch, cache)
        tables = (batch.tokens.positions, batch.table_starts, batch.block_tables)
        self._tables = [table.data_ptr() for table in tables]

    @classmethod
    def lay_out(cls, extents: Extents, shape: Shape, cache: KVCache) -> Ints:
        """Each segment's first row, and then the number of rows, repeated. A row of padding is a segment to itself."""
        starts = np.full(shape.tokens + 1, shape.tokens)
        in_use = np.concatenate([extents.first_rows, np.arange(extents.new_tokens.sum(), shape.tokens)])
        starts[: len(in_use)] = in_use
        return starts

    def store(self, keys: Tensor, values: Tensor, key: Tensor, value: Tensor) -> None:
        for cache, new in ((keys, key), (values, value)):
            new = dense_by_token(new, cache.dtype)
            kernels(cache.dtype).scatter(
                cache.data_ptr(), new.data_ptr(), *self._tables, self.cache.block_size, new.stride(0), *new.shape
            )

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        query = dense_by_token(query, keys.dtype)
        _, heads, dim = query.shape
        output = query.new_empty(query.shape)
        kernels(keys.dtype).paged_attention(
            *(output.data_ptr(), query.data_ptr(), keys.data_ptr(), values.data_ptr()),
            *(query.stride(0), heads, keys.shape[1], dim, self.cache.block_size),
            *(min(options.window or _NO_WINDOW, _NO_WINDOW), options.scale, options.softcap or 0.0),
            *self._tables,
            *(self.batch.layout.data_ptr(), len(query)),
        )
        return output
