"""Waiting for a slot, or behind more prompts than the engine can compute."""

import numpy as np

from tracekit.diagnosis.case import REPLICA_COST
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation, paragraph
from tracekit.diagnosis.series.cause import SeriesCase, SeriesCause
from tracekit.diagnosis.series.fleet import Account
from tracekit.ledger.series import Reason
from tracekit.model.series import Count, Gauge, ratio
from tracekit.model.step_cost import Floats

_REASONS = (Reason.SLOTS, Reason.ROOM, Reason.UNTOLD)
_SLOWER_STEPS = Fact("Larger batches make each step slower, so every stream's gaps grow, and they use more KV.")
_ROOMY_POOL_SHARE = 0.5
_SURGE, _LEAST_OTHER_INTERVALS = 1.25, 3


def _explain(case: SeriesCase) -> Explanation:
    books = case.worst.books
    reason = max(_REASONS, key=lambda one: books.waits[one][case.then].sum())
    summary, evidence, advice = {Reason.SLOTS: _for_slots, Reason.ROOM: _with_room, Reason.UNTOLD: _untold}[reason](
        case
    )
    return Explanation(summary, [*queue_evidence(case), *evidence, *_surge(case), *_beside_peers(case)], [], advice)


def queue_evidence(case: SeriesCase) -> list[Observation]:
    queue_s, ttft_s = case.total(Count.QUEUE_S) or np.nan, case.total(Count.TTFT_S)
    counted = Fact(
        "The queue was {share} of the time to first token, and {mean_ns} a request.",
        share=float(np.minimum(ratio(queue_s, ttft_s), 1)),
        mean_ns=float(1e9 * ratio(queue_s, case.total(Count.REQUESTS))),
    )
    read = Fact(
        "The queue typically held {waiting:,.0f}, and at most {most:,.0f}, while {running:,.0f} ran."
        if case.then.sum() > 1
        else "At that reading, the queue held {waiting:,.0f} while {running:,.0f} ran.",
        waiting=case.typical(Gauge.WAITING),
        running=case.typical(Gauge.RUNNING),
        most=case.most(Gauge.WAITING),
    )
    return case.seen(counted, Count.QUEUE_S) + (case.seen(read, Gauge.WAITING) if read.values["most"] else [])


def _for_slots(case: SeriesCase) -> tuple[Fact, list[Observation], Advice]:
    books, flag = case.worst.books, case.flag("max_seqs")
    setting, slots = case.typical(Gauge.MAX_SEQS), case.typical(books.slots)
    waited = Fact("Requests waited {cost_ns} in all for a free slot", cost_ns=case.cost_ns)
    evidence, now = [], ""
    if case.worst.series.is_a_part and np.isfinite(slots):
        summary = "{waited}: this engine of the server runs {slots:,.0f} at a time."
    elif np.isfinite(setting) and (later := case.worst.series[Gauge.MAX_SEQS][-1]) > setting:
        was = Fact("{waited}: {flag} was {slots:,.0f} then.", waited=waited, flag=flag, slots=setting)
        move = Fact("It has since been raised to {later:,.0f}. Judge the time after that, with --since.", later=later)
        return was, _kv_use(case)[1], Advice(move, Fact("Nothing."))
    elif np.isfinite(setting):
        summary, now = "{waited}: {flag} is {slots:,.0f}.", " from {slots:,.0f}"
    elif np.isfinite(slots):
        summary, now = "{waited}: never more than {slots:,.0f} ran at a time.", ", which seems to be {slots:,.0f}"
        limit = "The setting is not recorded. The number running stopped at {slots:,.0f} whenever others waited."
        evidence = case.worked_out(Fact(limit, slots=slots))
    else:
        summary = "{waited}."
    if books.pile and not books.is_sampled:
        piled = "Yet {share} of steps ran only {least:,.0f} to {most:,.0f} tokens, as under a limit on slots."
        evidence += case.worked_out(Fact(piled, **books.pile._asdict()))
        if not now:
            slots, now = books.pile.most, ", which seems to be {slots:,.0f} or a little less"
    kv_share, kv_evidence = _kv_use(case)
    room = None
    if np.isfinite(kv_share):
        so = "Raise {blocks} with it." if kv_share > _ROOMY_POOL_SHARE else "The KV pool seems to have room."
        room = Fact(so, blocks=case.flag("num_blocks"))
    move = paragraph(Fact("Raise {flag}" + now + ", or add a replica.", flag=flag, slots=slots), room)
    return Fact(summary, waited=waited, flag=flag, slots=slots), evidence + kv_evidence, Advice(move, _SLOWER_STEPS)


