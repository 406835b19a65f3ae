"""The periods that hold nearly all of some costs, each of which is spread evenly from a start to an end."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tracekit.model.step_cost import Floats

_HELD_SHARE = 0.9
# A period that holds less than that is still the answer if it is far shorter: the rest is background.
_CORE_SHARE, _FAR_SHORTER = 0.6, 0.2
# A period's edges run on for as long as cost falls this much thicker than outside it, and not far thinner than inside.
_OVER_BACKGROUND, _FADED_SHARE = 1.5, 0.05
_WIDENINGS = 8
# A calm parts two episodes if it lasts this share of the time that they cover, and a few seconds.
_CALM_SHARE, _LEAST_CALM_NS, _CALM_DENSITY_SHARE = 0.1, 3e9, 0.15
_EPISODE_SHARE = 0.08


class Episode(NamedTuple):
    start: float
    end: float
    cost: float

    @property
    def length(self) -> float:
        return max(self.end - self.start, 1)


class _Costs(NamedTuple):
    edges: Floats
    so_far: Floats

    def between(self, start: float, end: float) -> "_Costs":
        chosen = (self.edges >= start) & (self.edges <= end)
        return _Costs(self.edges[chosen], self.so_far[chosen])

    @property
    def whole(self) -> Episode:
        return Episode(self.edges[0], self.edges[-1], self.so_far[-1] - self.so_far[0])

    def furthest_from(self, rate: float, sign: int = 1) -> Episode:
        """The stretch whose cost most exceeds that rate, or with a sign of -1, falls short of it."""
        gains = sign * (self.so_far - rate * self.edges)
        last = int(np.argmax(gains - np.minimum.accumulate(gains)))
        first = int(np.argmin(gains[: last + 1]))
        return Episode(self.edges[first], self.edges[last], self.so_far[last] - self.so_far[first])


def episodes(starts: Floats, ends: Floats, amounts: Floats, length: float) -> list[Episode]:
    """In order of time. `length` is that of all the time in which the costs could have fallen."""
    ends = np.maximum(ends, starts + 1000)
    edges, places = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    rates = amounts / (ends - starts)
    density = np.maximum(np.cumsum(np.bincount(places, np.concatenate([rates, -rates])))[:-1], 0)
    costs = _Costs(edges, np.concatenate([[0], np.cumsum(density * np.diff(edges))]))
    length, total = max(length, costs.whole.length), costs.whole.cost
    holding, _ = _holding(costs, length)
    least_calm = max(_CALM_SHARE * holding.length, _LEAST_CALM_NS)
    parts = _parted(costs.between(holding.start, holding.end), least_calm)
    parts = [part for part in parts if part.whole.cost >= _EPISODE_SHARE * total]
    if len(parts) < 2 or sum(part.whole.cost for part in parts) < _CORE_SHARE * total:
        return [_densest(costs, length)]
    bounds = [-np.inf, *((a.whole.end + b.whole.start) / 2 for a, b in pairwise(parts)), np.inf]
    return [_densest(costs.between(*pair), length) for pair in pairwise(bounds)]


def _parted(costs: _Costs, least_calm: float) -> list[_Costs]:
    whole = costs.whole
    calm = costs.furthest_from(_CALM_DENSITY_SHARE * whole.cost / whole.length, -1)
    if calm.length < least_calm:
        return [costs]
    sides = (costs.between(whole.start, calm.start), costs.between(calm.end, whole.end))
    return [part for side in sides for part in _parted(side, least_calm)]


def _holding(costs: _Costs, length: float) -> tuple[Episode, float]:
    """With the rate of cost at its edges."""
    total = costs.whole.cost
    for rate in total / length / 2.0 ** np.arange(1, 12):
        if (found := costs.furthest_from(rate)).cost >= _HELD_SHARE * total > 0:
            return found, rate
    return costs.whole, 0


def _densest(costs: _Costs, length: float) -> Episode:
    total, (found, rate) = costs.whole.cost, _holding(costs, length)
    for core_rate in total / length * np.array([4, 2, 1]):
        core = costs.furthest_from(core_rate)
        if core.length <= _FAR_SHORTER * found.length and core.cost >= _CORE_SHARE * total > 0:
            found, rate = core, core_rate
            break
    for _ in range(_WIDENINGS if rate else 0):
        background = (total - found.cost) / max(length - found.length, 1)
        rate = min(rate, max(_OVER_BACKGROUND * background, _FADED_SHARE * found.cost / found.length))
        found = costs.furthest_from(rate)
    return found
