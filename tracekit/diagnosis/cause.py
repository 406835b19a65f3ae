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


class Takeover(NamedTuple):
    """Time that other causes claim, but that is only a symptom of this one."""

    when: str
    """SQL that gives a row if there may be anything to take."""
    delays: tuple[Delay, ...]
    shares: str
    """SQL over `_symptoms`, the charges for those delays. It gives `request_no`, `delay` and the `share` taken."""


@dataclass(frozen=True, kw_only=True)
class Cause:
    name: str
    claims: tuple[Claim, ...]
    explain: Callable[[Case], Explanation]
    """Called only if the time that it claimed is enough to report."""

    takes_over: tuple[Takeover, ...] = ()
    """Causes take over in the order of `CAUSES`, and never from each other."""
    is_a_comparison: bool = False
    """Whether it is found only where work took clearly longer than like work elsewhere. It is then reported however
    small a part of the selection it touched."""
    found_on: str | None = None
    """For a fault of an instance: SQL that lists those that have it. With pools, its cost may show elsewhere."""
    comes_with_bursts: bool = False
    """Whether any burst of arrivals brings some of it. More is then asked of short waits for a first token."""
    builds_up: bool = False
    """Whether requests pile up before it costs them anything. Its onset is then when they began to."""

    needs: frozenset[Ability] = frozenset()
    """To be ruled out. An instance that lacks any of these gets a line under `cannot_tell`."""
    blind_spot: Callable[[Kind], Fact] | None = None
    """That line, if there is more to say than which ability is lacking."""

    moves: Callable[[Trial], list[Ladder] | Fact] | None = None
    """Settings worth trying by replay, or why none can be tried."""
    judged_by: tuple[str, ...] = ("ttft_p99_ms", "ttft_p50_ms")
    """The metrics of prediction/headlines.py that they should cut."""
