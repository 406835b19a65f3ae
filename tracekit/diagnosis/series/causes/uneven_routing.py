"""Requests waited on an instance that was sent more than its peers, while they had room."""

from collections.abc import Callable

import numpy as np

from tracekit.diagnosis.facts import Advice, Explanation, Fact
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.causes.queueing import queue_evidence
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.model.series import Count, Gauge, ratio, total
from tracekit.model.step_cost import Floats

_FAVOURED = 1.5
# Peers have room if they lose this much less to waiting.
_ROOMY_SHARE = 0.2


def _load(account: Account) -> Floats:
    """Requests if they are counted, or else output tokens. A second, if the length of an interval is known."""
    series = account.series
    sent = series[Count.REQUESTS if series.has(Count.REQUESTS) else Count.OUTPUT_TOKENS]
    if series.has(Count.REQUESTS) and account.books.is_sampled:
        open_ = series[Gauge.RUNNING] + series[Gauge.WAITING]
        sent = np.maximum(sent + np.diff(open_, prepend=open_[0]), 0)
    return sent if series.end_ns is None else ratio(sent, series.length_s)


def _waiting(account: Account) -> Floats:
    waiting_s = account.books.waiting_s + account.books.backlog_s
    return waiting_s if account.series.end_ns is None else ratio(waiting_s, account.series.length_s)


def _of_peers(account: Account, fleet: Fleet, of: Callable[[Account], Floats]) -> Floats:
    """Their mean, in each of its intervals."""
    values = np.array([peer.at_times_of(account, of(peer)) for peer in fleet.peers(account)])
    return ratio(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))


def _claim(account: Account, fleet: Fleet) -> Floats:
    if not fleet.peers(account) or not _waiting(account).any():
        return np.zeros(len(account.series))
    own, peers = _load(account), _of_peers(account, fleet, _load)
    is_beside_room = _of_peers(account, fleet, _waiting) < _ROOMY_SHARE * _waiting(account)
    is_favoured = np.zeros(len(own), bool)
    # One interval's arrivals are mostly chance, so a whole spell of waiting is judged at once.
    for spell in account.series.spells(is_beside_room):
        is_favoured[spell] = total(own[spell]) >= _FAVOURED * total(peers[spell])
    return account.take_waits(is_favoured)


def _explain(case: SeriesCase) -> Explanation:
    account, fleet = case.worst, case.fleet
    own, peers = (total(load[case.then]) for load in (_load(account), _of_peers(account, fleet, _load)))
    values = {"name": account.series.name, "cost_ns": case.cost_ns, "instances": len(fleet.peers(account)) + 1}
    summary = Fact(
        "{name} was sent {share} of the load of {instances:instance} while its peers had room, which cost requests "
        "{cost_ns}.",
        share=own / (own + peers * len(fleet.peers(account))),
        **values,
    )
    seen = Fact(
        "Typically {own:,.0f} were waiting there, and {peers:,.0f} on each peer.",
        own=case.typical(Gauge.WAITING),
        peers=case.typical(_of_peers(account, fleet, lambda peer: peer.series[Gauge.WAITING])),
    )
    move = Fact(
        "Route to the replica with the fewest open requests. Look for sticky sessions, a hot key, long-lived "
        "connections, wrong weights or a stale load figure. Another replica would not help."
    )
    advice = Advice(move, Fact("Spreading requests that share a prefix loses some cache hits."))
    return Explanation(summary, case.seen(seen) if seen.values["own"] else queue_evidence(case), [], advice)


CAUSE = SeriesCause(name="uneven_routing", claim=_claim, explain=_explain, is_a_root=True, is_a_wait=True)
