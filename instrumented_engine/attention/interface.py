"""What every attention backend is given and must return."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

from torch import Tensor

from instrumented_engine.attention.batch import Batch


class LayerOptions(NamedTuple):
    scale: float
    window: int | None = None
    """A query sees this many positions, its own included."""
    softcap: float | None = None


class Backend(ABC):
    """Built once a step. Each layer stores all of the step's keys and values, and then attends.

    A cache is (blocks, KV heads, block size, dim). Every other tensor is (tokens, heads, dim).
    """

    name: ClassVar[str]
    can_replay: ClassVar[bool] = False
    """Whether it takes only the batch's shape from `segments`, so that a captured step can run on new contents."""

    def __init__(self, batch: Batch, block_size: int) -> None:
        self.batch = batch
        self.block_size = block_size

    def store(self, cache: Tensor, new: Tensor) -> None:
        cache.transpose(1, 2).index_put_(self._blocks_and_offsets, new)

    @cached_property
    def _blocks_and_offsets(self) -> tuple[Tensor, Tensor]:
        return self.batch.slots // self.block_size, self.batch.slots % self.block_size

    @abstractmethod
    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: LayerOptions) -> Tensor: ...
