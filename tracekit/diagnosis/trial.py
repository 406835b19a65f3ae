"""What a cause is handed when it proposes changes to try by replay."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tracekit.diagnosis.facts import Settings
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection

# Lengths of a full step, in decode steps. Only a target justifies the last ones, whose steps are mostly overhead.
_STEP_LENGTHS, _TIGHT_STEP_LENGTHS = (14, 7, 3.5), (2.4, 1.7, 1.3)


class Ladder(NamedTuple):
    """Values of one setting, from the mildest change to the boldest."""

    rungs: list[Settings]
    relieves: str | None = None
    """The wait reason that it removes, if that is all it can do. It is climbed only while someone waits for that."""


class Worker(Protocol):
    """An engine's present settings."""

    @property
    def policy(self) -> str: ...
    @property
    def token_budget(self) -> int: ...
    @property
    def max_seqs(self) -> int: ...
    @property
    def block_size(self) -> int: ...
    @property
    def num_blocks(self) -> int: ...
    @property
    def chunked_prefill(self) -> bool: ...
    @property
    def prefix_caching(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Trial:
    db: Connection
    targets: Targets
    workers: Sequence[Worker]
    """One engine, or a prefill worker and then its decode worker."""
    link_gbit_per_s: float | None
    replays_cache: bool
    """Whether a replay works the cache hits out again, and does not only hold the recorded ones."""
    budget_covers_slots: bool
    most_running: int
    decode_step_ns: float
    budget_for: Callable[[float], int]
    """The largest token budget whose full step would take no longer than this."""

    is_sample: bool = False
    """Whether only a stretch of the selection is replayed."""

    @property
    def has_pools(self) -> bool:
        return len(self.workers) == 2

    def on(self, pool: str, setting: str) -> str:
        """A setting's name for the `prefill` or the `decode` side, if the two are apart."""
        return f"{pool}_{setting}" if self.has_pools else setting

    def joining(self) -> Ladder:
        is_set = self.workers[0].policy == "decode_first"
        return Ladder([] if is_set else [{"policy": "decode_first"}])

    def more_slots(self) -> Ladder:
        now = self.workers[-1].max_seqs
        slots = scaled(now, (1.5, 2, 4, 8, 16, 32, 64))
        most = self.workers[-1].token_budget if self.budget_covers_slots else max(1024, 2 * now)
        return Ladder([{self.on("decode", "max_seqs"): number} for number in slots if number <= most], "max_seqs")

    def fewer_slots(self) -> Ladder:
        slots = map(rounded, scaled(min(self.most_running, self.workers[-1].max_seqs), (0.75, 0.5, 0.35, 0.25, 0.1)))
        fewer = dict.fromkeys(number for number in slots if number < self.workers[-1].max_seqs)
        return Ladder([{self.on("decode", "max_seqs"): number} for number in fewer])

    def more_blocks(self) -> Ladder:
        pools = scaled(self.workers[-1].num_blocks, (1.25, 1.5, 2, 3, 4))
        return Ladder([{self.on("decode", "num_blocks"): blocks} for blocks in pools], "kv_blocks")

    def larger_budgets(self) -> Ladder:
        now = self.workers[0].token_budget
        budgets = [
            budget for budget in map(rounded, scaled(now, (2, 4, 8, 16, 32, 64))) if budget <= max(2**15, 4 * now)
        ]
        return Ladder([{self.on("prefill", "token_budget"): budget} for budget in budgets], "token_budget")

    def smaller_budgets(self) -> Ladder:
        if self.has_pools:
            return Ladder([])
        (engine,) = self.workers
        common = next(iter(self.joining().rungs), {}) | ({} if engine.chunked_prefill else {"chunked_prefill": True})
        lower = [budget for budget in self.chunk_budgets() if budget < engine.token_budget]
        slots = engine.max_seqs * self.budget_covers_slots
        rungs = [
            {**common, "token_budget": budget} | ({"max_seqs": budget} if budget < slots else {}) for budget in lower
        ]
        return Ladder(rungs or [common] * bool(common))

    def chunk_budgets(self) -> list[int]:
        """Largest first."""
        lengths = _STEP_LENGTHS + _TIGHT_STEP_LENGTHS * bool(self.targets.stream_ns)
        steps_ns = [length * self.decode_step_ns for length in lengths]
        if self.targets.itl_ms:
            steps_ns.append(0.9 * self.targets.itl_ms * 1e6)
        return sorted({rounded(budget) for ns in steps_ns if (budget := self.budget_for(ns))}, reverse=True)

    def all_ladders(self) -> list[Ladder]:
        """What can be changed on the same device and in the same memory."""
        return [self.more_slots(), self.larger_budgets(), self.smaller_budgets(), self.fewer_slots(), self.joining()]


def scaled(number: int, factors: Iterable[float]) -> list[int]:
    return list(dict.fromkeys(math.ceil(number * factor) for factor in factors))


def rounded(number: int) -> int:
    """Down to a number that people would type: a power of two, or 1.25, 1.5 or 1.75 times one."""
    dropped_bits = max(number.bit_length() - 3, 0)
    return number >> dropped_bits << dropped_bits
