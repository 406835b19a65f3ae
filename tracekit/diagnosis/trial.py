"""What a cause is handed when it proposes changes to try by replay."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tracekit.diagnosis.chunk_size import plan_chunks
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection, value


class Worker(Protocol):
    """An engine's present settings."""

    @property
    def policy(self) -> str: ...
    @property
    def token_budget(self) -> int: ...
    @property
    def max_seqs(self) -> int: ...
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
    knows_sharing: bool
    """Whether the trace says who shares a prefix with whom."""

    @property
    def has_pools(self) -> bool:
        return len(self.workers) == 2

    def on(self, pool: str, setting: str) -> str:
        """A setting's name for the `prefill` or the `decode` side, if the two are apart."""
        return f"{pool}_{setting}" if self.has_pools else setting

    @property
    def decode_first(self) -> dict[str, str]:
        """Empty if that is the policy already."""
        return {} if self.workers[0].policy == "decode_first" else {"policy": "decode_first"}

    def larger_pools(self) -> list[int]:
        return scaled(self.workers[-1].num_blocks, (1.25, 1.5, 2, 3, 4))

    def chunk_budgets(self) -> list[int]:
        """Around the budget that the selection's mean costs suggest, largest first."""
        instance, target_ns = value(self.db, "SELECT arg_max(instance, prompt_ns) FROM steps"), self.targets.stream_ns
        plan = plan_chunks(self.db, instance, target_ns) or plan_chunks(self.db, instance, None)
        return scaled(plan.token_budget, (4, 2, 1, 0.5) if target_ns else (4, 2, 1)) if plan else []


def scaled(number: int, factors: Iterable[float]) -> list[int]:
    return list(dict.fromkeys(math.ceil(number * factor) for factor in factors))
