"""How long a step of any shape would take, from the steps that one trace holds.

A linear model gives the trend. What it misses, be that noise or a bend, comes from the recorded steps most like it.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from instrumented_engine.scheduling.plan import Plan
from tracekit.database import Connection
from tracekit.errors import TracekitError
from tracekit.sql.cost_model import fit_prices

_NEIGHBOURS = 24
_MIN_NEIGHBOURS = 3
_MIN_STEPS_FOR_PAIRS = 8
# Kernels work in tiles, so even the next batch size can cost a quarter more.
_LARGER_BATCH = 1.2
_GOLDEN_RATIO = 0.6180339887


class Shape(NamedTuple):
    decode_seqs: int
    decode_context_tokens: int
    prompt_seqs: int
    prompt_tokens: int
    prompt_pairs: float

    @classmethod
    def of(cls, plan: Plan) -> "Shape":
        decodes = plan.kinds.count("decode")
        if decodes == len(plan.kinds):
            return cls(decodes, sum(plan.context_tokens), 0, 0, 0)
        members = zip(plan.kinds, plan.new_tokens, plan.context_tokens, strict=True)
        prompts = [(new, context) for kind, new, context in members if kind != "decode"]
        decode_context = sum(plan.context_tokens) - sum(context for _, context in prompts)
        pairs = sum(new * (context + new / 2) for new, context in prompts)
        return cls(decodes, decode_context, len(prompts), sum(new for new, _ in prompts), pairs)


class StepTimes:
    def __init__(self, db: Connection, instances: list[str]) -> None:
        columns = db.execute(
            f"""
            SELECT busy_ns, {", ".join(Shape._fields)} FROM _steps
            WHERE list_contains(?, instance) AND busy_ns > 0 AND decode_seqs + prompt_seqs > 0 ORDER BY step_no
            """,
            [instances],
        ).fetchnumpy()
        table = np.column_stack([np.asarray(column, dtype=np.float64) for column in columns.values()])
        busy_ns, shapes = table[:, 0], table[:, 1:]
        has_prompt = shapes[:, 2] > 0
        if not has_prompt.any():
            raise TracekitError("a what-if needs steps that ran prompts, and this trace has none")
        self.most = Shape(*shapes.max(axis=0))
        self.least_prompt_tokens = shapes[has_prompt, 3].min()
        # Engines often have a faster path for steps of decodes alone, so having a prompt at all has a cost.
        features = np.column_stack([np.ones(len(table)), shapes[:, :2], has_prompt, shapes[:, 3:]])
        if has_prompt.sum() < _MIN_STEPS_FOR_PAIRS:
            features[:, [3, 5]] = 0
        self._prices = _fit(features, busy_ns, has_prompt)
        fitted_ns = features @ self._prices
        self._recorded = {}
        for is_prompt in (False, True):
            chosen = has_prompt == is_prompt if (has_prompt == is_prompt).any() else has_prompt
            order = np.argsort(fitted_ns[chosen], kind="stable")
            self._recorded[is_prompt] = fitted_ns[chosen][order].tolist(), (busy_ns / fitted_ns)[chosen][order].tolist()

    def duration_ns(self, shape: Shape, draw: float) -> int:
        """`draw`, from 0 to 1, picks among the like steps, from the fastest for its work to the slowest."""
        step, decode, context, prompt, token, pair = self._prices
        fitted_ns = step + decode * shape.decode_seqs + context * shape.decode_context_tokens
        if shape.prompt_seqs:
            fitted_ns += prompt + token * shape.prompt_tokens + pair * shape.prompt_pairs
        recorded_ns, ratios = self._recorded[shape.prompt_seqs > 0]
        width = min(max(len(ratios) // 3, _MIN_NEIGHBOURS), _NEIGHBOURS, len(ratios))
        first = min(max(bisect_left(recorded_ns, fitted_ns) - width // 2, 0), len(ratios) - width)
        like = sorted(range(first, first + width), key=ratios.__getitem__)[int(draw * width)]
        # A hiccup that doubled a short step would not double a long one.
        return max(round(fitted_ns + (ratios[like] - 1) * min(recorded_ns[like], fitted_ns)), 1)

    def novelty(self, shape: Shape) -> str | None:
        """How a step lies outside those recorded, if it does."""
        if shape.decode_seqs > _LARGER_BATCH * self.most.decode_seqs:
            return f"larger batches than the largest recorded, of {self.most.decode_seqs:.0f}"
        if shape.prompt_tokens > 1.5 * self.most.prompt_tokens:
            return f"more prompt tokens than the most recorded in a step, {self.most.prompt_tokens:,.0f}"
        if 0 < shape.prompt_tokens < self.least_prompt_tokens / 1.5:
            return f"fewer prompt tokens than the fewest recorded in a step, {self.least_prompt_tokens:,.0f}"
        return None


def draws() -> Iterator[float]:
    """Evenly spread from the start, so that a short replay is less lucky or unlucky than random numbers would be."""
    return ((0.5 + number * _GOLDEN_RATIO) % 1 for number in count())


def _fit(features: np.ndarray, busy_ns: np.ndarray, has_prompt: np.ndarray) -> list[float]:
    """Steps with prompts are few and decide most, so as a group they weigh as much as the others."""
    weights = np.sqrt(np.where(has_prompt, 1 / has_prompt.mean(), 1 / max(1 - has_prompt.mean(), 1e-9)))
    return fit_prices(features, busy_ns, weights).tolist()  # type: ignore[no-any-return]
