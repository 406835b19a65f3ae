"""The headline figures of some series, for all and for each instance, and how far they met the targets."""

from typing import Any

import numpy as np

from tracekit.diagnosis.series.causes.slow_steps import against_peers
from tracekit.diagnosis.series.charges import Charged, period_of, whole_period
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.model.series import Buckets, Count, Spread, known, ratio

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
_LATENCIES = (Spread.TTFT, Spread.ITL, Spread.TPOT, Spread.E2E)
_UNSERVED = {"aborted": Count.ABORTED, "failed": Count.FAILED, "refused": Count.REFUSED}


def metrics(fleet: Fleet) -> dict[str, Any]:
    """As for spans. Each percentile lies within its entry in `ranges`, whose upper end is null if there is none."""
    requests, statuses = _whole(fleet.total(Count.REQUESTS)), _statuses(fleet)
    period = whole_period(fleet)
    period_s = (period.end_ns - period.start_ns) / 1e9 if period else np.nan
    spreads = {f"{spread}_ms": fleet.buckets(spread) for spread in _LATENCIES}
    return {
        "source": fleet.origin,
        "predicted": False,
        "statuses": {
            name: number
            for name, number in {"ok": (requests or 0) - sum(statuses.values()), **statuses}.items()
            if number > 0
        },
        "requests": requests,
        "output_tokens_per_s": known(ratio(fleet.total(Count.OUTPUT_TOKENS), period_s)),
        **{name: percentiles_ms(buckets) for name, buckets in spreads.items()},
        "worst_gap_ms": None,
        "period_s": known(period_s),
        "idle_s": None,
        "ranges": {name: _ranges_ms(buckets) for name, buckets in spreads.items()},
    }


def percentiles_ms(buckets: Buckets) -> dict[str, float] | None:
    return (
        {name: 1000 * buckets.quantile(share).likely for name, share in _PERCENTILES.items()} if buckets.total else None
    )


def instance_table(fleet: Fleet, found: list[Charged]) -> list[dict[str, Any]]:
    """With the columns of that for spans."""
    rows = [_instance_row(account, fleet, found) for account in fleet.accounts]
    return sorted(rows, key=lambda row: (-row["cost_ns"], row["name"]))


def attainment(fleet: Fleet) -> dict[str, Any] | None:
    """Histograms do not say whether the same requests missed each target. So these are the numbers that are sure."""
    if not fleet.targets.given:
        return None
    statuses, report = _statuses(fleet), dict[str, Any]()
    unserved = statuses["failed"] + statuses["refused"]
    requests = int(np.nanmax([fleet.total(Count.REQUESTS), fleet.buckets(Spread.TTFT).total]))
    violated, in_doubt = 0, unserved + statuses["aborted"]
    for name, target_ms in fleet.targets.given.items():
        buckets = fleet.buckets(Spread(name))
        surely, possibly = buckets.above(target_ms / 1000).total, buckets.number[buckets.high > target_ms / 1000].sum()
        if name == "itl":  # The gaps may all be one request's, unless its mean is too long as well.
            surely = max(min(surely, 1), fleet.buckets(Spread.TPOT).above(target_ms / 1000).total)
        violated, in_doubt = max(violated, int(surely)), in_doubt + (int(possibly) if buckets.total else requests)
        report[name] = {"target_ms": target_ms, "violated": int(surely), "violators_phases_ns": {}}
    violated = min(max(violated, unserved), requests)
    met = min(max(requests - in_doubt, 0), requests - violated)
    undecided, period_s = requests - met - violated, metrics(fleet)["period_s"]
    is_known = bool(met or (violated and not undecided))
    return {
        "met": met,
        "violated": violated,
        "unserved": unserved,
        "undecided": undecided,
        "attainment": met / requests if is_known else None,
        "requests_per_s_within_target": met / period_s if is_known and period_s else None,
        **report,
    }


def _instance_row(account: Account, fleet: Fleet, found: list[Charged]) -> dict[str, Any]:
    alone, series = Fleet([account], fleet.targets), account.series
    costs_ns = {cause.name: round(1e9 * case.costs[account].sum()) for cause, case in found}
    period, met = period_of(account, account.selected), attainment(alone)
    return {
        "instance": series.instance,
        "name": series.name,
        "version": None,
        "requests": _whole(alone.total(Count.REQUESTS)),
        "not_ok": sum(_statuses(alone).values()),
        "start_ns": period and period.start_ns,
        "end_ns": period and period.end_ns,
        "ttft_ms": percentiles_ms(alone.buckets(Spread.TTFT)),
        "tpot_ms": percentiles_ms(alone.buckets(Spread.TPOT)),
        "cache_hit_share": known(ratio(alone.total(Count.CACHED_TOKENS), alone.total(Count.INPUT_TOKENS))),
        "missed": met and met["violated"],
        "pace": known(against_peers(account, fleet)),
        "pace_is_lower_bound": False,
        "cost_ns": sum(costs_ns.values()),
        "cause": max(costs_ns, key=costs_ns.__getitem__) if any(costs_ns.values()) else None,
    }


def _statuses(fleet: Fleet) -> dict[str, int]:
    return {name: _whole(fleet.total(count)) or 0 for name, count in _UNSERVED.items()}


def _ranges_ms(buckets: Buckets) -> dict[str, list[float | None]] | None:
    if not buckets.total:
        return None
    ranges = {name: buckets.quantile(share) for name, share in _PERCENTILES.items()}
    return {name: [1000 * one.low, known(1000 * one.high)] for name, one in ranges.items()}


def _whole(number: float) -> int | None:
    return round(number) if np.isfinite(number) else None
