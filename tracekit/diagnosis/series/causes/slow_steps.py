"""The same work took longer than on a peer, at another time, or in the baseline."""

import numpy as np

from tracekit.diagnosis.facts import Advice, Explanation, Fact
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.diagnosis.series.pace import slowdowns
from tracekit.ledger.series import Reason
from tracekit.model.series import Count, Gauge
from tracekit.model.step_cost import Floats

_SLOWER_THAN_PEERS, _SLOWER_THAN_USUAL = 1.2, 1.5
_LEAST_INTERVALS, _LEAST_SPELL_INTERVALS, _LEAST_SPELL_S = 3, 2, 15
_USUAL_SHARE = 0.4
_WAITS_FOR_ROOM = [reason for reason in Reason if reason != Reason.HELD]


def against_peers(account: Account, fleet: Fleet) -> float:
    """Its typical slowdown. NaN if too little of the work was alike."""
    found = slowdowns(account, [(peer, np.ones(len(peer.series), bool)) for peer in fleet.peers(account)])
    found = found[np.isfinite(found)]
    # A log's gaps rest on two readings of the number running, so it takes more of them.
    least = _LEAST_INTERVALS * (1 if account.series.has(Count.GAP_S) else 4)
    return float(np.median(found)) if len(found) >= least else np.nan


def _against_usual(account: Account, fleet: Fleet) -> Floats:
    """In the spells that were slow, and 1 elsewhere."""
    positions = np.linspace(0, 1, len(account.series))
    # Whenever it was slow, either its start or its end is likely to have been sound.
    references = [[(account, positions <= _USUAL_SHARE)], [(account, positions >= 1 - _USUAL_SHARE)]]
    if fleet.baseline:
        references.append([(one, one.selected) for one in fleet.baseline.accounts if one.is_like(account)])
    found, spells = np.fmax.reduce([slowdowns(account, some) for some in references]), np.ones(len(account.series))
    for spell in account.series.spells(found >= _SLOWER_THAN_USUAL):
        if len(found[spell]) >= _LEAST_SPELL_INTERVALS and account.books.length_s[spell].sum() >= _LEAST_SPELL_S:
            spells[spell] = found[spell]
    return spells


def _lost(account: Account, slowdown: Floats) -> Floats:
    waits_s = account.take_waits(account.with_backlog((slowdown > 1).astype(float)), _WAITS_FOR_ROOM)
    return account.books.running_s * (1 - 1 / slowdown) + waits_s


def _claim_instance(account: Account, fleet: Fleet) -> Floats:
    slowdown = against_peers(account, fleet)
    return _lost(account, np.full(len(account.series), slowdown if slowdown >= _SLOWER_THAN_PEERS else 1))


def _claim_period(account: Account, fleet: Fleet) -> Floats:
    if against_peers(account, fleet) >= _SLOWER_THAN_PEERS:
        return np.zeros(len(account.series))
    return _lost(account, _against_usual(account, fleet))


def _explained(case: SeriesCase, summary: str, slowdown: float, move: str) -> Explanation:
    seen = Fact(
        "Its mean gap was {gap_ns}, with about {running:,.0f} running.",
        gap_ns=1e9 * case.typical(case.worst.books.gap_s),
        running=case.typical(Gauge.RUNNING),
    )
    said = Fact(summary, name=case.worst.series.name, times=slowdown, cost_ns=case.cost_ns)
    return Explanation(
        said, case.worked_out(seen), [], Advice(Fact(move), Fact("Its peers must carry its load meanwhile."))
    )


def _explain_instance(case: SeriesCase) -> Explanation:
    summary = (
        "The same work took about {times:.1f} times as long on {name} as on its peers, which cost requests "
        "{cost_ns}. That is a fault unless it has other hardware, settings or kinds of request."
    )
    move = "Drain it. Then compare its version, flags, device clocks and neighbours with a peer's."
    return _explained(case, summary, against_peers(case.worst, case.fleet), move)


def _explain_period(case: SeriesCase) -> Explanation:
    when = "in the baseline or at other times" if case.fleet.baseline else "at other times"
    summary = "The same work took about {times:.1f} times as long as " + when + ", which cost requests {cost_ns}."
    move = (
        "Look at what changed then: a deploy, the device's clocks and temperature, a neighbour, or the kind of "
        "request. If it lasts, drain and restart it."
    )
    return _explained(case, summary, case.typical(_against_usual(case.worst, case.fleet)), move)


SLOW_INSTANCE = SeriesCause(
    name="slow_instance", claim=_claim_instance, explain=_explain_instance, is_a_root=True, is_plain=lambda _: True
)
SLOW_PERIOD = SeriesCause(
    name="slow_period", claim=_claim_period, explain=_explain_period, is_a_root=True, is_plain=lambda _: True
)
