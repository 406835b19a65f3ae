"""Launches the Triton kernels: one to store, one each for singles and for chunks, and one to merge."""

import functools
from typing import Any, ClassVar

import torch
import triton
from torch import Tensor

from instrumented_engine.attention.batch import Batch, Extents, Ints, Shape
from instrumented_engine.attention.interface import Backend, LayerOptions, dense_by_token
from instrumented_engine.attention.kv_cache import KVCache
from instrumented_engine.attention.tiles import MIN_TILE_SIDE, PIECE_WORDS, Cut, Tiling, choose_tiling
from instrumented_engine.attention.triton_kernels import attend_piece, merge_splits, store_kv

_KEY_TILE_BYTES = 16_384
_MERGED_AT_ONCE = 4096
_FUSED_MULTIPLY_ADD = {"enable_fp_fusion": True}  # Triton 3.10 turns it off unless asked.


class TritonAttention(Backend):
    name = "triton"
    can_replay = True
    multiprocessors_without_gpu: ClassVar[int] = 2
    """Triton's interpreter runs its programs one by one, the idle ones too."""

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        super().__init__(batch, cache)
        self._tiling = self._choose_tiling(cache)
        self._tables = batch.tokens.positions, batch.table_starts, batch.block_tables
        parts = batch.layout.split(self._tiling.sizes(batch.shape))
        self._splits, self._pieces = parts[:2], parts[2:]

    @classmethod
    def lay_out(cls, extents: Extents, shape: Shape, cache: KVCache) -> Ints:
        return cls._choose_tiling(cache).lay_out(extents, shape)

    @classmethod
    def _choose_tiling(cls, cache: KVCache) -> Tiling:
        multiprocessors = _count_multiprocessors(cache.device) or cls.multiprocessors_without_gpu
        return choose_tiling(cache.shapes, cache.dtype.itemsize, multiprocessors)

    def store(self, keys: Tensor, values: Tensor, key: Tensor, value: Tensor) -> None:
        key, value = dense_by_token(key, keys.dtype), dense_by_token(value, keys.dtype)
        num_tokens, kv_heads, dim = key.shape
        store_kv[num_tokens,](
            *(keys, values, key, value, key.stride(0), value.stride(0), *self._tables),
            kv_heads=kv_heads,
            padded_heads=triton.next_power_of_2(kv_heads),
            dim=dim,
            padded_dim=triton.next_power_of_2(dim),
            block_size=self.cache.block_size,
            **_FUSED_MULTIPLY_ADD,
        )

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        query = dense_by_token(query, keys.dtype)
        (num_tokens, heads, dim), kv_heads = query.shape, keys.shape[1]
        group, padded_dim = heads // kv_heads, max(triton.next_power_of_2(dim), MIN_TILE_SIDE)
        constants = {"kv_heads": kv_heads, "group": group, "dim": dim, "padded_dim": padded_dim, **_FUSED_MULTIPLY_ADD}
        output = query.new_empty(query.shape)
        partials = query.new_empty((self._tiling.num_partials(self.batch.shape), heads, dim), dtype=torch.float32)
        results = output, partials, partials.new_empty(partials.shape[:2]), *self._splits
        for cut, pieces in zip(self._tiling, self._pieces, strict=True):
            if len(pieces):
                attend_piece[len(pieces) // PIECE_WORDS * kv_heads,](
                    *(*results, pieces, query, query.stride(0), keys, values, *self._tables, float(options.scale)),
                    window=options.window or 0,
                    softcap=float(options.softcap or 0),
                    block_size=self.cache.block_size,
                    **constants,
                    **_tile_options(cut, group, padded_dim, query.dtype, bool(options.softcap)),
                )
        padded_group = triton.next_power_of_2(group)
        tile_splits = min(max(_MERGED_AT_ONCE // (padded_group * padded_dim), 1), 16)
        merge_splits[num_tokens, kv_heads](*results, padded_group=padded_group, tile_splits=tile_splits, **constants)
        return output


@functools.cache
def _tile_options(cut: Cut, group: int, padded_dim: int, dtype: torch.dtype, has_softcap: bool) -> dict[str, Any]:
    """Sized so that nothing spills from registers, and shared memory suffices on the smallest GPUs of sm_80 and on."""
    tile_rows = max(triton.next_power_of_2(cut.tile_tokens * group), MIN_TILE_SIDE)
    is_fp32, is_tall = dtype == torch.float32, tile_rows > 64
    most_keys = MIN_TILE_SIDE if is_fp32 else 32 if is_tall and has_softcap else 64
    return {
        "tile_rows": tile_rows,
        "tile_keys": min(_KEY_TILE_BYTES // (padded_dim * dtype.itemsize), most_keys),
        # Triton's interpreter multiplies bf16 wrongly, and says nothing.
        "multiply_in_fp32": is_fp32 or (dtype == torch.bfloat16 and triton.knobs.runtime.interpret),
        "num_warps": 8 if is_fp32 or is_tall else 4,
        "num_stages": 3,
        # Left to itself, the assembler spills to fit a round number of programs on a multiprocessor.
        "maxnreg": 128 if is_fp32 else None,
    }


@functools.cache
def _count_multiprocessors(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else None
