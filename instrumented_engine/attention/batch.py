"""A step's members as the host lists them, and as the device sees them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]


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


class Shape(NamedTuple):
    """What fixes the size of every tensor and launch of a step. A captured step runs any members that fit it."""

    tokens: int
    sampled: int
    singles: int
    """Segments of one token: decodes, mostly."""
    chunks: int
    """Segments of more."""

    def holds(self, other: "Shape") -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))


class Members(NamedTuple):
    """Segments as columns, so that a step of hundreds makes no object for each."""

    token_ids: list[int]
    """Of all segments, end to end."""
    context_tokens: list[int]
    new_tokens: list[int]
    samples: list[bool]
    block_tables: Sequence[Sequence[int]]

    @classmethod
    def of(cls, *segments: Segment) -> Self:
        return cls(
            [token_id for segment in segments for token_id in segment.token_ids],
            [segment.context_tokens for segment in segments],
            [segment.new_tokens for segment in segments],
            [segment.samples for segment in segments],
            [segment.block_table for segment in segments],
        )

    def shape(self) -> Shape:
        singles = self.new_tokens.count(1)
        return Shape(len(self.token_ids), self.samples.count(True), singles, len(self.new_tokens) - singles)

    def segments(self) -> Iterator[Segment]:
        start = 0
        for context, new, samples, table in zip(*self[1:], strict=True):
            yield Segment(context, self.token_ids[start : start + new], table, samples)
            start += new


class Extents(NamedTuple):
    """Where each segment lies in the batch and in its sequence."""

    first_rows: Ints
    new_tokens: Ints
    kv_tokens: Ints


class Tokens(NamedTuple):
    """What the model itself is given."""

    ids: Tensor
    positions: Tensor
    sampled_rows: Tensor

    @classmethod
    def prompt(cls, ids: list[int], device: torch.device) -> Self:
        positions = torch.arange(len(ids), device=device)
        return cls(torch.tensor(ids, device=device), positions, positions[-1:])


class Batch(NamedTuple):
    """Every tensor is int64. Rows past the members' are padding: token 0 at position 0, in the spare block."""

    members: Members
    shape: Shape
    tokens: Tokens
    table_starts: Tensor
    """For each row, where its sequence's blocks begin in `block_tables`."""
    layout: Tensor
    """The backend's own, from its `lay_out`."""
    block_tables: Tensor


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """Ready to be copied to `device`: only a copy from pinned memory lets the host run on."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    return staged(tensor, device).to(device, non_blocking=True)
