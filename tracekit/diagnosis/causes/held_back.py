"""Requests waited though there was room: an adapter cap, a grammar, remote KV, or a reason not given."""

from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_BY_REASON = {
    "adapters": (
        "for a place for their LoRA adapter",
        "Raise the limit on adapters in a batch{flag}, or route each adapter's requests to replicas of its own.",
        "Each place for an adapter takes device memory.",
    ),
    "grammar": (
        "for their grammar to compile",
        "Reuse the same few schemas so that they stay compiled, send each once at start-up, or simplify them.",
        "Simpler schemas constrain the output less.",
    ),
    "remote_kv": (
        "for KV from another machine",
        "Time the KV connector: the transfer itself, and how soon the scheduler learns that it is done.",
        "Without remote KV, those prompts are computed here.",
    ),
    "not_given": (
        "for a reason that the engine does not give",
        "See what the held requests have in common: a JSON schema or grammar, a LoRA adapter, or KV fetched from "
        "elsewhere. More slots or replicas would not help.",
        "Nothing.",
    ),
}
_OWN_REASON = (
    "for a reason that the engine calls {reason}",
    "Raise the engine's own limit for {reason}, or see its log. More slots would not help.",
    "That depends on the limit.",
)
_OVERTAKEN = """
    SELECT count(*) FROM _admissions AS held JOIN _admissions AS other USING (instance)
    WHERE held.request_no = ? AND other.waiting_ns > held.waiting_ns AND other.admitted_ns < held.admitted_ns
"""


def _explain(case: Case) -> Explanation:
    reason = "not_given" if case.main_detail == Delay.HELD_BACK else case.main_detail
    flag = Fact(" ({flag})", flag=flag) if (flag := case.engine.flags.get("max_adapters")) else ""
    why, move, price = (Fact(words, reason=reason, flag=flag) for words in _BY_REASON.get(reason, _OWN_REASON))
    summary = Fact(
        "{victims:request} waited {cost_ns} in all {why}, though the engine had room for them.",
        victims=case.num_victims,
        cost_ns=case.cost_ns,
        why=why,
    )
    return Explanation(summary, _room(case) + _overtaking(case), [], Advice(move, price))


def _room(case: Case) -> list[Observation]:
    steps = case.row("""
        SELECT median(decode_seqs + prompt_seqs) AS running, arg_max(span_id, num_waiting) AS span_id
        FROM _case_steps SEMI JOIN (FROM _step_effects WHERE delay = 'held_back') USING (step_no)
    """) if case.can(Ability.STEPS) else {"running": None}  # fmt: skip
    slots = "{running:.0f} requests" if case.instance["max_seqs"] is None else "{running:.0f} of {slots:,} slots"
    seen = Fact(
        "The steps that passed them over typically ran " + slots + ".", **steps, slots=case.instance["max_seqs"]
    )
    return [] if steps["running"] is None else [Observation(seen, span_ids([steps]))]


def _overtaking(case: Case) -> list[Observation]:
    worst = case.victims[0]
    passed = case.value(_OVERTAKEN, worst["request_no"])
    seen = Fact("{passed:request} arrived after {request_id} and started before it.", passed=passed, **worst)
    return [Observation(seen, span_ids([worst]))] if passed else []


CAUSE = Cause(name="held_back", claims=(Claim(Delay.HELD_BACK),), explain=_explain)
