"""Prompts that need too many rounds, or hold up the prompts behind them."""

from tracekit.diagnosis.case import MAX_CULPRITS, REPLICA_COST, Case, span_ids
from tracekit.diagnosis.chunk_size import plan_chunks
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration, percent, series

NO_BUDGET_FITS = (
    "No value of {} suits both sides: a larger one breaks the target on streams, and a smaller one starves "
    "prompts. Relax that target, add a replica, or run prompts on a pool of their own."
)
_LOSSES = {
    "rounds": "to the fixed cost of their extra rounds",
    "behind_rounds": "queued behind those rounds",
    "behind_long_prompt": "queued behind a long prompt's chunks",
}


def explain(case: Case) -> Finding:
    culprits = case.rows(
        """
        SELECT request_id, span_id, input_tokens, count(*) AS rounds
        FROM _prompt_costs JOIN requests USING (request_no)
        GROUP BY request_id, span_id, input_tokens HAVING bool_or(is_cut_short)
        QUALIFY 4 * (rounds - 1) > max(rounds) OVER () OR rounds = max(rounds) OVER ()
        ORDER BY rounds DESC, request_id LIMIT ?
        """,
        MAX_CULPRITS,
    )
    rounds = case.row("""
        SELECT count(*) AS steps, sum(overhead_ns) / sum(busy_ns) AS fixed_share
        FROM _step_costs SEMI JOIN steps USING (step_no) WHERE cuts_prompt OR wait_reason = 'token_budget'
    """)
    evidence = [
        Evidence(
            f"{top['request_id']} needed {count(top['rounds'], 'step')} "
            f"for {count(top['input_tokens'] or 0, 'prompt token')}.",
            span_ids(culprits),
        )
        for top in culprits[:1]
    ]
    if rounds["fixed_share"] is not None:
        text = (
            f"{count(rounds['steps'], 'step')} ran out of budget; {percent(rounds['fixed_share'])} of their time "
            "was decoding and overhead, not prompt work."
        )
        evidence.append(Evidence(text, basis="estimated"))
    losses = series(f"{duration(ns)} {_LOSSES[detail]}" for detail, ns in case.details.items())
    summary = f"The token budget splits prompts over many steps: requests lost {losses}."
    return case.finding(summary, evidence, culprits, *_advise(case, rounds["fixed_share"] or 0))


def _advise(case: Case, fixed_share: float) -> tuple[str, str]:
    plan = plan_chunks(case.db, case.engine["instance"], case.targets.stream_ns)
    is_capped = plan is None or plan.token_budget <= (case.engine["token_budget"] or 0)
    if case.targets.stream_ns and is_capped and case.main_detail != "behind_long_prompt":
        return NO_BUDGET_FITS.format(case.setting("token_budget")), REPLICA_COST
    if case.main_detail != "behind_long_prompt" and plan and plan.token_budget > (case.engine["token_budget"] or 0):
        return (
            f"Raise {case.setting('token_budget')} to about {plan.token_budget}.",
            f"Streams that share a step with a prompt will see gaps of an estimated {duration(plan.step_ns)}, "
            f"against {duration(plan.overhead_ns)} without one.",
        )
    return (
        f"Raising {case.setting('token_budget')} can save at most an estimated {percent(fixed_share)} of this time. "
        "To save more, send long prompts to another replica.",
        "A larger budget lengthens the gaps between tokens; another replica costs a device.",
    )
