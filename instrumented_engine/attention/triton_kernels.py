# mypy: disable-error-code="no-untyped-def, untyped-decorator"
# Triton reads a kernel's annotations as instructions, so only its compile-time constants have them.
"""Paged attention on CUDA. tiles.py says how the work is divided.

Whatever changes between steps of one shape is read from device memory, so that a graph can replay these. Its place
in the step's buffer is not specialised on, or a new alignment would compile while serving.
"""

import triton
import triton.language as tl

_TABLES = ["positions", "table_starts", "block_tables"]
_SPLITS = ["row_splits", "first_partials"]
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=_TABLES)
def store_kv(
    keys,
    values,
    key,
    value,
    key_stride,
    value_stride,
    positions,
    table_starts,
    block_tables,
    kv_heads: tl.constexpr,
    padded_heads: tl.constexpr,
    dim: tl.constexpr,
    padded_dim: tl.constexpr,
    block_size: tl.constexpr,
):
    """A program copies one token into its slot."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    block = tl.load(block_tables + tl.load(table_starts + token) + position // block_size)
    heads, dims = tl.arange(0, padded_heads)[:, None], tl.arange(0, padded_dim)[None, :]
    is_real = (heads < kv_heads) & (dims < dim)
    places = ((block * kv_heads + heads) * block_size + position % block_size) * dim + dims
    tl.store(keys + places, tl.load(key + token * key_stride + heads * dim + dims, mask=is_real), mask=is_real)
    tl.store(values + places, tl.load(value + token * value_stride + heads * dim + dims, mask=is_real), mask=is_real)


@triton.jit(do_not_specialize=[*_TABLES, *_SPLITS, "pieces"])
def attend_piece(
    output,
    partials,
    log_totals,
    row_splits,
    first_partials,
    pieces,
    query,
    query_stride,
    keys,
    values,
    positions,
    table_starts,
    block_tables,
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
    multiply_in_fp32: tl.constexpr,
):
    """A program takes one piece and one KV head. A row is a token and a query head, so a group shares each read."""
    piece, kv_head = pieces + tl.program_id(0) // kv_heads * 3, tl.program_id(0) % kv_heads
    first_token, num_tokens, split = tl.load(piece), tl.load(piece + 1).to(tl.int32), tl.load(piece + 2).to(tl.int32)
    if num_tokens == 0:
        return
    first_position = tl.load(positions + first_token).to(tl.int32)
    block_table = block_tables + tl.load(table_starts + first_token)
    num_splits = tl.load(row_splits + first_token).to(tl.int32)

    tokens, heads = tl.arange(0, tile_rows) // group, kv_head * group + tl.arange(0, tile_rows) % group
    dims = tl.arange(0, padded_dim)[None, :]
    is_real = (tokens < num_tokens)[:, None] & (dims < dim)
    query += first_token * query_stride
    queries = tl.load(query + (tokens * query_stride + heads * dim)[:, None] + dims, mask=is_real, other=0.0)

    start, end = tl.zeros((), tl.int32), first_position + num_tokens
    if window > 0:
        start = tl.maximum(first_position - window + 1, 0)
    share = tl.cdiv(tl.cdiv(end - start, tile_keys), num_splits) * tile_keys
    start += split * share
    end = tl.minimum(start + share, end)

    # Scores are in powers of two, which the hardware raises directly.
    best = tl.full((tile_rows,), -1e30, tl.float32)
    total = tl.zeros((tile_rows,), tl.float32)
    mixed = tl.zeros((tile_rows, padded_dim), tl.float32)
    for first_key in range(start, end, tile_keys):
        key_positions = first_key + tl.arange(0, tile_keys)
        is_key = key_positions < end
        blocks = tl.load(block_table + key_positions // block_size, mask=is_key, other=0)
        places = (((blocks * kv_heads + kv_head) * block_size + key_positions % block_size) * dim)[:, None] + dims
        own_keys = tl.load(keys + places, mask=is_key[:, None] & (dims < dim), other=0.0)
        own_values = tl.load(values + places, mask=is_key[:, None] & (dims < dim), other=0.0)

        scores = _multiply(queries, tl.trans(own_keys), None, multiply_in_fp32)
        if softcap > 0:
            scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        distances = (first_position + tokens)[:, None] - key_positions[None, :]
        is_seen = is_key[None, :] & (distances >= 0)
        if window > 0:
            is_seen = is_seen & (distances < window)
        scores = tl.where(is_seen, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        fade = tl.exp2(best - new_best)
        weights = tl.exp2(scores - new_best[:, None])
        total = total * fade + tl.sum(weights, 1)
        mixed = _multiply(weights.to(own_values.dtype), own_values, mixed * fade[:, None], multiply_in_fp32)
        best = new_best

    # A split that saw no key gives zeros, with a weight of nothing.
    total = tl.maximum(total, 1e-30)
    mixed /= total[:, None]
    if num_splits == 1:
        output += first_token * (kv_heads * group * dim)
        rows = tokens * (kv_heads * group) + heads
        tl.store(output + rows[:, None] * dim + dims, mixed.to(output.dtype.element_ty), mask=is_real)
    else:
        first_partial = tl.load(first_partials + first_token).to(tl.int32)
        parts = (first_partial + tokens * num_splits + split) * (kv_heads * group) + heads
        tl.store(log_totals + parts, best + tl.log2(total), mask=tokens < num_tokens)
        tl.store(partials + parts[:, None] * dim + dims, mixed, mask=is_real)


@triton.jit
def _multiply(left, right, addend, in_fp32: tl.constexpr):
    if in_fp32:
        product = tl.dot(left.to(tl.float32), right.to(tl.float32), addend, input_precision="ieee")
    else:
        product = tl.dot(left, right, addend)
    return product


@triton.jit(do_not_specialize=_SPLITS)
def merge_splits(
    output,
    partials,
    log_totals,
    row_splits,
    first_partials,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    padded_group: tl.constexpr,
    dim: tl.constexpr,
    padded_dim: tl.constexpr,
    tile_splits: tl.constexpr,
):
    """A program takes one token and one KV head. Padding has no splits, and so becomes zeros."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    num_splits = tl.load(row_splits + token).to(tl.int32)
    if num_splits == 1:
        return
    first_partial = tl.load(first_partials + token).to(tl.int32)
    heads, is_head = kv_head * group + tl.arange(0, padded_group), tl.arange(0, padded_group) < group
    dims = tl.arange(0, padded_dim)

    best = tl.full((padded_group,), -1e30, tl.float32)
    total = tl.zeros((padded_group,), tl.float32)
    mixed = tl.zeros((padded_group, padded_dim), tl.float32)
    for first_split in range(0, num_splits, tile_splits):
        splits = first_split + tl.arange(0, tile_splits)
        parts = (first_partial + splits)[:, None] * (kv_heads * group) + heads[None, :]
        is_part = (splits < num_splits)[:, None] & is_head[None, :]
        logs = tl.load(log_totals + parts, mask=is_part, other=float("-inf"))
        places = parts[:, :, None] * dim + dims[None, None, :]
        results = tl.load(partials + places, mask=is_part[:, :, None] & (dims < dim)[None, None, :], other=0.0)

        new_best = tl.maximum(best, tl.max(logs, 0))
        fade = tl.exp2(best - new_best)
        weights = tl.exp2(logs - new_best[None, :])
        total = total * fade + tl.sum(weights, 0)
        mixed = mixed * fade[:, None] + tl.sum(results * weights[:, :, None], 0)
        best = new_best

    result = (mixed / tl.maximum(total, 1e-30)[:, None]).to(output.dtype.element_ty)
    rows = token * (kv_heads * group) + heads
    tl.store(output + rows[:, None] * dim + dims[None, :], result, mask=is_head[:, None] & (dims < dim)[None, :])
