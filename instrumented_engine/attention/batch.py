"""Everything that a step tells the device, built once and sent in one copy."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Segment(NamedTuple):
    """One sequence's part of a packed batch. Segments lie end to end, in order."""

    context_tokens: int
    token_ids: list[int]
    block_table: Sequence[int]
    samples: bool = True

    @property
    def new_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def kv_tokens(self) -> int:
        return self.context_tokens + len(self.token_ids)


class Batch(NamedTuple):
    """The tensors are int64 views of one buffer, in this order."""

    segments: list[Segment]
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    """Where in the cache each new token's key and value go."""
    sampled_rows: Tensor
    query_starts: Tensor
    """Each segment's first row, and then the number of rows."""
    kv_tokens: Tensor
    table_starts: Tensor
    block_tables: Tensor
    """End to end, and last, so that the others keep their places however long the tables are."""

    @classmethod
    def build(cls, segments: list[Segment], block_size: int, device: torch.device) -> Self:
        return cls.view(segments, upload(encode(segments, block_size), device))

    @classmethod
    def view(cls, segments: list[Segment], buffer: Tensor) -> Self:
        """`buffer` starts with `encode` of these segments, or of others with the same shape."""
        num_tokens = sum(segment.new_tokens for segment in segments)
        num_sampled = sum(segment.samples for segment in segments)
        sizes = [num_tokens] * 3 + [num_sampled, len(segments) + 1, len(segments), len(segments)]
        return cls(segments, *buffer.split([*sizes, len(buffer) - sum(sizes)]))


def encode(segments: list[Segment], block_size: int) -> Tensor:
    positions = [range(segment.context_tokens, segment.kv_tokens) for segment in segments]
    query_starts = list(accumulate(map(len, positions), initial=0))
    words = array("q", [token_id for segment in segments for token_id in segment.token_ids])
    words.extend([position for own in positions for position in own])
    words.extend(
        [
            segment.block_table[position // block_size] * block_size + position % block_size
            for segment, own in zip(segments, positions, strict=True)
            for position in own
        ]
    )
    words.extend([end - 1 for segment, end in zip(segments, query_starts[1:], strict=True) if segment.samples])
    words.extend(query_starts)
    words.extend([own.stop for own in positions])
    words.extend(accumulate([len(segment.block_table) for segment in segments[:-1]], initial=0))
    for segment in segments:
        words.extend(segment.block_table)
    return torch.frombuffer(words, dtype=torch.int64)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from pinned memory lets the host run on."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
