"""Fits a step cost, and the device's changing pace, to recorded steps. docs/ledger.md gives the method."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.model.step_cost import Arithmetic, Curve, Floats, Shape, StepCost

Indices = NDArray[np.intp]

# Fewer prompt steps than this cannot tell the cost of attention, or of having a prompt, from the cost of a token.
_MIN_PROMPT_STEPS = 8
# In shorter contexts attention costs next to nothing, so a fitted price for it would be taken from the tokens'.
_MIN_PAIRS_PER_TOKEN = 64
_KNOTS_PER_DOUBLING = 2
_TILE_TOKENS = (64, 128, 256)
_MOST_STEPS_OF_A_SIZE = 64
# How far a curve is expected to leave a straight line from one knot to the next, as a share of the step.
_USUAL_BEND = 0.03
_STEEPENING = 0.75
_LEAST_NOISE = 1e-4
_TIE_BREAK = 0.3
_ROBUST_ROUNDS, _PACE_ROUNDS = 5, 3
_MOST_PAIRS = 3000
_PACE_STEPS = 15
# A smaller change of pace is noise, or a bend that the curves have yet to follow. Likewise for a jump.
_CLEAR_LOG_RATIO = 0.15
_MIN_CROSSINGS = 3
# A jump this large is believed on fewer crossings, since a batch that has grown past it may never shrink again.
CLIFF_RATIO = 1.5
_NEAR_STEPS, _MOST_CROSSINGS_SHARE = 5, 0.75
# With fewer steps that decode without drafts, what drafts cost cannot be told from the rest.
_MIN_PLAIN_STEPS = 8
# Unless the drafts of a stream change by this share from step to step.
_LEAST_DRAFT_CHANGE = 0.05


class Fit(NamedTuple):
    cost: StepCost
    pace: Floats
    """For each step: how many times longer than usual those around it took for their work."""


def fit_steps(shapes: Floats, busy_ns: Floats, arithmetic: Arithmetic) -> Fit:
    """`shapes` has a `Shape` in each row, in order of time.

    Batches grow while a device is slow, and a curve that is free to bend would blame their size for it. So if the
    pace changes, its spells are found by another way, and the curves are fitted with those taken out.
    """
    work = Shape(*shapes.T)
    jumps, chosen = _jumps(work, busy_ns), _some_of_each_size(work)

    def fit_without(log_pace: Floats) -> tuple[StepCost, Floats]:
        steady_ns = busy_ns / np.exp(log_pace * (np.abs(log_pace) > _CLEAR_LOG_RATIO))
        cost = _fit(Shape(*shapes[chosen].T), steady_ns[chosen], arithmetic, jumps)
        return cost, _log_pace(busy_ns / np.maximum(cost.ns(work), 1))

    cost, log_pace = fit_without(np.zeros(len(busy_ns)))
    if np.abs(log_pace).max() > _CLEAR_LOG_RATIO:
        log_pace = _log_pace(busy_ns / _by_neighbours(work, busy_ns, jumps))
        log_pace -= np.median(log_pace)
        for _ in range(_PACE_ROUNDS):
            cost, log_pace = fit_without(log_pace)
    return Fit(_extended(cost, work), np.exp(log_pace))


def token_ns_beyond(cost: StepCost, most_tokens: float) -> tuple[float, float]:
    """The least and the most that a token can be expected to cost, in a step larger than any recorded.

    The least is the steepest slope up to the largest step. The most is that step's whole cost over its tokens, which
    is the slope if reading the weights hides wholly behind the arithmetic.
    """
    least_ns = max(cost.token_ns(most_tokens * share, most_tokens) for share in (1 / 2, 1 / 4, 1 / 16))
    whole_ns = cost.ns(Shape(0, 0, 1, most_tokens, 0)) - cost.having_a_prompt_ns
    return least_ns, max(whole_ns / most_tokens, least_ns)


def fit_prices(features: Floats, measured: Floats, is_apart: NDArray[np.bool_], priors: Floats) -> Floats:
    """Non-negative least squares on relative error, with Huber weights against hiccups.

    The rows where `is_apart` holds have a noise of their own. Each row of `priors`, times the prices, should be about
    0, give or take 1.
    """
    from scipy.optimize import nnls  # Slow to import, and `--help` has no use for it.

    prices, is_used = np.zeros(features.shape[1]), features.any(axis=0)
    relative, priors = features[:, is_used] / measured[:, None], priors[:, is_used]
    scale = relative.max(axis=0)
    rows = np.column_stack([relative / scale, np.ones(len(measured))])
    priors = np.column_stack([priors / scale, np.zeros(len(priors))])
    weights, prior_weights = np.full(len(measured), 1 / _USUAL_BEND), np.ones(len(priors))
    for _ in range(_ROBUST_ROUNDS):
        weighted = np.vstack([rows * weights[:, None], priors * prior_weights[:, None]])
        # A square root of the normal equations. A QR would start BLAS threads, which crawl on cores that are shared.
        squares, axes = np.linalg.eigh(np.einsum("ij,ik->jk", weighted, weighted))
        reduced = np.sqrt(np.maximum(squares, 1e-14 * squares[-1]))[:, None] * axes.T
        solution, _ = nnls(reduced[:, :-1], reduced[:, -1], maxiter=100 * len(scale))
        misses = np.abs(np.einsum("ij,j", rows[:, :-1], solution) - 1)
        prior_weights = 1 / np.maximum(np.abs(priors[:, :-1] @ solution), 1)  # One sharp bend beats many soft ones.
        for kind in (kind for kind in (is_apart, ~is_apart) if kind.any()):
            noise = max(1.5 * float(np.median(misses[kind])), _LEAST_NOISE)
            weights[kind] = 1 / np.sqrt(noise * np.maximum(misses[kind], noise))
    prices[is_used] = solution / scale
    return prices


def size_class(amount: Floats) -> Floats:
    classes: Floats = np.floor(_KNOTS_PER_DOUBLING * np.log2(np.maximum(amount, 1)))
    return classes


def _by_neighbours(work: Shape, busy_ns: Floats, jumps: list[float]) -> Floats:
    """Each step's time, fitted only to how it differs from the step before, which had its pace."""
    has_prompt = work.prompt_seqs > 0
    columns = [np.ones(len(busy_ns)), *work, has_prompt, work.decode_context_tokens * has_prompt]
    columns.append((work.draft_tokens > 0) & (work.draft_tokens == 0).any())
    features = np.column_stack([*columns, *(work.seqs > size for size in jumps)])
    changed = np.flatnonzero((np.diff(work.tokens + work.draft_tokens) != 0) | (np.diff(work.seqs) != 0))
    return by_differences(features, busy_ns, changed, changed + 1)


