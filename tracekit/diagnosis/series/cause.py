"""What a cause declares so that it can be found in series, and what it is handed to explain itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tracekit.diagnosis.facts import Explanation, Fact, Observation
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.model.series import Count, Gauge, Mask, total
from tracekit.model.step_cost import Floats

Costs = dict[Account, Floats]
"""Seconds of request time in each interval. Those that are not selected have none."""

# An interval or an instance that lost this much less than the worst is not where the trouble is.
_NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class SeriesCase:
    fleet: Fleet
    costs: Costs

    @cached_property
    def cost_ns(self) -> int:
        return round(1e9 * sum(costs_s.sum() for costs_s in self.costs.values()))

    @cached_property
    def accounts(self) -> list[Account]:
        """Where its cost fell, worst first."""
        ranked = sorted(self.costs, key=lambda account: -self.costs[account].sum())
        return [one for one in ranked if self.costs[one].sum() >= _NOTABLE_SHARE * self.costs[ranked[0]].sum()]

    @property
    def worst(self) -> Account:
        return self.accounts[0]

    @cached_property
    def then(self) -> Mask:
        """The intervals in which the worst lost its time."""
        costs_s = self.costs[self.worst]
        return costs_s >= _NOTABLE_SHARE * float(costs_s.max())

    def total(self, count: Count) -> float:
        """Of the worst instance then. So are the next two."""
        return total(self.worst.series[count][self.then])

    def typical(self, of: Gauge | Floats) -> float:
        values = (self.worst.series[of] if isinstance(of, Gauge) else of)[self.then]
        return float(np.nanmedian(values)) if np.isfinite(values).any() else np.nan

    def most(self, gauge: Gauge) -> float:
        return float(np.fmax.reduce(self.worst.series[gauge][self.then]))

    def flag(self, setting: str) -> str:
        return self.worst.source.engine.flag(setting)

    def seen(self, fact: Fact, *basis: Gauge | Count) -> list[Observation]:
        """Nothing, if it has a figure that is not known. `basis` is what the figures were read from."""
        is_estimated = not self.worst.series.estimated.isdisjoint(basis)
        return _if_known(fact, "estimated" if is_estimated else "measured")

    def worked_out(self, fact: Fact) -> list[Observation]:
        return _if_known(fact, "estimated")


@dataclass(frozen=True, kw_only=True)
class SeriesCause:
    name: str
    """That of a cause in diagnosis/causes/."""
    claim: Callable[[Account, Fleet], Floats]
    """Its cost in each interval, selected or not. It takes from the account the waiting that it explains."""
    explain: Callable[[SeriesCase], Explanation]
    is_a_root: bool = False
    """Whether the waiting that it takes would otherwise be another cause's."""
    is_a_wait: bool = False
    """Whether its cost falls before the first token."""
    is_plain: Callable[[SeriesCase], bool] = lambda case: False
    """Whether it is to be reported however little it cost."""


def is_complete(fact: Fact) -> bool:
    return not any(isinstance(value, float | np.ndarray) and not np.isfinite(value) for value in fact.values.values())


def _if_known(fact: Fact, basis: Literal["measured", "estimated"]) -> list[Observation]:
    return [Observation(fact, basis=basis)] if is_complete(fact) else []
