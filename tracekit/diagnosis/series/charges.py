"""Charges each cause, decides which cost enough to report, and finds when they did."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracekit.diagnosis.episodes import episodes
from tracekit.diagnosis.facts import Period
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.causes import SERIES_CAUSES
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.diagnosis.significance import (
    BADLY_HURT_STEPS,
    ECHO_SHARE,
    HURT_STEPS,
    MISSED_SHARE,
    TIME_SHARE,
    TTFT_SHARE,
)
from tracekit.model.series import Count, Gauge, Spread, ratio, total
from tracekit.model.step_cost import Floats

# A spell is grave if requests lost this share of their time for so long. A shorter one is a burst, as on any day.
_GRAVE_SHARE, _LEAST_SPELL_S, _LEAST_SPELL_INTERVALS = 0.3, 20, 2
_LEAST_HURT, _LEAST_BACKLOG = 10, 3
_OVERSHOOT_SHARE = 0.5


class Charged(NamedTuple):
    cause: SeriesCause
    case: SeriesCase


class Spell(NamedTuple):
    account: Account
    intervals: slice


def charge(fleet: Fleet) -> list[Charged]:
    """Those that are to be reported, costliest first."""
    found = _significant(fleet, SERIES_CAUSES)
    # A root that is not reported must give back the waiting that it took.
    kept = [cause for cause in SERIES_CAUSES if not cause.is_a_root or any(one.cause is cause for one in found)]
    return found if len(kept) == len(SERIES_CAUSES) else _significant(fleet, kept)


def _significant(fleet: Fleet, causes: Sequence[SeriesCause]) -> list[Charged]:
    for account in fleet.accounts:
        account.unclaimed = dict(account.books.waits)
    charged = []
    for cause in causes:
        costs = {one: np.maximum(cause.claim(one, fleet), 0) * one.selected for one in fleet.accounts}
        if (case := SeriesCase(fleet, costs)).cost_ns:
            charged.append(Charged(cause, case))
    charged.sort(key=lambda one: -one.case.cost_ns)
    return [one for one in charged if _is_significant(one, charged[0].case.cost_ns)]


def grave_spells(case: SeriesCase) -> Iterator[Spell]:
    for account, costs_s in case.costs.items():
        books, series = account.books, account.series
        if not books.is_sampled:
            continue
        for spell in series.spells((costs_s > 0) & (costs_s >= _GRAVE_SHARE * books.request_s) & ~books.is_unwatched):
            is_long = len(costs_s[spell]) >= _LEAST_SPELL_INTERVALS and books.length_s[spell].sum() >= _LEAST_SPELL_S
            ended, open_ = total(series[Count.REQUESTS][spell]), series[Gauge.RUNNING] + series[Gauge.WAITING]
            is_crowd = np.fmax(ended, np.fmax.reduce(open_[spell])) >= _LEAST_HURT
            if is_long and is_crowd and not ratio(costs_s[spell].sum(), ended * books.step_s) < BADLY_HURT_STEPS:
                yield Spell(account, spell)


def periods(case: SeriesCase) -> list[Period]:
    """Those that hold its cost. None if the series have no clock."""
    parts = []
    for account in case.accounts:
        start_ns, end_ns, costs_s = account.series.start_ns, account.series.end_ns, case.costs[account]
        if start_ns is None or end_ns is None:
            return []
        parts.append((start_ns[costs_s > 0], end_ns[costs_s > 0], costs_s[costs_s > 0]))
    starts_ns, ends_ns, amounts = map(np.concatenate, zip(*parts, strict=True))
    origin_ns, whole = int(starts_ns.min()), whole_period(case.fleet) or Period(0, 0)
    found = episodes(1.0 * (starts_ns - origin_ns), 1.0 * (ends_ns - origin_ns), amounts, whole.end_ns - whole.start_ns)
    return [Period(origin_ns + round(one.start), origin_ns + round(one.end)) for one in found]


def whole_period(fleet: Fleet) -> Period | None:
    edges_ns = [period_of(account, account.selected) for account in fleet.accounts]
    if not all(edges_ns):
        return None
    return Period(min(one.start_ns for one in edges_ns if one), max(one.end_ns for one in edges_ns if one))


def period_of(account: Account, intervals: slice | np.ndarray) -> Period | None:
    start_ns, end_ns = account.series.start_ns, account.series.end_ns
    if start_ns is None or end_ns is None:
        return None
    return Period(int(start_ns[intervals].min()), int(end_ns[intervals].max()))


def _is_significant(charged: Charged, largest_ns: int) -> bool:
    case, fleet = charged.case, charged.case.fleet
    cost_s = case.cost_ns / 1e9
    if cost_s >= TIME_SHARE * fleet.total(lambda one: one.books.request_s):
        return True
    if charged.cause.is_a_wait and (_delays_first_tokens(case) or _has_a_backlog(case)):
        return True
    return case.cost_ns >= ECHO_SHARE * largest_ns and (charged.cause.is_plain(case) or any(grave_spells(case)))


def _delays_first_tokens(case: SeriesCase) -> bool:
    fleet, cost_s = case.fleet, case.cost_ns / 1e9
    if cost_s >= TTFT_SHARE * fleet.total(Count.TTFT_S):
        return bool(cost_s >= HURT_STEPS * case.worst.books.step_s * fleet.total(Count.REQUESTS))
    target_s, ttfts = (fleet.targets.ttft_ms or np.inf) / 1000, fleet.buckets(Spread.TTFT)
    late = ttfts.above(target_s)
    return bool(
        late.total > MISSED_SHARE * ttfts.total and cost_s >= _OVERSHOOT_SHARE * late.number @ (late.middles - target_s)
    )


def _has_a_backlog(case: SeriesCase) -> bool:
    """With few readings, the counters may cover days. A queue in the last one is why the user looked."""

    def is_backlog(account: Account, costs_s: Floats) -> bool:
        waiting, running = account.series[Gauge.WAITING][-1], account.series[Gauge.RUNNING][-1]
        return bool(
            costs_s[-1] >= account.books.backlog_s[-1] / 2 > 0
            and waiting >= max(_LEAST_BACKLOG, running / 2, min(running, _LEAST_HURT))
        )

    return any(is_backlog(*pair) for pair in case.costs.items())
