"""How long a step of any shape would take, from the steps that one trace holds.

The prices of model/step_cost.py give the trend. All of them are fitted here, since a replay meets shapes that were
never recorded. The device's pace at that moment scales the trend. What the two miss, be that noise or a bend,
comes from the recorded steps most like it.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from instrumented_engine.scheduling.plan import Plan
from tracekit.errors import TracekitError
from tracekit.model.step_cost import MIN_STEPS_FOR_PAIRS, Floats, Prices, Shape, fit_prices, recorded_steps
from tracekit.prediction.pace import Pace
from tracekit.store.database import Connection, row

_NEIGHBOURS = 64
_MIN_NEIGHBOURS = 3
# In shorter contexts attention costs next to nothing, so a fitted price for it would be taken from the tokens'.
_MIN_PAIRS_PER_TOKEN = 64
_KNEES_TOKENS = [0, *(round(2 ** (half / 2)) for half in range(2, 21))]
_KNEE_SAMPLE_STEPS = 1000
_TIED_ERROR = 1e-5
_ABOUT_AS_GOOD = 1.01
_MOST_PACE_ROUNDS = 20
_SETTLED_CHANGE = 0.005
# Kernels work in tiles, so even the next batch size can cost a quarter more.
_LARGER_BATCH = 1.2
_GOLDEN_RATIO = 0.6180339887


def shape_of(plan: Plan) -> Shape:
    decodes = plan.kinds.count("decode")
    if decodes == len(plan.kinds):
        return Shape(decodes, sum(plan.context_tokens), 0, 0, 0)
    members = zip(plan.kinds, plan.new_tokens, plan.context_tokens, strict=True)
    prompts = [(new, context) for kind, new, context in members if kind != "decode"]
    decode_context = sum(plan.context_tokens) - sum(context for _, context in prompts)
    pairs = sum(new * (context + new / 2) for new, context in prompts)
    return Shape(decodes, decode_context, len(prompts), sum(new for new, _ in prompts), pairs)


class _Arithmetic(NamedTuple):
    """In tokens through the layers. A trace whose batch hardly varies cannot price these, but the model's sizes can."""

    head_tokens: float
    """Of the output head, for one sequence."""
    pair_tokens: float
    """Of attention, for one query and key."""

    @classmethod
    def of(cls, db: Connection, instance: str) -> "_Arithmetic":
        query = """
            SELECT
                if(layer_parameters > 0, greatest(head_parameters, 0) / layer_parameters, 0) AS head_tokens,
                if(layer_parameters > 0, 2.0 * greatest(attention_width, 0) / layer_parameters, 0) AS pair_tokens
            FROM _instances WHERE instance = ?
        """
        return cls(**row(db, query, instance))