def by_differences(features: Floats, busy_ns: Floats, earlier: Indices, later: Indices) -> Floats:
    """Each row's time by straight lines, fitted only to how the rows of some pairs differ, and so blind to pace."""
    relative, stride = features / busy_ns[:, None], len(earlier) // _MOST_PAIRS + 1
    ties = np.diag(_TIE_BREAK * relative.max(axis=0))[1:]
    priors = np.vstack([ties, (relative[later[::stride]] - relative[earlier[::stride]]) / _USUAL_BEND])
    # Differences leave the scale open, so one more row fixes it.
    prices = fit_prices(relative.mean(axis=0, keepdims=True), np.ones(1), np.zeros(1, dtype=bool), priors)
    fitted_ns: Floats = np.maximum(features @ prices, 1e-9 * busy_ns)
    return fitted_ns


def _fit(work: Shape, busy_ns: Floats, arithmetic: Arithmetic, jumps: list[float]) -> StepCost:
    has_prompt = work.prompt_seqs > 0
    has_many = has_prompt.sum() >= _MIN_PROMPT_STEPS
    has_long = (work.prompt_pairs > _MIN_PAIRS_PER_TOKEN * work.prompt_tokens).any()
    drafts_vary = ((work.draft_tokens == 0) & (work.decode_seqs > 0)).sum() >= _MIN_PLAIN_STEPS
    plain = {
        "step_ns": np.ones(len(busy_ns)),
        "having_a_prompt_ns": has_prompt * has_many,
        "context_token_ns": work.decode_context_tokens,
        "mixed_context_token_ns": work.decode_context_tokens * has_prompt * has_many,
        "prompt_token_ns": work.prompt_tokens,
        "prompt_pair_ns": work.prompt_pairs * (has_many and has_long),
        "having_drafts_ns": (work.draft_tokens > 0) * drafts_vary,
        "draft_token_ns": work.draft_tokens * (drafts_vary or _drafts_come_and_go(work)),
    }
    tokens, seqs = (
        _Ramps(amount, busy_ns, may_bend=len(busy_ns) >= _MIN_PROMPT_STEPS)
        for amount in (arithmetic.tokens_in(work), work.seqs)
    )
    cliffs = np.clip(work.seqs[:, None] - np.array(jumps), 0, 1)
    tiles = np.maximum(work.tokens[:, None] - 1, 0) // np.array(_TILE_TOKENS) * has_many
    parts = [np.column_stack(list(plain.values())), tokens.features, seqs.features, cliffs, tiles]
    features = np.hstack(parts)
    of_tokens, of_seqs, of_cliffs, of_tiles, _ = np.cumsum([part.shape[1] for part in parts])
    # Where the steps cannot tell two prices apart, the cost goes to the step or to the token.
    ties = np.diag(_TIE_BREAK * (features / busy_ns[:, None]).max(axis=0))
    ties = np.delete(ties, [0, *range(of_tokens, of_seqs)], axis=0)
    priors = [ties, tokens.bends(of_tokens, len(ties.T)), seqs.bends(of_seqs, len(ties.T))]
    prices = fit_prices(features, busy_ns, has_prompt, np.vstack(priors))
    jumps_ns = dict(zip(jumps, prices[of_cliffs:of_tiles].tolist(), strict=True))
    return StepCost(
        **dict(zip(plain, prices.tolist(), strict=False)),
        by_tokens=tokens.curve(prices[of_tokens:of_seqs], {}),
        by_seqs=seqs.curve(prices[of_seqs:of_cliffs], jumps_ns),
        jumps_ns=tuple(jumps_ns.items()),
        tiles_ns=tuple(tile for tile in zip(_TILE_TOKENS, prices[of_tiles:].tolist(), strict=True) if tile[1]),
        arithmetic=arithmetic,
    )


