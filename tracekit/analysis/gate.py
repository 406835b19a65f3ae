"""Whether a comparison should stop a release: when it is worse by more than noise, and when it is too small to tell."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tracekit.analysis.noise import FALSE_ALARM_SHARE, GROSS_RATIO, Shift
from tracekit.present.numbers import count, percent, series
from tracekit.store.database import Connection, row

FAILED = "failed_share"

_LEAST_REQUESTS = 10
# A metric in which a rise to this many times would pass for noise is not really checked.
_BLIND_RATIO = 2
_LEAST_FAILED_RISE = 0.01
_MOST_NAMED = 4


class Counts(NamedTuple):
    requests: int
    failed: int


def counts(db: Connection) -> Counts:
    """A request that was still open when the recording ended did not fail. One that a gateway turned away did."""
    query = """
        WITH turned_away AS (SELECT count(*) FROM _outside_failures WHERE request_no IS NULL)
        SELECT
            count(*) + (FROM turned_away) AS requests,
            count(*) FILTER (status NOT IN ('ok', 'unfinished') OR broke) + (FROM turned_away) AS failed
        FROM (SELECT status, request_no IN (SELECT request_no FROM _outside_failures) AS broke FROM requests)
    """
    return Counts(**row(db, query))


def fails_more(before: Counts, after: Counts) -> bool:
    from scipy.special import bdtrc  # It is slow to import.

    if after.failed / after.requests - before.failed / before.requests < _LEAST_FAILED_RISE:
        return False
    # With no change, each failure falls on a side in proportion to that side's requests.
    after_share = after.requests / (before.requests + after.requests)
    return bool(bdtrc(after.failed - 1, before.failed + after.failed, after_share) < FALSE_ALARM_SHARE)


def judge(
    shifts: Mapping[str, Shift | None], labels: Mapping[str, str], before: Counts, after: Counts, tolerance: float
) -> dict[str, Any]:
    """`shifts` has each metric that either side shows, turned so that more is worse."""
    known = {metric: shift for metric, shift in shifts.items() if shift}
    detectable = {metric: max(shift.noise_ratio - 1, tolerance) for metric, shift in known.items()}
    blind_ratio, gross_ratio = (max(ratio, 1 + tolerance) for ratio in (_BLIND_RATIO, GROSS_RATIO))
    checked = [metric for metric, shift in known.items() if shift.noise_ratio < blind_ratio]
    is_few = min(before.requests, after.requests) < _LEAST_REQUESTS
    worse = [] if is_few else [metric for metric, shift in known.items() if shift.direction(tolerance) > 0]

    def named(metrics: list[str], with_ratios: bool = True) -> str:
        if with_ratios:
            metrics = sorted(metrics, key=lambda metric: -known[metric].ratio)
        words = [labels[one] + (f" ({known[one].ratio:.2f} times)" if with_ratios else "") for one in metrics]
        return series(
            words if len(words) <= _MOST_NAMED + 1 else [*words[:_MOST_NAMED], f"{len(words) - _MOST_NAMED} more"]
        )

    sentences = [f"Worse by more than noise: {named(worse)}."] if worse else []
    if fails_more(before, after):
        worse = [FAILED, *worse]
        sentences.insert(
            0, "More requests failed: {1:,} of {0:,} before, and {3:,} of {2:,} after.".format(*before, *after)
        )
    if worse:
        outcome = "worse"
    elif is_few or not any("_p50_" in metric for metric in checked):
        outcome = "cannot_tell"
        sentences.append(
            f"With {count(before.requests, 'request')} before and {after.requests:,} after, even a doubling of every "
            "median could pass for noise. Record more requests, or replay one load on both sides."
        )
    elif gross := [one for one, shift in known.items() if "_p99_" not in one and shift.ratio >= gross_ratio]:
        outcome = "cannot_tell"
        sentences.append(
            f"There is a rise in {named(gross)}, but latency swings as much within the sides. "
            "Compare longer or steadier ones."
        )
    else:
        outcome = "pass"
        finest = min(checked, key=detectable.__getitem__)
        seen = [one for one in dict.fromkeys(["ttft_p50_ms", "tpot_p50_ms", finest]) if one in checked]
        rises = series(f"{percent(detectable[one])} in {labels[one]}" for one in seen)
        sentences.append(
            "Nothing is worse by more than noise, given how many metrics were tested. "
            f"A change of {rises} would have shown."
        )
        if blind := [metric for metric in shifts if metric not in checked]:
            sentences.append(f"Too noisy or too few to show a doubling: {named(blind, with_ratios=False)}.")
        if risen := [metric for metric, shift in known.items() if shift.ratio >= blind_ratio]:
            sentences.append(f"Worth a longer run: {named(risen)}.")
    return {"outcome": outcome, "summary": " ".join(sentences), "worse": worse, "detectable": detectable}
