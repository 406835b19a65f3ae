"""Gathers each sequence's blocks and calls PyTorch's fused attention. Runs on any device."""

from collections import defaultdict
from contextlib import nullcontext
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from instrumented_engine.attention.batch import Batch, Segment
from instrumented_engine.attention.interface import Backend, LayerOptions
from instrumented_engine.attention.kv_cache import KVCache

# Below this, padding a decode costs less than a call of its own.
_SHORT_CONTEXT_TOKENS = 128
# cuDNN builds a plan for each new shape, and here nearly every step has one.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SdpaAttention(Backend):
    """Each prompt chunk is one call. Decodes of like length share a call, padded by less than half."""

    name = "sdpa"

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        super().__init__(batch, cache)
        segments = list(batch.members.segments())
        calls: dict[tuple[str, int], list[tuple[int, Segment]]] = defaultdict(list)
        first_rows = accumulate((segment.new_tokens for segment in segments), initial=0)
        for row, segment in zip(first_rows, segments, strict=False):
            length_class = (max(segment.kv_tokens, _SHORT_CONTEXT_TOKENS) - 1).bit_length()
            call = ("decode", length_class) if segment.new_tokens == 1 else ("chunk", row)
            calls[call].append((row, segment))
        self._calls = [_Call(members, cache.block_size, cache.device) for members in calls.values()]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        if len(self._calls) == 1:
            return self._calls[0].attend(query, keys, values, options)
        output = query.new_empty(query.shape)
        for call in self._calls:
            result = call.attend(query.index_select(0, call.rows), keys, values, options)
            output.index_copy_(0, call.rows, result)
        return output


class _Call:
    """Sequences with the same number of new tokens, padded to the longest context."""

    def __init__(self, members: list[tuple[int, Segment]], block_size: int, device: torch.device) -> None:
        segments = [segment for _, segment in members]
        self._size = len(segments)
        self._new_tokens = segments[0].new_tokens
        self._kv_tokens = max(segment.kv_tokens for segment in segments)
        width = -(-self._kv_tokens // block_size)
        # Padding points at block 0, whose contents the mask hides.
        tables = [([*segment.block_table, *[0] * width])[:width] for segment in segments]
        self._blocks = torch.tensor(tables, device=device).flatten()
        offsets = torch.arange(self._new_tokens, device=device)
        self.rows = (torch.tensor([[row] for row, _ in members], device=device) + offsets).flatten()
        self._positions = torch.tensor([[s.context_tokens] for s in segments], device=device) + offsets
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        keys, values = self._gather(keys), self._gather(values)
        _, num_heads, dim = query.shape
        if self._new_tokens == 1:
            # A KV head's query heads stand in for positions, so that its keys are read once.
            grouped = query.reshape(self._size, keys.shape[1], -1, dim)
            return self._softmax_attention(grouped, keys, values, options).reshape(query.shape)
        by_head = query.reshape(self._size, -1, num_heads, dim).transpose(1, 2)
        return self._softmax_attention(by_head, keys, values, options).transpose(1, 2).reshape(query.shape)

    def _gather(self, cache: Tensor) -> Tensor:
        """Returns (sequences, KV heads, KV tokens, dim)."""
        own = cache.transpose(0, 1).index_select(1, self._blocks).view(cache.shape[1], self._size, -1, cache.shape[3])
        return own[:, :, : self._kv_tokens].transpose(0, 1)

    def _softmax_attention(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        if options.softcap:
            group_size = query.shape[1] // keys.shape[1]
            scores = query @ keys.repeat_interleave(group_size, dim=1).transpose(2, 3) * options.scale
            scores = torch.tanh(scores / options.softcap) * options.softcap + self._mask(options.window, query)
            weights = scores.softmax(-1, dtype=torch.float32).to(query.dtype)
            return weights @ values.repeat_interleave(group_size, dim=1)
        # `is_causal` aligns top-left, which is only right for a chunk with no context.
        is_causal = 1 < self._new_tokens == self._kv_tokens <= (options.window or self._kv_tokens)
        mask = None if is_causal else self._mask(options.window, query)
        with sdpa_kernel(_WITHOUT_CUDNN) if query.is_cuda else nullcontext():
            return scaled_dot_product_attention(
                query, keys, values, mask, is_causal=is_causal, scale=options.scale, enable_gqa=True
            )

    def _mask(self, window: int | None, like: Tensor) -> Tensor:
        """Additive, (sequences, 1, new tokens, KV tokens). Layers with the same window share it."""
        if window not in self._masks:
            distance = self._positions[:, None, :, None] - torch.arange(self._kv_tokens, device=like.device)
            hidden = (distance < 0) | (distance >= (window or self._kv_tokens))
            self._masks[window] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]