class _Misses:
    """What the fit and the pace leave unexplained in the recorded steps of one kind."""

    def __init__(self, fitted_ns: Floats, ratios: Floats) -> None:
        order = np.argsort(fitted_ns, kind="stable")
        self._fitted_ns, self._ratios = fitted_ns[order].tolist(), ratios[order].tolist()
        self._width = min(max(len(order) // 3, _MIN_NEIGHBOURS), _NEIGHBOURS, len(order))

    def draw_ns(self, fitted_ns: float, draw: float) -> float:
        first = min(max(bisect_left(self._fitted_ns, fitted_ns) - self._width // 2, 0), len(self._ratios) - self._width)
        like = sorted(range(first, first + self._width), key=self._ratios.__getitem__)[int(draw * self._width)]
        # A hiccup that doubled a short step would not double a long one.
        return float((self._ratios[like] - 1) * min(self._fitted_ns[like], fitted_ns))


class StepTimes:
    def __init__(self, db: Connection, instances: list[str], origin_ns: int) -> None:
        middles_ns, busy_ns, shapes = recorded_steps(db, instances, origin_ns)
        has_prompt = shapes[:, 2] > 0
        if not has_prompt.any():
            raise TracekitError("a what-if needs steps that ran prompts, and this trace has none")
        self.most = Shape(*shapes.max(axis=0))
        self.least_prompt_tokens = shapes[has_prompt, 3].min()
        arithmetic = _Arithmetic.of(db, instances[0])
        self._prices, fitted_ns, self._pace = _fit_with_pace(shapes, middles_ns, busy_ns, arithmetic)
        ratios = busy_ns / self._pace.of_steps / fitted_ns
        kinds = {True: has_prompt, False: has_prompt if has_prompt.all() else ~has_prompt}
        self._misses = {kind: _Misses(fitted_ns[chosen], ratios[chosen]) for kind, chosen in kinds.items()}

    def duration_ns(self, shape: Shape, start_ns: float, draw: float) -> int:
        """`start_ns` is in the recording. `draw`, from 0 to 1, picks among the like steps, from fast to slow."""
        usual_ns = self._prices.step_ns(shape)
        usual_ns += self._misses[shape.prompt_seqs > 0].draw_ns(usual_ns, draw)
        return max(round(usual_ns * self._pace.slowness_at(start_ns + usual_ns / 2)), 1)

    def novelty(self, shape: Shape) -> str | None:
        """How a step lies outside those recorded, if it does."""
        if shape.decode_seqs > _LARGER_BATCH * self.most.decode_seqs:
            return f"larger batches than the largest recorded, of {self.most.decode_seqs:.0f}"
        if shape.prompt_tokens > 1.5 * self.most.prompt_tokens:
            return f"more prompt tokens than the most recorded in a step, {self.most.prompt_tokens:,.0f}"
        if 0 < shape.prompt_tokens < self.least_prompt_tokens / 1.5:
            return f"fewer prompt tokens than the fewest recorded in a step, {self.least_prompt_tokens:,.0f}"
        return None


def draws(seed: int) -> Iterator[float]:
    """Evenly spread from the start, so that a short replay is less lucky or unlucky than random numbers would be."""
    return ((0.5 + seed * 2**0.5 + number * _GOLDEN_RATIO) % 1 for number in count())


def _fit_with_pace(
    shapes: Floats, middles_ns: Floats, busy_ns: Floats, arithmetic: _Arithmetic
) -> tuple[Prices, Floats, Pace]:
    """Each in turn. Batches grow while the device is slow, so one fit alone would blame their size for it."""
    batches, steady_ns = np.where(shapes[:, 2] > 0, 0, shapes[:, 0]), busy_ns
    for _ in range(_MOST_PACE_ROUNDS):
        prices, fitted_ns = _fit(shapes, steady_ns, arithmetic, _find_knee_tokens(shapes, steady_ns, arithmetic))
        pace = Pace(middles_ns, busy_ns, fitted_ns, batches)
        before_ns, steady_ns = steady_ns, busy_ns / pace.of_steps
        if np.abs(steady_ns / before_ns - 1).max() < _SETTLED_CHANGE:
            break
    return prices, fitted_ns, pace


def _find_knee_tokens(shapes: Floats, busy_ns: Floats, arithmetic: _Arithmetic) -> int:
    """The lowest of those that fit best. All between the largest batch and the shortest prompt can tie."""
    kinds = np.flatnonzero(shapes[:, 2] > 0), np.flatnonzero(shapes[:, 2] == 0)
    sample = np.concatenate([steps[:: len(steps) // _KNEE_SAMPLE_STEPS + 1] for steps in kinds])
    shapes, busy_ns = shapes[sample], busy_ns[sample]
    weights = _weights(shapes) ** 2
    fits_ns = {knee: _fit(shapes, busy_ns, arithmetic, knee)[1] for knee in _KNEES_TOKENS}
    errors = {knee: np.average(np.abs(np.log(ns / busy_ns)), weights=weights) for knee, ns in fits_ns.items()}
    least = min(errors.values())
    # So that noise does not invent one, it must gain more in a short trace, as in the Bayesian information criterion.
    effective_steps = weights.sum() ** 2 / (weights**2).sum()
    if errors[0] <= least * max(_ABOUT_AS_GOOD, effective_steps ** (1 / effective_steps)):
        return 0
    return next(knee for knee, error in errors.items() if error <= least + _TIED_ERROR)


def _fit(shapes: Floats, busy_ns: Floats, arithmetic: _Arithmetic, knee_tokens: int) -> tuple[Prices, Floats]:
    """With what those prices make of each step."""
    decode_seqs, context_tokens, prompt_seqs, prompt_tokens, pairs = shapes.T
    has_prompt, tokens = prompt_seqs > 0, np.maximum(decode_seqs + prompt_tokens, knee_tokens)
    tokens += arithmetic.head_tokens * (decode_seqs + prompt_seqs) + arithmetic.pair_tokens * (context_tokens + pairs)
    features = np.column_stack([np.ones(len(shapes)), decode_seqs, context_tokens, has_prompt, pairs, tokens])
    if has_prompt.sum() < MIN_STEPS_FOR_PAIRS:
        features[:, [3, 4]] = 0
    if (pairs <= _MIN_PAIRS_PER_TOKEN * prompt_tokens).all():
        features[:, 4] = 0
    prices = fit_prices(features, busy_ns, _weights(shapes))
    step, decode_seq, context_token, having_a_prompt, pair, token = prices.tolist()
    head, any_pair = token * arithmetic.head_tokens, token * arithmetic.pair_tokens
    return Prices(
        step=step,
        decode_seq=decode_seq + head,
        decode_context_token=context_token + any_pair,
        prompt_token=0,
        prompt_pair=pair + any_pair,
        having_a_prompt=having_a_prompt,
        prompt_seq=head,
        token=token,
        knee_tokens=knee_tokens,
    ), features @ prices


def _weights(shapes: Floats) -> Floats:
    """Steps with prompts are few and decide most, so as a group they weigh as much as the others."""
    has_prompt = shapes[:, 2] > 0
    return np.sqrt(np.where(has_prompt, 1 / has_prompt.mean(), 1 / max(1 - has_prompt.mean(), 1e-9)))
