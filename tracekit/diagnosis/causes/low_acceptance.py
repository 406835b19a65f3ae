"""Drafted tokens that were computed and thrown away."""

from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Blame, Explanation, Fact, Observation
from tracekit.diagnosis.symptoms import beyond_the_untouched
from tracekit.ledger.delays import Delay

_REJECTED = Blame(
    """
    SELECT request_no, stretch.new_tokens - stretch.output_tokens AS weight
    FROM _stretches AS stretch SEMI JOIN _suspects USING (request_no) WHERE kind = 'decode'
    """,
    "{who} had {share} of the rejected drafts",
)
_DRAFTS = """
    SELECT
        sum(accepted_tokens) / sum(step.draft_tokens) AS accepted_share,
        sum(step.draft_tokens) / sum(decode_seqs) AS drafts,
        1 + sum(accepted_tokens) / sum(decode_seqs) AS tokens,
        median(cost_ratio) AS cost_ratio,
        bool_and(is_priced) AS is_priced,
        arg_max(span_id, step.draft_tokens - accepted_tokens) AS span_id
    FROM _drafting_steps JOIN _steps AS step USING (step_no) WHERE step.instance = ?
        AND (step_no IN (SELECT step_no FROM _case_steps) OR NOT EXISTS (FROM _case_steps WHERE draft_tokens > 0))
"""


def _explain(case: Case) -> Explanation:
    drafts = case.row(_DRAFTS, case.instance["instance"])
    summary = Fact(
        "Only {accepted_share} of drafted tokens were accepted, so speculation cost requests about {cost_ns} more than "
        "it saved.",
        **drafts,
        cost_ns=case.cost_ns,
    )
    seen = Fact("A step drafted {drafts:.1f} tokens for each stream, and gave it {tokens:.2f} in all.", **drafts)
    price = "Steps with drafts took {cost_ratio:.2f} times as long as like steps without."
    if not drafts["is_priced"]:
        price = (
            "Every step had drafts, so what they cost is not known. It is assumed that they make a step "
            "{cost_ratio:.1f} times as long, as with a draft model; n-gram drafts cost less."
        )
    evidence = [Observation(seen, span_ids([drafts])), Observation(Fact(price, **drafts), basis="estimated")]
    move = Fact(
        "Turn speculative decoding off on one replica and compare TPOT. Or draft fewer tokens, or use a draft model "
        "that suits this traffic."
    )
    advice = Advice(move, Fact("Requests whose drafts are mostly accepted will stream more slowly."))
    return Explanation(summary, evidence, [], advice, _REJECTED)


CAUSE = Cause(
    name="low_acceptance",
    claims=(Claim(Delay.REJECTED_DRAFTS),),
    explain=_explain,
    found_on="FROM _drafting_steps",
    takes_over=(beyond_the_untouched(Delay.REJECTED_DRAFTS),),
)
