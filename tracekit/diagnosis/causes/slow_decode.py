"""Decode steps themselves break the target on a stream."""

from tracekit.diagnosis.case import FETCH_STEPS, WORSE_ANSWERS, Case, Row, add_replica, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.device_use import device_use
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation, paragraph
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_FASTER_STEPS = Fact("Use a narrower dtype, a smaller model or a faster device.")


def no_batch_size_fits(case: Case) -> Advice:
    why = (
        "By estimate, no value of {slots} serves this load within target: more slots slow the streams, and fewer "
        "lengthen the queue. Add a replica, or limit the arrival rate."
    )
    return add_replica(Fact(why, slots=case.setting("max_seqs")))


def _explain(case: Case) -> Explanation:
    if case.has_unseen_company:
        summary = (
            "Steps put streams past their target, by about {cost_ns} in all. That may be decoding, or others' prompts: "
            "who shared those steps is not in the trace."
        )
        return Explanation(Fact(summary, cost_ns=case.cost_ns), [case.victims_as_evidence], [], FETCH_STEPS)
    if not case.can(Ability.STEPS):
        return _with_whatever_hides_in_decode(case)
    target_ns = case.targets.stream_ns
    assert target_ns is not None
    over = "FROM _met_costs WHERE instance = ? AND decode_seqs > 0 AND overhead_ns > ?"
    figures = """
        count(*) AS steps, median(overhead_ns) AS step_ns, median(decode_seqs) AS seqs,
        sum(decode_context_tokens) / sum(decode_seqs) AS context_tokens
    """
    slow = case.row(f"SELECT {figures} {over}", case.instance["instance"], target_ns)
    evidence = []
    if slow["steps"]:
        seen = Fact(
            "{steps:step} were over it without counting any prompt: typically {step_ns} for {seqs:.0f} sequences of "
            "{context_tokens:,.0f} tokens.",
            **slow,
        )
        slowest = case.rows(f"{over} ORDER BY overhead_ns DESC, step_no LIMIT 3", case.instance["instance"], target_ns)
        evidence.append(Observation(seen, span_ids(slowest)))
    advice = _advise(case, slow, target_ns)
    if use := device_use(case.db):
        evidence.append(Observation(use.summary))
        if use.starved_advice:
            move = paragraph(Fact("A faster device would not help."), use.starved_advice)
            advice = Advice(move, Fact("Graphs and compilation lengthen start-up and take memory."), is_setting=False)
    summary = "Decoding alone puts {victims:stream} past the target of {target_ns} a token."
    return Explanation(Fact(summary, victims=case.num_victims, target_ns=target_ns), evidence, [], advice)


def _advise(case: Case, slow: Row, target_ns: float) -> Advice:
    prices = case.instance
    seq_ns = (prices["decode_seq_ns"] or 0) + (prices["decode_context_ns"] or 0) * (slow["context_tokens"] or 0)
    fitting_seqs = int((target_ns - prices["step_ns"]) / seq_ns) if seq_ns else 0
    if fitting_seqs >= 1 and "queueing" in case.all_causes:
        return no_batch_size_fits(case)
    if 1 <= fitting_seqs < (slow["seqs"] or 0):
        move = Fact("Lower {slots}, or add a replica.", slots=case.setting("max_seqs"))
        return Advice(move, Fact("Throughput falls, and the extra requests queue."))
    price = Fact("Narrower types and smaller models can give worse answers; a faster device costs more.")
    return Advice(paragraph(Fact("A smaller batch would not help."), _FASTER_STEPS), price, is_setting=False)


def _with_whatever_hides_in_decode(case: Case) -> Explanation:
    summary = Fact(
        "Even without others' prompts, streams are past their target, by about {cost_ns} in all. Pauses, and any "
        "preemption that is not recorded, are inside that time.",
        cost_ns=case.cost_ns,
    )
    if not case.can(Ability.STAGES):
        summary = paragraph(summary, Fact("So is any work for other clients."))
        return Explanation(
            summary, [case.victims_as_evidence], [], Advice(_FASTER_STEPS, WORSE_ANSWERS, is_setting=False)
        )
    batch = case.value("SELECT sum(streams * length_ns) / sum(length_ns) FROM _met_pieces WHERE streams > 0")
    advice = Advice(_FASTER_STEPS, WORSE_ANSWERS, is_setting=False)
    if (batch or 0) >= 2:
        also = Fact(
            "With {batch:.0f} streams at a time, a lower {slots} may also help.",
            batch=batch,
            slots=case.flag("max_seqs"),
        )
        price = paragraph(WORSE_ANSWERS, Fact("Fewer slots lengthen the queue."))
        advice = Advice(paragraph(_FASTER_STEPS, also), price, otherwise=advice)
    return Explanation(summary, [case.victims_as_evidence], [], advice)


def _moves(trial: Trial) -> list[Ladder]:
    return [trial.fewer_slots()]


CAUSE = Cause(
    name="slow_decode", claims=(Claim(Delay.OWN_DECODE),), explain=_explain, moves=_moves, judged_by=("itl_p50_ms",)
)
