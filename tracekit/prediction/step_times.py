"""How long a step of any shape would take in a replay, and how sure that is."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from itertools import count
from math import log2
from typing import Literal, Protocol

import numpy as np

from tracekit.errors import TracekitError
from tracekit.model.cost_fit import size_class, token_ns_beyond
from tracekit.model.step_cost import Floats, Shape, StepCost
from tracekit.model.step_fits import FittedSteps

Lean = Literal[-1, 0, 1]
"""Steps are as fast as the evidence allows, as fitted, or as slow as it allows."""
LEANS: tuple[Lean, Lean] = (-1, 1)

# As shares of a step's time. The same work differs a little from run to run, and more the further it is from any seen.
_LEAST_DOUBT, _MOST_DOUBT = 0.03, 0.6
_DOUBT_PER_DOUBLING_OF_TOKENS, _DOUBT_PER_DOUBLING_OF_SEQS = 0.04, 0.15
_MIN_STEPS_OF_A_SIZE = 3
_NEIGHBOURS, _MIN_NEIGHBOURS = 64, 3
# Kernels work in tiles, so even the next batch size can cost a quarter more.
_LARGER_BATCH = 1.2
_GOLDEN_RATIO = 0.6180339887


class StepTimes(Protocol):
    @property
    def cost(self) -> StepCost: ...

    def duration_ns(self, shape: Shape, start_ns: float, draw: float, lean: Lean = 0) -> int:
        """`start_ns` is in the recording. `draw`, from 0 to 1, picks among like steps, from fast to slow."""

    def novelty(self, shape: Shape) -> str | None:
        """How a step lies outside those recorded, if it does."""


class RecordedTimes:
    """The fit gives the trend, and the device's pace at that moment scales it. Like steps supply the noise."""

    def __init__(self, steps: FittedSteps | None) -> None:
        if steps is None or not (has_prompt := steps.work.prompt_seqs > 0).any():
            raise TracekitError("a what-if needs steps that ran prompts, and this trace has none")
        work, (self.cost, pace) = steps.work, steps.fit
        self._most = Shape(*steps.shapes.max(axis=0).tolist())
        self._least_prompt_tokens = float(work.prompt_tokens[has_prompt].min())
        fitted_ns = np.maximum(self.cost.ns(work), 1)
        ratios = steps.busy_ns / pace / fitted_ns
        kinds = {True: has_prompt, False: has_prompt if has_prompt.all() else ~has_prompt}
        self._misses = {kind: _Misses(fitted_ns[chosen], ratios[chosen]) for kind, chosen in kinds.items()}
        # After the recording's end, a lasting change of pace stays and a brief spell does not.
        self._middles_ns = steps.middles_ns.tolist()
        self._pace = [*pace.tolist(), float(np.median(pace[-len(pace) // 3 :]))]

        classes, numbers = np.unique(size_class(work.tokens[has_prompt]), return_counts=True)
        is_known = numbers >= min(_MIN_STEPS_OF_A_SIZE, numbers.max())
        self._known_tokens = work.tokens[has_prompt & np.isin(size_class(work.tokens), classes[is_known])]
        self._known_tokens = np.unique(self._known_tokens)
        self._most_tokens, self._most_seqs = float(work.tokens.max()), float(work.seqs.max())
        least_ns, most_ns = token_ns_beyond(self.cost, self._most_tokens)
        self._token_doubt_ns = (most_ns - least_ns) / 2
        self._least_doubt = max(_LEAST_DOUBT, float(np.median(np.abs(np.diff(np.log(pace[::30]), prepend=0)))))
        self._doublings_away = cache(lambda tokens: float(np.abs(np.log2(self._known_tokens / tokens)).min()))

    def duration_ns(self, shape: Shape, start_ns: float, draw: float, lean: Lean = 0) -> int:
        fitted_ns = self.cost.ns(shape)
        usual_ns = fitted_ns + self._misses[shape.prompt_seqs > 0].draw_ns(fitted_ns, draw)
        if lean:
            usual_ns *= (1 + self._doubt(shape, fitted_ns)) ** lean
        return max(round(usual_ns * self._pace[bisect_left(self._middles_ns, start_ns + usual_ns / 2)]), 1)

    def novelty(self, shape: Shape) -> str | None:
        if shape.decode_seqs > _LARGER_BATCH * self._most.decode_seqs:
            return f"larger batches than the largest recorded ({self._most.decode_seqs:.0f})"
        if shape.prompt_tokens > 1.5 * self._most.prompt_tokens:
            return f"more prompt tokens than the most recorded in a step, {self._most.prompt_tokens:,.0f}"
        if 0 < shape.prompt_tokens < self._least_prompt_tokens / 1.5:
            return f"fewer prompt tokens than the fewest recorded in a step, {self._least_prompt_tokens:,.0f}"
        return None

    def _doubt(self, shape: Shape, fitted_ns: float) -> float:
        doubt = self._least_doubt + batch_doubt(shape, self._most_seqs)
        if shape.prompt_seqs:
            unseen_ns = self._token_doubt_ns * (shape.tokens - self._most_tokens)
            doubt += max(_DOUBT_PER_DOUBLING_OF_TOKENS * self._doublings_away(shape.tokens), unseen_ns / fitted_ns)
        return min(doubt, _MOST_DOUBT)


def batch_doubt(shape: Shape, most_seqs: float) -> float:
    return _DOUBT_PER_DOUBLING_OF_SEQS * max(log2(shape.seqs / most_seqs), 0)


def draws(seed: int) -> Iterator[float]:
    """Evenly spread from the start, so that a short replay is less lucky or unlucky than random numbers would be."""
    return ((0.5 + seed * 2**0.5 + number * _GOLDEN_RATIO) % 1 for number in count())


class _Misses:
    """What the fit and the pace leave unexplained in the recorded steps of one kind, in groups of like length."""

    def __init__(self, fitted_ns: Floats, ratios: Floats) -> None:
        width = min(max(len(ratios) // 3, _MIN_NEIGHBOURS), _NEIGHBOURS, len(ratios))
        groups = np.array_split(np.argsort(fitted_ns, kind="stable"), len(ratios) // width)
        self._ends_ns = [float(fitted_ns[group[-1]]) for group in groups[:-1]]
        self._groups = [sorted(zip(ratios[group].tolist(), fitted_ns[group].tolist(), strict=True)) for group in groups]

    def draw_ns(self, fitted_ns: float, draw: float) -> float:
        group = self._groups[bisect_left(self._ends_ns, fitted_ns)]
        ratio, like_ns = group[int(draw * len(group))]
        # A hiccup that doubled a short step would not double a long one.
        return float((ratio - 1) * min(like_ns, fitted_ns))
