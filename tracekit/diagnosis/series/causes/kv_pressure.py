"""Waiting while the KV pool was full, and preemption."""

import numpy as np

from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.causes.queueing import queue_evidence
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.diagnosis.series.stalls import other_gaps, stalls_s
from tracekit.ledger.series import FULL_POOL_SHARE, Reason
from tracekit.model.series import Count, Gauge, ratio, total
from tracekit.model.step_cost import Floats

# A request that is preempted always notices.
_PREEMPTED_SHARE, _LEAST_PREEMPTED = 0.025, 3


def _claim(account: Account, _: Fleet) -> Floats:
    series = account.series
    again_s = np.fmax(ratio(total(series[Count.PREFILL_S]), total(series[Count.REQUESTS])), account.books.step_s)
    preemptions = np.nan_to_num(series[Count.PREEMPTIONS])
    # Where the gauge is read often, it counts the preempted among the waiting.
    out_s = 0 if account.books.is_sampled else stalls_s(account, other_gaps(account)) * (preemptions > 0)
    return account.take_waits(reasons=[Reason.KV]) + preemptions * float(np.nan_to_num(again_s)) + out_s


def _preempts_many(case: SeriesCase) -> bool:
    fleet = case.fleet
    return bool(
        fleet.total(Count.PREEMPTIONS) >= np.fmax(_LEAST_PREEMPTED, _PREEMPTED_SHARE * fleet.total(Count.REQUESTS))
    )


def _pool_evidence(case: SeriesCase) -> list[Observation]:
    books, preemptions, requests = (
        case.worst.books,
        case.fleet.total(Count.PREEMPTIONS),
        case.fleet.total(Count.REQUESTS),
    )
    counted = "The engine counted {preemptions:preemption}" + (" for {requests:request}." if requests > 0 else ".")
    evidence = []
    if preemptions > 0:
        evidence = case.seen(Fact(counted, preemptions=int(preemptions), requests=int(np.nan_to_num(requests))))
    if books.is_sampled or case.most(Gauge.RUNNING) > 0:
        read = "KV use reached {share} of the pool, with about {running:,.0f} running."
        evidence += case.seen(Fact(read, share=case.most(Gauge.KV_SHARE), running=case.typical(Gauge.RUNNING)))
    if books.is_sampled and case.most(Gauge.KV_SHARE) < FULL_POOL_SHARE and not case.total(Count.PREEMPTIONS) > 0:
        blocked = (
            "Slots were free and few prompts ran, so most likely a large request did not fit and held up the rest."
        )
        evidence += case.worked_out(Fact(blocked))
    if not books.is_sampled:
        held = "Requests held about {share} of the pool of {tokens:,.0f} tokens, on average over the whole period."
        evidence += case.worked_out(
            Fact(held, share=min(books.mean_kv_share or np.nan, 1), tokens=case.typical(Gauge.KV_TOKENS))
        )
    return evidence


def _explain(case: SeriesCase) -> Explanation:
    advice = Advice(
        Fact(
            "Raise {blocks}, or add a replica. A larger {slots} would not help; a smaller one stops the preemptions.",
            blocks=case.flag("num_blocks"),
            slots=case.flag("max_seqs"),
        ),
        Fact("A larger pool leaves the device less spare memory; fewer slots move the wait to the queue."),
    )
    summary = Fact(
        "The KV pool ran out, which cost requests {cost_ns} of waiting and recomputing.", cost_ns=case.cost_ns
    )
    return Explanation(summary, _pool_evidence(case) + queue_evidence(case), [], advice)


CAUSE = SeriesCause(name="kv_pressure", claim=_claim, explain=_explain, is_a_wait=True, is_plain=_preempts_many)
