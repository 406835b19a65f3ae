# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads a kernel's annotations as instructions, so only its compile-time constants have them.
"""Paged attention on CUDA: one kernel for any mix of prompt chunks and decodes.

A program takes one tile: some (new token, query head) pairs of one sequence and one KV head, so that
grouped heads share each read of a key. With few tiles, several programs divide a tile's keys.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from instrumented_engine.attention.batch import Batch
from instrumented_engine.attention.interface import Backend, LayerOptions

_MIN_TILE_SIDE = 16  # The least that a tensor core multiplies.
_PROMPT_TILE_ROWS = 64
_KEY_TILE_BYTES = 16_384
_BUSY_PROGRAMS = 256  # About two for each multiprocessor of a large GPU.
_MAX_SPLITS = 16
_MAX_DIM = 256

# These change from step to step, and specialising on them would compile while serving.
_VARYING = ["query_starts", "kv_tokens", "table_starts", "block_tables", "num_segments", "num_tokens"]


@triton.jit(do_not_specialize=_VARYING)
def paged_attention(
    output,
    log_totals,
    query,
    keys,
    values,
    query_starts,
    kv_tokens,
    table_starts,
    block_tables,
    num_segments,
    num_tokens,
    scale,
    window: tl.constexpr,
    softcap: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    padded_dim: tl.constexpr,
    block_size: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    is_split: tl.constexpr,
    multiply_in_fp32: tl.constexpr,
):
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)

    # Segment s owns the tiles from (its first row // tile_rows + s) on. That wastes at most one tile
    # a segment, and needs no table of tiles.
    segment = tl.zeros((), tl.int32)
    beyond = num_segments
    while beyond - segment > 1:
        middle = (segment + beyond) // 2
        starts_by_here = tl.load(query_starts + middle) * group // tile_rows + middle <= tile
        segment = tl.where(starts_by_here, middle, segment)
        beyond = tl.where(starts_by_here, beyond, middle)
    first_token = tl.load(query_starts + segment)
    new_tokens = (tl.load(query_starts + segment + 1) - first_token).to(tl.int32)
    first_row = ((tile - first_token * group // tile_rows - segment) * tile_rows).to(tl.int32)
    if first_row >= new_tokens * group:
        return

    context_tokens = tl.load(kv_tokens + segment).to(tl.int32) - new_tokens
    block_table = block_tables + tl.load(table_starts + segment)
    rows = first_row + tl.arange(0, tile_rows)
    positions = context_tokens + rows // group
    dims = tl.arange(0, padded_dim)
    is_row, is_dim = rows < new_tokens * group, dims < dim
    heads = ((first_token + rows // group) * kv_heads + kv_head) * group + rows % group
    queries = tl.load(query + heads[:, None] * dim + dims[None, :], mask=is_row[:, None] & is_dim[None, :], other=0.0)

    start = tl.zeros((), tl.int32)
    if window > 0:
        start = tl.maximum(context_tokens + first_row // group - window + 1, 0)
    end = context_tokens + tl.minimum((first_row + tile_rows - 1) // group + 1, new_tokens)
    if is_split:
        share = tl.cdiv(tl.cdiv(end - start, tile_keys), tl.num_programs(2)) * tile_keys
        start += split * share
        end = tl.minimum(start + share, end)

    best = tl.full((tile_rows,), -1e30, tl.float32)
    total = tl.zeros((tile_rows,), tl.float32)
    mixed = tl.zeros((tile_rows, padded_dim), tl.float32)
    for first_key in range(start, end, tile_keys):
        key_positions = first_key + tl.arange(0, tile_keys)
        is_key = key_positions < end
        blocks = tl.load(block_table + key_positions // block_size, mask=is_key, other=0)
        slots = (blocks * kv_heads + kv_head) * block_size + key_positions % block_size
        places = slots[:, None] * dim + dims[None, :]
        own_keys = tl.load(keys + places, mask=is_key[:, None] & is_dim[None, :], other=0.0)
        own_values = tl.load(values + places, mask=is_key[:, None] & is_dim[None, :], other=0.0)

        scores = _multiply(queries, tl.trans(own_keys), multiply_in_fp32) * scale
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        distances = positions[:, None] - key_positions[None, :]
        is_seen = is_key[None, :] & (distances >= 0)
        if window > 0:
            is_seen = is_seen & (distances < window)
        scores = tl.where(is_seen, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        fade = tl.exp(best - new_best)
        weights = tl.exp(scores - new_best[:, None])
        total = total * fade + tl.sum(weights, 1)
        mixed = mixed * fade[:, None] + _multiply(weights.to(own_values.dtype), own_values, multiply_in_fp32)
        best = new_best

    # A split that saw no key gives zeros, with a weight of nothing.
    total = tl.maximum(total, 1e-30)
    if is_split:
        heads += split * num_tokens * kv_heads * group
        tl.store(log_totals + heads, best + tl.log(total), mask=is_row)
    result = (mixed / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + heads[:, None] * dim + dims[None, :], result, mask=is_row[:, None] & is_dim[None, :])


@triton.jit
def _multiply(left, right, in_fp32: tl.constexpr):
    if in_fp32:
        product = tl.dot(left.to(tl.float32), right.to(tl.float32), input_precision="ieee")
    else:
        product = tl.dot(left, right)
    return product


class TritonAttention(Backend):
    name = "triton"
    can_replay = True

    def __init__(self, batch: Batch, block_size: int) -> None:
        super().__init__(batch, block_size)
        self._only_decodes = len(batch.slots) == len(batch.segments)

    @staticmethod
    def supports(head_dim: int) -> bool:
        return head_dim <= _MAX_DIM

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        batch, query = self.batch, query.to(keys.dtype).contiguous()
        (num_tokens, heads, _), kv_heads = query.shape, keys.shape[1]
        constants = self._constants(query, kv_heads)
        num_tiles = num_tokens * heads // kv_heads // constants["tile_rows"] + len(batch.segments)
        splits = min(max(_BUSY_PROGRAMS // (num_tokens * kv_heads), 1), _MAX_SPLITS) if self._only_decodes else 1
        is_split = splits > 1
        output = query.new_empty((splits, *query.shape), dtype=torch.float32 if is_split else query.dtype)
        log_totals = output.new_empty((splits, num_tokens, heads, 1)) if is_split else None
        paged_attention[num_tiles, kv_heads, splits](
            *(output, log_totals, query, keys, values),
            *(batch.query_starts, batch.kv_tokens, batch.table_starts, batch.block_tables),
            *(len(batch.segments), num_tokens, float(options.scale)),
            window=options.window or 0,
            softcap=float(options.softcap or 0),
            is_split=is_split,
            num_stages=2,
            **constants,
        )
        if log_totals is None:
            return output[0]
        return (output * log_totals.softmax(0)).sum(0).to(query.dtype)

    def _constants(self, query: Tensor, kv_heads: int) -> dict[str, Any]:
        _, heads, dim = query.shape
        padded_dim = max(triton.next_power_of_2(dim), _MIN_TILE_SIDE)
        tile_keys = min(max(_KEY_TILE_BYTES // (padded_dim * query.itemsize), _MIN_TILE_SIDE), 64)
        return {
            "kv_heads": kv_heads,
            "group": heads // kv_heads,
            "dim": dim,
            "padded_dim": padded_dim,
            "block_size": self.block_size,
            "tile_rows": _MIN_TILE_SIDE if self._only_decodes else min(_PROMPT_TILE_ROWS, 2 * tile_keys),
            "tile_keys": tile_keys,
            # Triton's interpreter multiplies bf16 wrongly, and says nothing.
            "multiply_in_fp32": query.dtype == torch.float32
            or (query.dtype == torch.bfloat16 and triton.knobs.runtime.interpret),
        }