def _with_room(case: SeriesCase) -> tuple[Fact, list[Observation], Advice]:
    summary = Fact(
        "Requests waited {cost_ns} in all, and not for a fixed number of slots or a full KV pool. Most likely for the "
        "prompts ahead of them: too many, a very long one, or some that missed the cache.",
        cost_ns=case.cost_ns,
    )
    rate = Fact("It computed {rate:,.0f} prompt tokens a second then.", rate=case.typical(_prompt_rates(case.worst)))
    move = Fact(
        "Add a replica, or limit the arrival rate. If it comes in bursts, raise {budget}.",
        budget=case.flag("token_budget"),
    )
    evidence = _kv_use(case)[1] + case.seen(rate, Count.INPUT_TOKENS)
    return summary, evidence, Advice(paragraph(use_the_cache(case), move), REPLICA_COST, needs_replica=True)


def _untold(case: SeriesCase) -> tuple[Fact, list[Observation], Advice]:
    summary = Fact(
        "Requests waited {cost_ns} in all in the queue. The readings are too few to tell whether for slots, for KV or "
        "behind other prompts.",
        cost_ns=case.cost_ns,
    )
    move = Fact(
        "Read the gauges while it is busy. If the number running stays at {slots}, raise that. If the KV pool is full, "
        "raise {blocks}. Otherwise add a replica.",
        slots=case.flag("max_seqs"),
        blocks=case.flag("num_blocks"),
    )
    return summary, _kv_use(case)[1], Advice(paragraph(use_the_cache(case), move), _SLOWER_STEPS)


def _kv_use(case: SeriesCase) -> tuple[float, list[Observation]]:
    books, preemptions = case.worst.books, case.total(Count.PREEMPTIONS)
    counted = case.seen(Fact("Preemptions: {preemptions:,.0f}.", preemptions=preemptions))
    if books.is_sampled or case.most(Gauge.WAITING) > 0:
        share = case.most(Gauge.KV_SHARE)
        return share, case.seen(Fact("KV use was at most {share} of the pool.", share=share)) + counted
    share = books.mean_kv_share or np.nan
    return share, case.worked_out(
        Fact("Requests held about {share} of the KV pool, on average.", share=share)
    ) + counted


def use_the_cache(case: SeriesCase) -> Fact | None:
    move = "If prompts share their start, first use {caching}."
    return Fact(move, caching=case.flag("prefix_caching")) if case.typical(Gauge.PREFIX_CACHING) == 0 else None


def _prompt_rates(account: Account) -> Floats:
    return ratio(account.series.computed_tokens, account.series.length_s)


def _surge(case: SeriesCase) -> list[Observation]:
    rates = _prompt_rates(case.worst)
    calm = rates[np.isfinite(rates) & (case.worst.series[Gauge.WAITING] == 0) & (rates > 0)]
    if len(calm) < _LEAST_OTHER_INTERVALS or not case.typical(rates) >= _SURGE * np.median(calm):
        return []
    seen = "The load was {times:.1f} times that of the intervals without a queue, in prompt tokens."
    return case.seen(Fact(seen, times=case.typical(rates) / np.median(calm)), Count.INPUT_TOKENS)


def _beside_peers(case: SeriesCase) -> list[Observation]:
    peers = case.fleet.peers(case.worst)
    waiting = [case.typical(peer.at_times_of(case.worst, peer.series[Gauge.WAITING])) for peer in peers]
    seen = Fact(
        "Its peers had no queue then, and were sent about as much. So it may be slower than they are, or have larger "
        "requests or lower limits."
    )
    return case.worked_out(seen) if peers and not any(waiting) and case.typical(Gauge.WAITING) > 0 else []


CAUSE = SeriesCause(
    name="queueing", claim=lambda account, _: account.take_waits(reasons=_REASONS), explain=_explain, is_a_wait=True
)
