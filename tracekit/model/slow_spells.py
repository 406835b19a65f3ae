"""The stretches of time in which an instance took longer over the same work than it did at its best."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.model.cost_fit import size_class
from tracekit.model.step_cost import Floats, Shape

# Anything shorter is a hiccup, whether it is slow or fast.
_MIN_STEPS, _MIN_NS = 30, 2e9
# The slower a spell, the fewer steps it holds.
_FEWEST_STEPS, _LEAST_STEPS_WORTH = 10, 45
_BEST_SHARE = 0.05
# A slowdown must be this many times the instance's usual wander, unless it is beyond any doubt.
_WANDERS, _SURE_RATIO = 8, 1.8
_MIN_LIKE_STEPS = 10


class Spell(NamedTuple):
    first: int
    last: int
    ratio: float
    """The median of its steps, over the best pace."""


class Spells(NamedTuple):
    best_pace: float
    """What the others are measured against. With no spell it is 1, the usual pace."""
    slowdowns: Floats
    """For each step; 1 outside the spells."""
    spells: list[Spell]
    wander: float
    """How much the pace usually changes from one stretch of steps to the next, as a log ratio."""


def find_spells(times_ns: Floats, work: Shape, pace: Floats, least_ratio: float) -> Spells:
    """`pace` is each step's smoothed time over what its work explains, in order of time."""
    log_pace = np.log(pace)
    changes = np.abs(log_pace[_MIN_STEPS:] - log_pace[:-_MIN_STEPS])
    wander = float(np.median(changes)) if len(changes) else 0.0
    steady = Spells(1, np.ones(len(pace)), [], wander)
    if len(pace) < 2 * _MIN_STEPS:
        return steady
    bar = min(max(np.log(least_ratio), _WANDERS * wander), np.log(_SURE_RATIO))
    fastest = np.quantile(log_pace, max(_BEST_SHARE, _MIN_STEPS / len(pace)))
    best = float(np.median(log_pace[log_pace <= fastest + bar / 2]))
    excess = log_pace - best
    is_calm = excess <= bar / 2
    if np.diff(times_ns, prepend=times_ns[0])[is_calm].sum() < _MIN_NS:
        return steady
    kinds, calm_kinds = _kinds(work), _kinds(work)[is_calm]
    slowdowns, spells = np.ones(len(pace)), []
    for first, last in _runs(~is_calm):
        part = slice(first, last + 1)
        slow = np.flatnonzero(excess[part] >= bar) + first
        is_severe = len(slow) >= _FEWEST_STEPS and np.exp(excess[slow]).sum() >= _LEAST_STEPS_WORTH
        is_long = (is_severe or len(slow) >= _MIN_STEPS) and times_ns[slow[-1]] - times_ns[slow[0]] >= _MIN_NS
        # Work that was never seen at a good pace may simply cost more than the fit thinks.
        if is_long and np.isin(kinds[slow], calm_kinds).sum() >= min(_MIN_LIKE_STEPS, len(slow) / 4):
            slowdowns[part] = np.exp(np.maximum(excess[part], 0))
            spells.append(Spell(first, last, float(np.median(slowdowns[part]))))
    return Spells(float(np.exp(best)), slowdowns, spells, wander) if spells else steady


def _kinds(work: Shape) -> Floats:
    """Steps of one kind differ by less than a factor of two in each measure of work."""
    kinds = np.zeros(len(work.seqs))
    for amount in (work.seqs, work.decode_context_tokens, work.prompt_tokens, work.prompt_pairs):
        kinds = 128 * kinds + size_class(amount) // 2
    return kinds


def _runs(is_slow: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The first and last index of each run, where a short break does not end one."""
    slow = np.flatnonzero(is_slow)
    parts = np.split(slow, np.flatnonzero(np.diff(slow) > _MIN_STEPS) + 1)
    return [(int(part[0]), int(part[-1])) for part in parts if len(part) >= _FEWEST_STEPS]
