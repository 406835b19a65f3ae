"""The bad stretches of some series, in the columns of those of spans."""

from typing import Any

import numpy as np

from tracekit.diagnosis.facts import Period
from tracekit.diagnosis.incidents import worst_first
from tracekit.diagnosis.series.cause import SeriesCase
from tracekit.diagnosis.series.charges import charge, grave_spells, period_of, periods
from tracekit.diagnosis.series.figures import attainment, percentiles_ms
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.model.series import Count, Spread


def incidents(fleet: Fleet) -> list[dict[str, Any]]:
    """Worst first. The series must have a clock. The figures are of all requests then, hurt or not."""
    found = []
    for cause, case in charge(fleet):
        grave = [period for spell in grave_spells(case) if (period := period_of(*spell))]
        found += [_described(cause.name, case, period) for period in _joined(grave) or periods(case)]
    return worst_first(found)


def _joined(stretches: list[Period]) -> list[Period]:
    joined: list[Period] = []
    for period in sorted(stretches, key=lambda one: one.start_ns):
        if joined and period.start_ns <= joined[-1].end_ns:
            joined[-1] = Period(joined[-1].start_ns, max(joined[-1].end_ns, period.end_ns))
        else:
            joined.append(period)
    return joined


def _described(cause: str, case: SeriesCase, period: Period) -> dict[str, Any]:
    during = {one: one.selected & one.series.during(period.start_ns, period.end_ns) for one in case.costs}
    part = SeriesCase(case.fleet, {account: costs_s * during[account] for account, costs_s in case.costs.items()})
    then = Fleet([Account(one.series, during[one]) for one in part.accounts], case.fleet.targets)
    met, requests = attainment(then), then.total(Count.REQUESTS)
    return {
        **vars(period),
        "cause": cause,
        "instances": [account.series.instance for account in part.accounts],
        "instance_names": [account.series.name for account in part.accounts],
        "cost_ns": part.cost_ns,
        "requests": round(requests) if np.isfinite(requests) else None,
        "first_arrival_ns": period.start_ns,
        "missed": met["violated"] if met else 0,
        "unanswered": int(np.nansum([then.total(Count.FAILED), then.total(Count.REFUSED)])),
        "ttft_ms": percentiles_ms(then.buckets(Spread.TTFT)),
        "tpot_ms": percentiles_ms(then.buckets(Spread.TPOT)),
    }
