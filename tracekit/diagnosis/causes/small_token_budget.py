"""Prompts that need too many rounds, or hold up the prompts behind them."""

from tracekit.diagnosis.case import MAX_CULPRITS, PROMPT_TOKENS, Case, add_replica, request_ids, span_ids, with_length
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_LOSSES = {
    Delay.ROUNDS: "in the fixed cost of their extra rounds",
    Delay.BEHIND_ROUNDS: "queued behind those rounds",
    Delay.BEHIND_LONG_PROMPT: "queued behind a long prompt's chunks",
}


def no_budget_fits(case: Case) -> Advice:
    why = (
        "By estimate, no value of {budget} suits both sides: a larger one breaks the TPOT or ITL target, and a "
        "smaller one starves prompts. Relax that target, add a replica, or run prompts on a pool of their own."
    )
    return add_replica(Fact(why, budget=case.setting("token_budget")))


def _explain(case: Case) -> Explanation:
    if not case.can(Ability.STEPS):
        return _from_overlaps(case)
    culprits = case.rows(
        """
        SELECT request_id, span_id, coalesce(input_tokens, 0) AS tokens, count(*) AS rounds
        FROM _prompt_costs JOIN _requests USING (request_no)
        GROUP BY request_id, span_id, input_tokens
        HAVING bool_or(is_cut_short) AND bool_or(step_no IN (SELECT step_no FROM _case_steps))
        QUALIFY 4 * (rounds - 1) > max(rounds) OVER () OR rounds = max(rounds) OVER ()
        ORDER BY rounds DESC, request_id LIMIT ?
        """,
        MAX_CULPRITS,
    )
    rounds = case.row("""
        SELECT count(*) AS steps, sum(overhead_ns) / sum(busy_ns) AS fixed_share
        FROM _case_costs WHERE cuts_prompt OR wait_reason = 'token_budget'
    """)
    evidence = [
        Observation(Fact("{request_id} needed {rounds:step} for {tokens:prompt token}.", **top), span_ids(culprits))
        for top in culprits[:1]
    ]
    if rounds["fixed_share"] is not None:
        seen = "{steps:step} ran out of budget; {fixed_share} of their time was decoding and overhead, not prompt work."
        evidence.append(Observation(Fact(seen, **rounds), basis="estimated"))
    summary = Fact(
        "The token budget splits prompts over many steps, which cost requests {cost_ns}: {losses}.",
        cost_ns=case.cost_ns,
        losses=case.losses(_LOSSES),
    )
    return Explanation(summary, evidence, request_ids(culprits), _advise(case), PROMPT_TOKENS)


def _advise(case: Case) -> Advice:
    budget, price = case.setting("token_budget"), Fact("A larger budget lengthens the gaps between tokens.")
    if case.main_detail != Delay.BEHIND_LONG_PROMPT:
        return Advice(Fact("Raise {budget}.", budget=budget), price)
    apart = Advice(Fact("Send long prompts to a replica of their own."), Fact("Another replica costs a device."))
    return Advice(
        Fact("Raise {budget}, or send long prompts to another replica.", budget=budget), price, otherwise=apart
    )


def _from_overlaps(case: Case) -> Explanation:
    culprits = case.outsized_culprits("queue_delay_ns")
    seen = "Most of all, requests queued while {who} ran in chunks."
    evidence = [Observation(Fact(seen, who=with_length(top)), span_ids(culprits), "estimated") for top in culprits[:1]]
    move = "Raise {budget}, or send long prompts to another replica."
    if cap := case.engine.flags.get("prompt_share"):
        move = "Set {cap} below {budget}, so that a long prompt leaves room for short ones."
    return Explanation(
        Fact("Requests lost about {cost_ns} queued behind the chunks of long prompts.", cost_ns=case.cost_ns),
        evidence,
        request_ids(culprits),
        Advice(
            Fact(move, budget=case.flag("token_budget"), cap=cap),
            Fact("Whatever gives short prompts room lengthens either the steps or the long prompts' TTFT."),
        ),
        PROMPT_TOKENS,
    )


def _moves(trial: Trial) -> list[Ladder]:
    return [trial.larger_budgets()]


CAUSE = Cause(
    name="small_token_budget", claims=tuple(map(Claim, _LOSSES)), explain=_explain, comes_with_bursts=True, moves=_moves
)
