"""Tokenizing, detokenizing or the HTTP layer."""

from tracekit.diagnosis.case import MAX_CULPRITS, Case, request_ids, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Blame, Explanation, Fact, Observation
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_COMPETES = Fact("More frontend work in parallel competes with the engine for cores.")
_TOKENIZING = Blame(
    "SELECT request_no, tokenize_ns AS weight FROM _suspects", "{who} took {share} of the time spent tokenizing"
)


def _explain(case: Case) -> Explanation:
    if not case.can(Ability.PAUSES):
        return _unless_paused(case)
    return _after_the_last_token(case) if case.main_detail == Delay.DELIVERY else _before_the_queue(case)


def _before_the_queue(case: Case) -> Explanation:
    time = case.row("""
        SELECT
            sum(ns) FILTER (phase = 'frontend') AS frontend_ns,
            frontend_ns / sum(ns) AS share,
            any_value(all_ns) AS tokenize_ns,
            greatest(frontend_ns - tokenize_ns, 0) AS other_ns
        FROM ledger, (SELECT coalesce(sum(tokenize_ns), 0) AS all_ns FROM _selected) WHERE stage = 'ttft'
    """)
    slow_to_tokenize = case.rows(
        """
        FROM _suspects LEFT JOIN _typical_steps USING (instance)
        WHERE tokenize_ns > typical_step_ns ORDER BY tokenize_ns DESC LIMIT ?
        """,
        MAX_CULPRITS,
    )
    seen = Fact(
        "Time before the queue is {share} of all time to first token: {tokenize_ns} tokenizing, and {other_ns} "
        "around it.",
        **time,
    )
    move = "Profile the HTTP layer, and add frontend workers: the time is not in the tokenizer."
    if slow_to_tokenize:
        move = "Send token ids, trim text before it is tokenized, or tokenize on more threads."
    return Explanation(
        Fact("Requests lost {cost_ns} before they reached the engine's queue.", cost_ns=case.cost_ns),
        [Observation(seen, span_ids(slow_to_tokenize or case.victims))],
        request_ids(slow_to_tokenize),
        Advice(Fact(move), _COMPETES),
        _TOKENIZING if slow_to_tokenize else None,
    )


def _after_the_last_token(case: Case) -> Explanation:
    return Explanation(
        Fact("Responses took {cost_ns} in all to leave after their last token was made.", cost_ns=case.cost_ns),
        [Observation(Fact("The time lies between the last step and the end of the request."), span_ids(case.victims))],
        [],
        Advice(
            Fact("Profile detokenizing and the HTTP layer, and check for clients that read slowly."),
            Fact("More frontend workers compete with the engine for cores."),
        ),
    )


def _unless_paused(case: Case) -> Explanation:
    summary = Fact(
        "Requests lost about {cost_ns} before the queue or after their last token, and no running prompt accounts for "
        "it. That is the frontend, unless the engine's own process was paused.",
        cost_ns=case.cost_ns,
    )
    move = "Profile the API server: tokenizing, templates and detokenizing. Send token ids, or add frontend processes."
    return Explanation(summary, [case.victims_as_evidence], [], Advice(Fact(move), _COMPETES))


CAUSE = Cause(name="frontend", claims=(Claim(Delay.FRONTEND), Claim(Delay.DELIVERY)), explain=_explain)