def _drafts_come_and_go(work: Shape) -> bool:
    """Whether batches of one size differ in their drafts, as with n-grams. A draft model gives each stream as many."""
    per_seq = (work.draft_tokens / np.maximum(work.decode_seqs, 1))[work.draft_tokens > 0]
    if len(per_seq) < _MIN_PLAIN_STEPS:
        return False
    return bool(np.median(np.abs(np.diff(np.log(per_seq)))) > _LEAST_DRAFT_CHANGE)


def _extended(cost: StepCost, work: Shape) -> StepCost:
    """Past the largest step, a straight curve goes straight on. One that was getting steeper goes on steeper still."""
    most_tokens, end = float(work.tokens.max()), float(cost.arithmetic.tokens_in(work).max())
    least_ns, most_ns = token_ns_beyond(cost, most_tokens)
    was_steepening = cost.token_ns(most_tokens / 16, most_tokens / 4) < _STEEPENING * least_ns
    shows_slope = most_tokens / 8 > work.seqs.max()  # Among batch sizes, a token's cost and a sequence's are one.
    token_ns = (least_ns * most_ns) ** 0.5 if was_steepening and shows_slope else least_ns
    curve = cost.by_tokens
    if end < curve.amounts[-2] + 1:
        return cost
    slope = curve.at(end + 1) - curve.at(end) + token_ns - cost.token_ns(1e6 * end, 2e6 * end)
    end_ns = curve.at(end)
    extended = Curve((*curve.amounts[:-1], end, 2 * end), (*curve.ns[:-1], end_ns, end_ns + max(slope, 0) * end))
    return replace(cost, by_tokens=extended)


