"""How much longer one instance takes than another over the same work."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.model.step_cost import Floats, Shape, StepCost

_SAMPLE_STEPS = 300
_MIN_STEPS = 10
_MARGIN = 1.1
# Over a narrower range of batch sizes than this, a fit cannot tell the cost of a step from that of a sequence.
_WIDE_RANGE = 1.3


class Profile(NamedTuple):
    """An instance at its best pace, small enough to keep."""

    cost: StepCost
    pace: float
    shapes: Floats
    steps_ns: Floats
    """Of those shapes, as measured, with any slow spell taken out."""
    wander: float

    def of_kind(self, has_prompt: bool) -> "Profile":
        chosen = _has_prompt(self.shapes) == has_prompt
        return self._replace(shapes=self.shapes[chosen], steps_ns=self.steps_ns[chosen])

    def ns(self, shapes: Floats) -> Floats:
        fitted_ns: Floats = np.maximum(self.pace * self.cost.ns(Shape(*shapes.T)), 1)
        return fitted_ns


class Ratio(NamedTuple):
    times: float
    is_lower_bound: bool
    """The two never ran like steps, so the other's cost was extrapolated, and generously."""


def profile_of(cost: StepCost, pace: float, shapes: Floats, steps_ns: Floats, wander: float) -> Profile:
    kinds = (np.flatnonzero(_has_prompt(shapes) == kind) for kind in (False, True))
    chosen = np.concatenate([steps[:: len(steps) // _SAMPLE_STEPS + 1] for steps in kinds])
    return Profile(cost, pace, shapes[chosen], steps_ns[chosen], wander)


def slower_by(own: Profile, other: Profile) -> Ratio | None:
    """Both must hold steps of one kind. None if either has too few."""
    if min(len(own.shapes), len(other.shapes)) < _MIN_STEPS:
        return None
    ours, theirs = _is_within(own.shapes, other.shapes), _is_within(other.shapes, own.shapes)
    ratios = np.concatenate([
        own.steps_ns[ours] / other.ns(own.shapes[ours]), own.ns(other.shapes[theirs]) / other.steps_ns[theirs]
    ])  # fmt: skip
    if len(ratios) >= _MIN_STEPS:
        return Ratio(float(np.median(ratios)), False)
    return Ratio(float(np.median(own.steps_ns / _most_ns(other, own.shapes))), True)


def _most_ns(other: Profile, shapes: Floats) -> Floats:
    """So many times the work costs at most so many times as much. A fit with a known slope narrows that."""
    least, most = np.quantile(other.shapes, [0.02, 0.98], axis=0)
    times = np.maximum((shapes / np.maximum(most, 1)).max(axis=1), 1)
    bound_ns: Floats = times * other.ns(shapes / times[:, None])
    has_slope = Shape(*most).seqs >= _WIDE_RANGE * Shape(*least).seqs
    return np.sqrt(bound_ns * other.ns(shapes)) if has_slope else bound_ns


def _is_within(shapes: Floats, seen: Floats) -> NDArray[np.bool_]:
    least, most = np.quantile(_measures(seen), [0.02, 0.98], axis=0)
    measures = _measures(shapes)
    is_within: NDArray[np.bool_] = ((measures >= least / _MARGIN) & (measures <= most * _MARGIN)).all(axis=1)
    return is_within


def _measures(shapes: Floats) -> Floats:
    """Batch size and context grow together, so a fit knows their costs apart only at the lengths that it saw."""
    work = Shape(*shapes.T)
    return np.column_stack([shapes, work.decode_context_tokens / np.maximum(work.decode_seqs, 1)])


def _has_prompt(shapes: Floats) -> NDArray[np.bool_]:
    has_prompt: NDArray[np.bool_] = Shape(*shapes.T).prompt_seqs > 0
    return has_prompt
