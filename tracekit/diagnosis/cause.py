"""What a cause declares. See "Adding a cause" in docs/development.md."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tracekit.diagnosis.case import Case
from tracekit.diagnosis.facts import Explanation, Fact
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability
from tracekit.model.instances import Kind


class Claim(NamedTuple):
    """Time that counts toward a cause. A claim with a condition is served before those without one."""

    delay: Delay
    where: str | None = None
    """SQL over `stage`, the queue's `reason`, and the request's columns in model/schema.sql."""


@dataclass(frozen=True, kw_only=True)
class Cause:
    name: str
    claims: tuple[Claim, ...]
    explain: Callable[[Case], Explanation]
    """Called only if the time that it claimed is enough to report."""

    needs: frozenset[Ability] = frozenset()
    """To be ruled out. An instance that lacks any of these gets a line under `cannot_tell`."""
    blind_spot: Callable[[Kind], Fact] | None = None
    """That line, if there is more to say than which ability is lacking."""

    moves: Callable[[Trial], list[Ladder] | Fact] | None = None
    """Settings worth trying by replay, or why none can be tried."""
    judged_by: tuple[str, ...] = ("ttft_p99_ms", "ttft_p50_ms")
    """The metrics of prediction/headlines.py that they should cut."""
