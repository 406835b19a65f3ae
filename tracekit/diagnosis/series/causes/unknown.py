"""Streams stalled, or the engine made no token, and the series do not say why."""

import numpy as np

from tracekit.diagnosis.facts import Advice, Explanation, Fact
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.causes.prefill_interference import freezes_many, gap_evidence
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.diagnosis.series.stalls import other_gaps, stalls_s
from tracekit.model.series import Count, Gauge, Mask
from tracekit.model.step_cost import Floats

_LEAST_STILL_S = 10


def standstills(account: Account) -> Mask:
    """Requests were running at both ends, and no token came between."""
    series, still = account.series, np.zeros(len(account.series), bool)
    is_running = series[Gauge.RUNNING] > 0
    is_still = (
        is_running & np.append(False, is_running[:-1]) & (series[Count.OUTPUT_TOKENS] + series[Count.INPUT_TOKENS] == 0)
    )
    for spell in series.spells(is_still) if account.source.counts_tokens_live else ():
        still[spell] = series.length_s[spell].sum() >= _LEAST_STILL_S
    return still


def _claim(account: Account, _: Fleet) -> Floats:
    still = standstills(account)
    if not still.any():
        # A preempted request's gap is counted when it runs again, which may be intervals later.
        is_preempting = account.with_backlog((account.series[Count.PREEMPTIONS] > 0).astype(float)) > 0
        return np.where(is_preempting, 0, stalls_s(account, other_gaps(account)))
    # The gaps that span a standstill are counted after it.
    return account.books.running_s * still + account.take_waits(account.with_backlog(still.astype(float)))


def _explain(case: SeriesCase) -> Explanation:
    still_s = float(case.worst.series.length_s[standstills(case.worst) & case.worst.selected].sum())
    summary = "Streams stalled for {cost_ns} in all. The metrics do not show why: pauses and prompts both do that."
    if still_s:
        summary = (
            "The engine made no token for {still_ns} while requests ran, which cost them {cost_ns}. It hung, or was "
            "busy with one very long prompt."
        )
    advice = Advice(Fact("{how}", how=case.worst.source.get_spans), Fact("Tracing costs a little host time and disk."))
    return Explanation(
        Fact(summary, cost_ns=case.cost_ns, still_ns=1e9 * still_s), gap_evidence(other_gaps, case), [], advice
    )


def _is_plain(case: SeriesCase) -> bool:
    return freezes_many(other_gaps, case) or bool((standstills(case.worst) & case.worst.selected).any())


CAUSE = SeriesCause(name="unknown", claim=_claim, explain=_explain, is_a_root=True, is_plain=_is_plain)
