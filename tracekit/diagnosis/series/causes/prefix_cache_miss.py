"""The cache supplied far less than at other times, or than in the baseline. Alone, a low rate proves nothing."""

import numpy as np

from tracekit.diagnosis.facts import Advice, Explanation, Fact
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.ledger.series import Reason
from tracekit.model.series import Count, Gauge, ratio, total
from tracekit.model.step_cost import Floats

_USEFUL_SHARE, _FALLEN_SHARE = 0.25, 0.5
_LEAST_INTERVALS = 3


def _hit_shares(account: Account) -> Floats:
    return ratio(account.series[Count.CACHED_TOKENS], account.series[Count.INPUT_TOKENS])


def _usual_share(account: Account, fleet: Fleet) -> float:
    """Without a baseline, that of its first third. A rate that rises is a cache warming up."""
    if fleet.baseline:
        return float(ratio(fleet.baseline.total(Count.CACHED_TOKENS), fleet.baseline.total(Count.INPUT_TOKENS)))
    shares = _hit_shares(account)
    earlier = shares[np.isfinite(shares)][: max(len(shares) // 3, _LEAST_INTERVALS)]
    return float(np.median(earlier)) if len(earlier) >= _LEAST_INTERVALS else np.nan


def _claim(account: Account, fleet: Fleet) -> Floats:
    series, usual, shares = account.series, _usual_share(account, fleet), _hit_shares(account)
    has_fallen = np.zeros(len(series), bool)
    for spell in series.spells((shares <= _FALLEN_SHARE * usual) & (usual >= _USEFUL_SHARE)):
        has_fallen[spell] = bool(fleet.baseline) or len(shares[spell]) >= _LEAST_INTERVALS
    avoidable = np.where(has_fallen, ratio(usual - shares, 1 - shares), 0)
    waits_s = account.take_waits(account.with_backlog(avoidable), [one for one in Reason if one != Reason.HELD])
    return np.nan_to_num(series[Count.PREFILL_S]) * avoidable + waits_s


def _explain(case: SeriesCase) -> Explanation:
    is_off, usual = case.typical(Gauge.PREFIX_CACHING) == 0, _usual_share(case.worst, case.fleet)
    values = {
        "share": float(ratio(case.total(Count.CACHED_TOKENS), case.total(Count.INPUT_TOKENS))),
        "usual_share": usual,
        "when": "in the baseline" if case.fleet.baseline else "earlier",
        "cost_ns": case.cost_ns,
    }
    summary = "Prefix caching is off, where {when} it supplied {usual_share} of prompt tokens."
    advice = Advice(
        Fact("Use {caching}.", caching=case.flag("prefix_caching")),
        Fact("Hashing costs a little host time, and users can detect each other's prompts unless salted."),
    )
    if not is_off:
        summary = "The cache supplied {share} of prompt tokens, against {usual_share} {when}."
        move = (
            "Look at what changed then: the start of the prompts, the routing, or so many prefixes that they evict "
            "each other. If the traffic itself has less in common, add capacity."
        )
        advice = Advice(Fact(move), Fact("Routing by prefix balances load less evenly."))
    computed = Fact(
        "The engine computed {tokens:,.0f} prompt tokens then.",
        tokens=total(case.worst.series.computed_tokens[case.then]),
    )
    said = Fact(summary + " That cost requests {cost_ns}, if prompts share as much as they did.", **values)
    return Explanation(said, case.seen(computed, Count.INPUT_TOKENS), [], advice)


CAUSE = SeriesCause(name="prefix_cache_miss", claim=_claim, explain=_explain, is_a_root=True, is_a_wait=True)
