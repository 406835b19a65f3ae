"""For spans without steps: the step cost and the engine's settings, from each request's times. See docs/whatif.md."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tracekit.model.cost_fit import fit_prices
from tracekit.model.step_cost import Curve, Floats, Shape, StepCost
from tracekit.prediction.step_times import Lean, batch_doubt

_MIN_REQUESTS = 8
_BUDGETS = [2**power for power in range(4, 18)]
_ABOUT_AS_GOOD, _PLAUSIBLE = 1.02, 1.5
_MIN_SPLIT_PROMPTS = 3
# Where nothing shows a limit, it is taken to be out of reach.
_UNSEEN = {"max_seqs": 1024, "num_blocks": 10**7, "block_size": 16}
_AT_LIMIT_SHARE = 0.85
_HELD_BACK_SHARE = 0.2
_CACHED_RATIO = 0.7
_LEAST_DOUBT, _DOUBT_PER_DOUBLING = 0.04, 0.02


class Inference(NamedTuple):
    step_times: "InferredTimes"
    settings: dict[str, Any]
    inferred: dict[str, Any]
    """Those of the settings that the requests' times suggested."""
    requests: dict[int, dict[str, int]]
    """By `request_no`, the columns that a replay should take in place of the spans' own."""


@dataclass(frozen=True)
class InferredTimes:
    """Request times show what prompts cost at the recorded chunk size, and not how that cost bends.

    A chunk's arithmetic may add to a decode step, or hide behind its reading of the weights. Both fit equally well.
    """

    cost: StepCost
    """Half-way between the two."""
    extremes: tuple[StepCost, StepCost]
    chunk_tokens: float
    most_seqs: float
    least_doubt: float

    def duration_ns(self, shape: Shape, start_ns: float, draw: float, lean: Lean = 0) -> int:
        if not lean:
            return max(round(float(self.cost.ns(shape))), 1)
        doubt = self.least_doubt + batch_doubt(shape, self.most_seqs)
        if shape.prompt_seqs:
            doubt += _DOUBT_PER_DOUBLING * abs(np.log2(shape.tokens / self.chunk_tokens))
        extreme_ns = (max if lean > 0 else min)(cost.ns(shape) for cost in self.extremes)
        return max(round(float(extreme_ns * (1 + doubt) ** lean)), 1)

    def novelty(self, shape: Shape) -> str | None:
        if shape.decode_seqs > 1.2 * self.most_seqs:
            return f"larger batches than the most that ran at once, {self.most_seqs:.0f}"
        if shape.prompt_tokens > 2 * self.chunk_tokens:
            return f"more prompt tokens than a typical chunk had, about {self.chunk_tokens:,.0f}"
        return None


def infer(requests: list[dict[str, Any]], recorded: Mapping[str, Any]) -> Inference | None:
    """`recorded` is the user's word for the settings. None if too few requests have their times."""
    needed = ("scheduled_ns", "first_token_ns", "last_token_ns", "output_tokens")
    timed = [r for r in requests if all(r[name] for name in needed) and r["first_token_ns"] > r["scheduled_ns"]]
    if sum(r["last_token_ns"] > r["first_token_ns"] and r["output_tokens"] > 1 for r in timed) < _MIN_REQUESTS:
        return None
    times, mixes_steps = _Times(timed), any(request["mixes_steps"] for request in timed)
    budgets = [budget for budget in _BUDGETS if budget > times.most_running or budget == _BUDGETS[-1]]
    if "token_budget" in recorded:
        budgets = [recorded["token_budget"]]
    fits = {budget: times.fit(budget, mixes_steps=mixes_steps) for budget in budgets}
    least_error = min(error for _, error, _ in fits.values())
    split_tokens = times.least_split_tokens()
    if plausible := {b: fit for b, fit in fits.items() if b < split_tokens and fit[1] <= _PLAUSIBLE * least_error}:
        fits, least_error = plausible, min(error for _, error, _ in plausible.values())
    budget = next(budget for budget, (_, error, _) in fits.items() if error <= _ABOUT_AS_GOOD * least_error)
    cost, error, chunk_tokens = fits[budget]
    inferred = {"token_budget": budget, **times.limit(recorded.get("block_size", _UNSEEN["block_size"]))}
    policy = "decode_first" if mixes_steps else "prefill_first"
    usual = {**_UNSEEN, "policy": policy, "chunked_prefill": True, "prefix_caching": True}
    usual["max_seqs"] = max(_UNSEEN["max_seqs"], times.most_running)
    halfway, hidden = (_hiding(cost, share, chunk_tokens, times.most_running) for share in (0.5, 1))
    # Some spans start the queue only when the running step ends, and the replay has that wait of its own.
    frontend_ns = np.quantile([(r["queued_ns"] or r["start_ns"]) - r["start_ns"] for r in timed], 0.1)
    return Inference(
        InferredTimes(halfway, (cost, hidden), chunk_tokens, times.most_running, max(_LEAST_DOUBT, error / 2)),
        usual | inferred | dict(recorded),
        {name: setting for name, setting in inferred.items() if name not in recorded},
        {
            request["request_no"]: {"queued_ns": request["start_ns"] + round(frontend_ns), "cached_tokens": int(cached)}
            for request, cached in zip(timed, times.cached_tokens, strict=True)
        },
    )


