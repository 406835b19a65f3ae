"""What a step costs, by its work. The ledger splits mixed steps with this, and a replay times its steps with it."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Shape(NamedTuple):
    """A step's work, or with arrays, many steps'. A query-key pair is the unit of attention's cost."""

    decode_seqs: Any
    decode_context_tokens: Any
    prompt_seqs: Any
    prompt_tokens: Any
    prompt_pairs: Any
    draft_tokens: Any = 0
    """Speculative tokens, beyond the one that each decoding sequence has."""

    @property
    def seqs(self) -> Any:
        return self.decode_seqs + self.prompt_seqs

    @property
    def tokens(self) -> Any:
        return self.decode_seqs + self.prompt_tokens

    @property
    def without_prompts(self) -> "Shape":
        return self._replace(prompt_seqs=0, prompt_tokens=0, prompt_pairs=0)


class Arithmetic(NamedTuple):
    """In tokens through the layers. A trace whose batch hardly varies cannot price these, but the model's sizes can."""

    head_tokens: float = 0
    """Of the output head, for one sequence."""
    pair_tokens: float = 0
    """Of attention, for one query and key."""

    def tokens_in(self, shape: Shape) -> Any:
        pairs = shape.decode_context_tokens + shape.prompt_pairs
        return shape.tokens + self.head_tokens * shape.seqs + self.pair_tokens * pairs


class Curve(NamedTuple):
    """Straight lines through rising points, from 0. The last line goes on for ever."""

    amounts: tuple[float, ...] = (0, 1)
    ns: tuple[float, ...] = (0, 0)

    def at(self, amount: Any) -> Any:
        amounts, ns = self
        if isinstance(amount, np.ndarray):
            last_slope = (ns[-1] - ns[-2]) / (amounts[-1] - amounts[-2])
            return np.interp(amount, amounts, ns) + last_slope * np.maximum(amount - amounts[-1], 0)
        right = bisect_right(amounts, amount, 1, len(amounts) - 1)  # A replay asks this at every step.
        share = (amount - amounts[right - 1]) / (amounts[right] - amounts[right - 1])
        return ns[right - 1] + share * (ns[right] - ns[right - 1])


_FLAT, _UNKNOWN_SIZES = Curve(), Arithmetic()


@dataclass(frozen=True, kw_only=True)
class StepCost:
    """No part is negative, so more work never takes less time."""

    step_ns: float
    having_a_prompt_ns: float = 0
    """Engines often have a faster path for steps of decodes alone."""
    context_token_ns: float = 0
    mixed_context_token_ns: float = 0
    """Beyond that, in a step with a prompt, where decodes may go through a slower attention kernel."""
    prompt_token_ns: float = 0
    """Beyond what any token costs."""
    prompt_pair_ns: float = 0
    having_drafts_ns: float = 0
    draft_token_ns: float = 0
    by_tokens: Curve = _FLAT
    """Of prompts and decodes alike. Often flat at first, while arithmetic hides behind reading the weights."""
    by_seqs: Curve = _FLAT
    """It may jump, as where a batch outgrows the largest CUDA graph."""
    jumps_ns: tuple[tuple[float, float], ...] = ()
    """Those jumps, by the largest batch below each."""
    tiles_ns: tuple[tuple[int, float], ...] = ()
    """By a tile's size in tokens. Matrix kernels work on whole tiles, so one more token can cost as much as a tile."""
    arithmetic: Arithmetic = _UNKNOWN_SIZES

    def ns(self, shape: Shape) -> Any:
        return (
            self.step_ns
            + (self.having_a_prompt_ns + self.mixed_context_token_ns * shape.decode_context_tokens)
            * (shape.prompt_seqs > 0)
            + self.context_token_ns * shape.decode_context_tokens
            + self.prompt_token_ns * shape.prompt_tokens
            + self.prompt_pair_ns * shape.prompt_pairs
            + self.having_drafts_ns * (shape.draft_tokens > 0)
            + self.draft_token_ns * shape.draft_tokens
            + self.by_tokens.at(self.arithmetic.tokens_in(shape))
            + self.by_seqs.at(shape.seqs)
            + sum(tile_ns * ((shape.tokens - 1) // size) for size, tile_ns in self.tiles_ns)
        )

    def token_ns(self, from_tokens: float, to_tokens: float) -> float:
        """What a token adds to a prompt's chunk between two sizes, attention apart."""
        rise_ns = self.ns(Shape(0, 0, 1, to_tokens, 0)) - self.ns(Shape(0, 0, 1, from_tokens, 0))
        return float(rise_ns / (to_tokens - from_tokens))
