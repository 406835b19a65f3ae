"""One call of the C kernel for a whole mixed batch, with no gathering and no padding."""

import torch
from torch import Tensor

from instrumented_engine.attention.batch import Batch
from instrumented_engine.attention.interface import Backend, LayerOptions
from instrumented_engine.cpu_kernels.build import kernels, library

# From attention.c.
_DIM_MULTIPLE, _MAX_DIM = 4, 512
_NO_WINDOW = 2**30


class CpuAttention(Backend):
    name = "c"
    can_replay = True

    def __init__(self, batch: Batch, block_size: int) -> None:
        super().__init__(batch, block_size)
        tables = (batch.query_starts, batch.kv_tokens, batch.table_starts, batch.block_tables)
        self._layout = (*(table.data_ptr() for table in tables), len(batch.segments))
        self._slots = (batch.slots.data_ptr(), len(batch.slots), block_size)

    @staticmethod
    def supports(head_dim: int, dtype: torch.dtype) -> bool:
        return head_dim % _DIM_MULTIPLE == 0 and head_dim <= _MAX_DIM and library(dtype) is not None

    def store(self, cache: Tensor, new: Tensor) -> None:
        new = _dense_by_token(new, cache.dtype)
        _, heads, dim = new.shape
        kernels(cache.dtype).scatter(cache.data_ptr(), new.data_ptr(), *self._slots, new.stride(0), heads, dim)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        query = _dense_by_token(query, keys.dtype)
        _, heads, dim = query.shape
        output = query.new_empty(query.shape)
        kernels(keys.dtype).paged_attention(
            *(output.data_ptr(), query.data_ptr(), keys.data_ptr(), values.data_ptr()),
            *(query.stride(0), heads, keys.shape[1], dim, self.block_size),
            *(min(options.window or _NO_WINDOW, _NO_WINDOW), options.scale, options.softcap or 0.0),
            *self._layout,
        )
        return output


def _dense_by_token(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Tokens may lie apart, as in a slice of a wider projection; a token's heads may not."""
    is_dense = tensor.dtype == dtype and tensor.stride()[1:] == (tensor.shape[2], 1)
    return tensor if is_dense else tensor.to(dtype).contiguous()