def _hiding(added: StepCost, share: float, chunk_tokens: float, most_seqs: int) -> StepCost:
    """The same cost for a chunk of that size, if its arithmetic hides behind this share of a step's fixed cost."""
    hidden_ns = share * added.step_ns
    token_ns = added.prompt_token_ns + hidden_ns / chunk_tokens
    if hidden_ns <= token_ns * most_seqs or chunk_tokens <= most_seqs:  # Decodes alone would have shown that bend.
        return added
    knee_tokens = hidden_ns / token_ns
    return replace(added, prompt_token_ns=0, by_tokens=Curve((0, knee_tokens, knee_tokens + 1), (0, 0, token_ns)))


class _Times:
    """What was going on between each two moments at which some request changed its state."""

    def __init__(self, requests: list[dict[str, Any]]) -> None:
        origin_ns = min(request["start_ns"] for request in requests)
        names = ("start_ns", "scheduled_ns", "first_token_ns", "last_token_ns")
        moments = np.array([[request[name] - origin_ns for name in names] for request in requests], dtype=np.float64)
        queued = np.array([(request["queued_ns"] or request["start_ns"]) - origin_ns for request in requests])
        moments[:, 0] = np.minimum(queued, moments[:, 1])
        self._edges_ns, places = np.unique(moments, return_inverse=True)
        self._queued, self._scheduled, self._first, self._last = places.reshape(moments.shape).T
        self._lengths_ns = np.diff(self._edges_ns)
        self._inputs, cached, self._outputs = (
            np.array([request[name] or 0 for request in requests], dtype=np.float64)
            for name in ("input_tokens", "cached_tokens", "output_tokens")
        )
        self._fresh = np.maximum(self._inputs - cached, 1)
        if all(request["cached_tokens"] is None for request in requests):
            self._fresh = np.ceil(self._fresh * self._unseen_misses())
        self.cached_tokens = self._inputs - self._fresh
        self._pairs = self._fresh * (self._inputs - self._fresh / 2)
        self._running = self._level(self._scheduled, self._last, 1)
        self.most_running = round(self._running.max())

    def fit(self, budget: int, *, mixes_steps: bool) -> tuple[StepCost, float, float]:
        """The cost under this budget, its typical relative error, and the size of a typical token's chunk.

        Each prefill and each stream gives one equation: its length is its steps, and the prompt work done meanwhile.
        """
        prefill, stream = (self._scheduled, self._first), (self._first, self._last)
        prefill_ns, stream_ns = (self._edges_ns[end] - self._edges_ns[start] for start, end in (prefill, stream))
        streams, contexts = self._level(*stream, 1), self._level(*stream, self._inputs + self._outputs / 2)
        tokens, pairs = (self._level(*prefill, work / prefill_ns) for work in (self._fresh, self._pairs))
        room = np.maximum(budget - mixes_steps * self._total(*prefill, streams) / prefill_ns, 1)
        chunks = np.ceil(np.maximum(self._total(*prefill, tokens), self._fresh) / room - 1e-6)
        prompt_steps = self._level(*prefill, chunks / prefill_ns) / np.maximum(self._level(*prefill, 1), 1)

        def rows(extent: tuple[Any, Any], ns: Floats, decoding_steps: Floats, other_steps: Floats) -> Floats:
            each = (decoding_steps * self._total(*extent, level) / np.maximum(ns, 1) for level in (streams, contexts))
            work = (self._total(*extent, level) for level in (tokens, pairs))
            return np.column_stack([decoding_steps + other_steps, *each, *work])

        skipped = self._total(*stream, prompt_steps) * (not mixes_steps)
        is_stream = (stream_ns > 0) & (self._outputs > 1)
        features = np.maximum(
            np.vstack([
                rows(prefill, prefill_ns, chunks * mixes_steps, chunks * (not mixes_steps)),
                rows(stream, stream_ns, self._outputs - 1, skipped)[is_stream],
            ]),
            0,
        )  # fmt: skip
        measured_ns = np.concatenate([prefill_ns, stream_ns[is_stream]])
        is_prefill = np.arange(len(measured_ns)) < len(prefill_ns)
        ties = np.diag((features / measured_ns[:, None]).max(axis=0))[[1, 2, 4]]
        prices = fit_prices(features, measured_ns, is_prefill, ties)
        step_ns, seq_ns, context_ns, token_ns, pair_ns = prices.tolist()
        cost = StepCost(
            step_ns=step_ns,
            by_seqs=Curve((0, 1), (0, seq_ns)),
            context_token_ns=context_ns,
            prompt_token_ns=token_ns,
            prompt_pair_ns=pair_ns,
        )
        misses = np.abs(features @ prices / measured_ns - 1)
        error = np.mean([np.minimum(misses[kind], 0.3).mean() for kind in (is_prefill, ~is_prefill)])
        chunk_tokens = np.average(np.maximum(self._total(*prefill, tokens), 1) / chunks, weights=self._fresh)
        return cost, float(error), float(chunk_tokens)

    def least_split_tokens(self) -> float:
        """A stream ends only with a step. So if one ended well inside a long prefill, that took several steps."""
        starts_ns, firsts_ns, ends_ns = (self._edges_ns[at] for at in (self._scheduled, self._first, self._last))
        step_ns = np.quantile(((ends_ns - firsts_ns) / np.maximum(self._outputs - 1, 1))[self._outputs > 1], 0.1)
        margins_ns, ends_ns = np.maximum((firsts_ns - starts_ns) / 10, 2 * step_ns), np.sort(ends_ns)
        is_split = np.searchsorted(ends_ns, firsts_ns - margins_ns) > np.searchsorted(ends_ns, starts_ns + margins_ns)
        prefill = self._scheduled, self._first
        tokens = self._total(*prefill, self._level(*prefill, self._fresh / (firsts_ns - starts_ns)))[is_split]
        return float(np.quantile(tokens, 0.25)) if len(tokens) >= _MIN_SPLIT_PROMPTS else np.inf

    def limit(self, block_size: int) -> dict[str, int]:
        """Requests that wait while no prompt runs wait for a slot, or if the number running varies, for blocks."""
        waited_ns = self._level(self._queued, self._scheduled, 1) * self._lengths_ns
        held_ns = waited_ns * (self._level(self._scheduled, self._first, 1) < 0.5) * (self._running > 0.5)
        typical_ns = np.median(self._edges_ns[self._first] - self._edges_ns[self._scheduled])
        if held_ns.sum() <= _HELD_BACK_SHARE * typical_ns * len(self._first):
            return {}
        by_running = np.bincount(self._running.round().astype(int), held_ns)
        if by_running.max() >= _AT_LIMIT_SHARE * held_ns.sum():
            return {"max_seqs": int(by_running.argmax())}
        first_ns, last_ns = self._edges_ns[self._first], self._edges_ns[self._last]
        pace = self._outputs / np.maximum(last_ns - first_ns, 1) * (last_ns > first_ns)
        grown = self._level(self._first, self._last, pace) * self._edges_ns[1:]
        grown -= self._level(self._first, self._last, pace * first_ns)
        held_tokens = self._level(self._scheduled, self._last, self._inputs + block_size / 2) + grown
        usual_tokens = np.quantile(held_tokens, 0.5, weights=held_ns, method="inverted_cdf")
        return {"num_blocks": int(max(usual_tokens, (self._inputs + self._outputs).max()) // block_size) + 1}

    def _unseen_misses(self) -> Floats:
        """The share of each prompt that was computed. One that ran far faster than most must have hit the cache."""
        prefill = self._scheduled, self._first
        prefill_ns = self._edges_ns[self._first] - self._edges_ns[self._scheduled]
        token_ns = prefill_ns / self._total(*prefill, self._level(*prefill, self._fresh / prefill_ns))
        ratios = token_ns / np.quantile(token_ns, 0.5, weights=self._fresh, method="inverted_cdf")
        return np.where(ratios < _CACHED_RATIO, ratios, 1)

    def _level(self, starts: Any, ends: Any, amounts: Any) -> Floats:
        """The sum of the amounts in force in each interval."""
        changes = np.zeros(len(self._edges_ns))
        np.add.at(changes, starts, amounts)
        np.subtract.at(changes, ends, amounts)
        return np.cumsum(changes)[:-1]

    def _total(self, starts: Any, ends: Any, level: Floats) -> Floats:
        """A level's integral over each request's extent."""
        running = np.concatenate([[0], np.cumsum(level * self._lengths_ns)])
        totals: Floats = running[ends] - running[starts]
        return totals
