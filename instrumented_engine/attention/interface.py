"""What every attention backend is given and must return."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Segment(NamedTuple):
    """One sequence's part of a packed batch. Segments lie end to end, in order."""

    context_tokens: int
    new_tokens: int
    block_table: list[int]

    @property
    def kv_tokens(self) -> int:
        return self.context_tokens + self.new_tokens


class LayerOptions(NamedTuple):
    scale: float
    window: int | None = None
    """A query sees this many positions, its own included."""
    softcap: float | None = None


class Backend(Protocol):
    """Built once a step and called once a layer, after the step's keys and values are in the cache."""

    def __init__(self, segments: list[Segment], block_size: int, device: torch.device) -> None: ...

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor:
        """`query` and the result: (tokens, heads, dim). `keys`, `values`: (blocks, block size, KV heads, dim)."""
        ...