class _Ramps:
    """A curve's unknowns: its slope from each knot to the next. The last spans a doubling, as it is extrapolated."""

    def __init__(self, amount: Floats, busy_ns: Floats, *, may_bend: bool) -> None:
        classes = size_class(amount)
        inner = np.arange(_KNOTS_PER_DOUBLING, float(size_class(amount.max() / 2)) + 1) * may_bend
        self.knots = np.unique([0, *np.round(2 ** (inner[inner > 0] / _KNOTS_PER_DOUBLING))])
        self.features = self._ramps(amount)
        seen = np.unique(classes)
        self._usual_ns = np.interp(size_class(self.knots), seen, [np.median(busy_ns[classes == one]) for one in seen])

    def bends(self, first_column: int, num_columns: int) -> Floats:
        rows = np.zeros((len(self.knots) - 1, num_columns))
        for number, (left, knot) in enumerate(pairwise(self.knots)):
            weight = (knot - left) / self._usual_ns[number + 1] / _USUAL_BEND
            rows[number, first_column + number :][:2] = -weight, weight
        return rows

    def curve(self, slopes: Floats, jumps_ns: dict[float, float]) -> Curve:
        amounts = np.unique([*self.knots, *jumps_ns, *(after + 1 for after in jumps_ns)])
        amounts = np.append(amounts, 2 * amounts[-1] + 1)
        ns = self._ramps(amounts) @ slopes + sum(jump_ns * (amounts > after) for after, jump_ns in jumps_ns.items())
        return Curve(tuple(amounts.tolist()), tuple(ns.tolist()))

    def _ramps(self, amount: Floats) -> Floats:
        ramps: Floats = np.clip(amount[:, None] - self.knots, 0, np.diff(self.knots, append=np.inf))
        return ramps


def _jumps(work: Shape, busy_ns: Floats) -> list[float]:
    """The batch sizes after which one more sequence makes decoding clearly slower, each time that it comes or goes."""
    seqs, log_ns = work.seqs[work.prompt_seqs == 0], np.log(busy_ns[work.prompt_seqs == 0])
    by_one = np.abs(np.diff(seqs)) == 1
    smaller, rises = np.minimum(seqs[:-1], seqs[1:])[by_one], (np.diff(log_ns) * np.diff(seqs))[by_one]
    sizes, crossings = np.unique(smaller[rises > _CLEAR_LOG_RATIO], return_counts=True)
    jumps = [
        size for size in sizes[crossings >= _MIN_CROSSINGS].tolist()
        if np.quantile(rises[smaller == size], 0.25) > _CLEAR_LOG_RATIO
    ]  # fmt: skip
    return sorted({*jumps, *_cliffs(seqs, log_ns)})


def _cliffs(seqs: Floats, log_ns: Floats) -> list[float]:
    """The sizes that part fast steps from slow ones. A change of pace does not, since the batch lags behind it."""
    changes = np.diff(seqs) != 0
    rises = (np.diff(log_ns) * np.sign(np.diff(seqs)))[changes]
    ends = np.sort(np.column_stack([seqs[:-1], seqs[1:]])[changes], axis=1)
    order = np.argsort(seqs, kind="stable")
    seqs, log_ns = seqs[order], log_ns[order]
    sizes, firsts = np.unique(seqs, return_index=True)
    bounds, found = np.append(firsts, len(seqs)), []
    for number in range(1, len(sizes)):
        size, larger, at = sizes[number - 1], sizes[number], bounds[number]
        crossings = rises[(ends[:, 0] <= size) & (ends[:, 1] > size)]
        is_steep = len(crossings) > 0 and np.mean(crossings > np.log(CLIFF_RATIO)) >= _MOST_CROSSINGS_SHARE
        if is_steep and _NEAR_STEPS <= at <= len(seqs) - _NEAR_STEPS:
            below = slice(min(bounds[number - 1], at - _NEAR_STEPS), at)
            above = slice(at, max(bounds[number + 1], at + _NEAR_STEPS))
            rise = np.quantile(log_ns[above], 0.1) - np.quantile(log_ns[below], 0.9)
            if rise > np.log(CLIFF_RATIO * larger / max(size, 1)) - _CLEAR_LOG_RATIO:
                found.append(float(size))
    return found


def _some_of_each_size(work: Shape) -> Indices:
    """So that a few small steps count beside thousands of large ones, and the fit costs the same on any trace."""
    sizes = (size_class(work.tokens) * 1000 + size_class(work.seqs)) * 2 + (work.prompt_seqs > 0)
    order = np.argsort(sizes, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1)
    return np.concatenate([group[:: len(group) // _MOST_STEPS_OF_A_SIZE + 1] for group in groups])


def running_pace(ratios: Floats) -> Floats:
    return np.exp(_log_pace(ratios))


def _log_pace(ratios: Floats) -> Floats:
    """A running median, which follows a sudden change and ignores a hiccup."""
    from scipy.ndimage import median_filter  # Slow to import.

    if len(ratios) < _PACE_STEPS:
        return np.zeros(len(ratios))
    log_pace: Floats = median_filter(np.log(ratios), _PACE_STEPS)
    return log_pace
