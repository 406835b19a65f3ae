"""What metrics and logs tell of an instance: no single request, only totals and readings for each interval."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tracekit.model.step_cost import Floats

Mask = NDArray[np.bool_]
"""Some of an instance's intervals."""
Origin = Literal["metrics", "log"]


class Gauge(StrEnum):
    """As it was at an interval's end."""

    RUNNING = "running"
    WAITING = "waiting"
    HELD = "held"
    """Those of the waiting that wait for something other than room, such as a grammar."""
    KV_SHARE = "kv_share"
    MAX_SEQS = "max_seqs"
    TOKEN_BUDGET = "token_budget"
    KV_TOKENS = "kv_tokens"
    BLOCK_SIZE = "block_size"
    PREFIX_CACHING = "prefix_caching"


SETTINGS = (Gauge.MAX_SEQS, Gauge.TOKEN_BUDGET, Gauge.KV_TOKENS, Gauge.BLOCK_SIZE, Gauge.PREFIX_CACHING)


class Count(StrEnum):
    """Added during an interval. Most engines add a request's times only when it ends."""

    REQUESTS = "requests"
    ABORTED = "aborted"
    FAILED = "failed"
    REFUSED = "refused"
    INPUT_TOKENS = "input_tokens"
    CACHED_TOKENS = "cached_tokens"
    OUTPUT_TOKENS = "output_tokens"
    DRAFTED_TOKENS = "drafted_tokens"
    ACCEPTED_TOKENS = "accepted_tokens"
    PREEMPTIONS = "preemptions"
    STEPS = "steps"
    GAPS = "gaps"
    GAP_S = "gap_s"
    QUEUE_S = "queue_s"
    PREFILL_S = "prefill_s"
    DECODE_S = "decode_s"
    TTFT_S = "ttft_s"
    E2E_S = "e2e_s"


class Spread(StrEnum):
    """What has a histogram. All but the last are in seconds."""

    TTFT = "ttft"
    ITL = "itl"
    TPOT = "tpot"
    E2E = "e2e"
    PREFILL = "prefill"
    STEP_TOKENS = "step_tokens"


class Range(NamedTuple):
    low: float
    likely: float
    high: float
    """Infinite past a histogram's last bound."""


class Buckets(NamedTuple):
    """So many values lay above `low` and at most at `high`. The two are equal for a value that is known exactly."""

    low: Floats
    high: Floats
    number: Floats
    interval: NDArray[np.intp]

    @classmethod
    def pooled(cls, parts: Iterable[Self]) -> Self:
        nothing = (np.empty(0), np.empty(0), np.empty(0), np.empty(0, np.intp))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))

    def where(self, is_kept: NDArray[np.bool_]) -> Self:
        return type(self)(self.low[is_kept], self.high[is_kept], self.number[is_kept], self.interval[is_kept])

    def within(self, chosen: Mask) -> Self:
        return self.where(chosen[self.interval])

    def above(self, bound: float) -> Self:
        """Those that surely are."""
        return self.where((self.low >= bound) & (self.high > bound))

    @property
    def middles(self) -> Floats:
        return np.where(np.isfinite(self.high), (self.low + self.high) / 2, self.low)

    @property
    def total(self) -> float:
        return float(self.number.sum())

    def quantile(self, share: float) -> Range:
        """The likely value takes those in a bucket to be evenly spread, as Prometheus does."""
        wanted = share * self.total
        low, high = (self._first_to_reach(edge, wanted) for edge in (self.low, self.high))
        before, through = (self.number[self.high <= edge].sum() for edge in (low, high))
        if high == np.inf or through <= before:
            return Range(low, low, high)
        return Range(low, float(low + (high - low) * (wanted - before) / (through - before)), high)

    def _first_to_reach(self, edges: Floats, wanted: float) -> float:
        order = np.argsort(edges)
        return float(edges[order][min(int(np.cumsum(self.number[order]).searchsorted(wanted)), len(edges) - 1)])


@dataclass(frozen=True, eq=False, kw_only=True)
class Series:
    """Each array has an entry for each interval, in order. What is not known is NaN."""

    instance: str
    name: str
    """What an operator calls it."""
    engine: str
    origin: Origin
    length_s: Floats
    end_ns: NDArray[np.int64] | None
    """Since the epoch. None if nothing says when the readings were taken."""
    has_zone: bool = True
    """Otherwise its times were taken to be in the local one."""
    is_a_part: bool = False
    """Whether it is one of a server's data-parallel engines."""
    is_since_start: bool = False
    """Whether its one interval is the server's whole life."""
    values: Mapping[Gauge | Count, Floats]
    spreads: Mapping[Spread, Buckets] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    estimated: frozenset[Gauge | Count] = frozenset()
    """What the engine did not give as such, and was worked out."""

    def __len__(self) -> int:
        return len(self.length_s)

    def __getitem__(self, quantity: Gauge | Count) -> Floats:
        return self.values[quantity] if quantity in self.values else np.full(len(self), np.nan)

    def has(self, quantity: Gauge | Count) -> bool:
        return bool(np.isfinite(self[quantity]).any())

    def buckets(self, spread: Spread) -> Buckets:
        return self.spreads.get(spread) or Buckets.pooled([])

    def is_called(self, place: str | None) -> bool:
        """By its name, its address with or without the port, or that of the server that it is a part of."""
        names = (self.instance, self.name, self.instance.rpartition(":")[0], self.name.partition("/")[0])
        return bool(place) and place in names

    def during(self, since_ns: int | None, until_ns: int | None) -> Mask:
        """The intervals that overlap that time. All, if there is no clock."""
        if self.start_ns is None or self.end_ns is None:
            return np.ones(len(self), bool)
        return (self.end_ns > (since_ns or 0)) & (self.start_ns < (np.inf if until_ns is None else until_ns))

    def spells(self, chosen: Mask) -> list[slice]:
        """Of chosen intervals that follow each other, with no silence between them."""
        follows = chosen[:-1] & chosen[1:]
        if self.end_ns is not None:
            follows &= np.diff(self.end_ns) <= 2e9 * self.length_s[1:]
        firsts, lasts = (
            np.flatnonzero(chosen & ~joins) for joins in (np.append(False, follows), np.append(follows, False))
        )
        return [slice(int(first), int(last) + 1) for first, last in zip(firsts, lasts, strict=True)]

    @property
    def start_ns(self) -> NDArray[np.int64] | None:
        return None if self.end_ns is None else self.end_ns - (np.nan_to_num(self.length_s) * 1e9).astype(np.int64)

    @property
    def computed_tokens(self) -> Floats:
        """Of prompts."""
        return np.maximum(self[Count.INPUT_TOKENS] - np.nan_to_num(self[Count.CACHED_TOKENS]), 0)


def total(values: Floats) -> float:
    """Of those that are known. NaN if none is."""
    return float(np.nansum(values)) if np.isfinite(values).any() else np.nan


def ratio(above: Floats | float, below: Floats | float) -> Floats:
    """NaN where it cannot be divided."""
    return np.divide(above, np.where(np.greater(below, 0), below, np.nan))


def known(number: float | Floats) -> float | None:
    return float(number) if np.isfinite(number) else None
