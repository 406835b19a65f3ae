"""A request's own unavoidable prefill breaks the TTFT target."""

from tracekit.diagnosis.case import WORSE_ANSWERS, Case, request_ids, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability


def _explain(case: Case) -> Explanation:
    if not case.can(Ability.STEPS):
        return _or_missed_hits(case)
    assert case.targets.ttft_ms is not None
    target_ns = case.targets.ttft_ms * 1e6
    own = case.row("""
        SELECT
            median(own_ns) AS own_ns,
            coalesce(median(input_tokens - coalesce(cached_tokens, 0) - coalesce(remote_tokens, 0)), 0) AS tokens
        FROM _stages JOIN _requests USING (request_no) WHERE stage = 'ttft' AND own_over_ns > 0
    """)
    summary = Fact(
        "{victims:request} would miss the TTFT target of {target_ns} on prefill alone, which typically takes {own_ns}.",
        **own,
        victims=case.num_victims,
        target_ns=target_ns,
    )
    seen = Fact("Their median prompt has {tokens:,.0f} tokens that the cache could not have supplied.", **own)
    # A request waits out the running step and then needs one of its own.
    floor_ns = 2 * case.instance["typical_step_ns"] if case.instance["decode_only_steps"] else 0
    if target_ns <= floor_ns or own["own_ns"] <= floor_ns or not own["tokens"]:
        move = Fact(
            "Even a very short prompt can take two steps, {floor_ns}. Use a faster device, a smaller model or a "
            "narrower dtype, or relax the target.",
            floor_ns=floor_ns,
        )
    else:
        move = Fact(
            "No scheduler setting helps. Cut prompts to an estimated {tokens:,.0f} tokens, give them a shared prefix, "
            "or use a faster device or a smaller model.",
            tokens=own["tokens"] * (target_ns - floor_ns) / (own["own_ns"] - floor_ns),
        )
    evidence = [Observation(seen, span_ids(case.victims))]
    return Explanation(summary, evidence, request_ids(case.victims), Advice(move, WORSE_ANSWERS))


def _or_missed_hits(case: Case) -> Explanation:
    template = "Prefill alone puts requests past the TTFT target, by about {cost_ns} in all. A missed cache hit looks "
    hides_others = case.has_unseen_company or not case.can(Ability.STAGES)
    template += "the same, and so does others' work in those steps." if hides_others else "the same."
    summary = Fact(template, cost_ns=case.cost_ns)
    move = Fact("Cut those prompts, give them a shared prefix, or use a faster device or a smaller model.")
    return Explanation(summary, [case.victims_as_evidence], request_ids(case.victims), Advice(move, WORSE_ANSWERS))


CAUSE = Cause(name="long_prompts", claims=(Claim(Delay.OWN_PREFILL),), explain=_explain)
