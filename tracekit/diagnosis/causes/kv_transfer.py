"""Moving KV between workers."""

from tracekit.diagnosis.case import Case, request_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_SHARED_STEPS = Fact("On one worker, prompts share steps with streams again.")


def _explain(case: Case) -> Explanation:
    if not (case.can(Ability.KV_USE) or case.has_unseen_company):
        return _with_the_wait_for_room(case)
    moved = case.row("""
        SELECT
            count(*) AS transfers,
            sum(transfer_bytes) AS moved_bytes,
            sum(end_ns - start_ns - coalesce(transfer_wait_ns, 0)) AS copy_ns,
            moved_bytes * 1e9 / copy_ns AS rate_bytes,
            arg_max(span_id, end_ns - start_ns) AS span_id
        FROM _waits SEMI JOIN requests USING (request_no)
        WHERE state = 'kv_transfer'
    """)
    rate = " {moved_bytes}, at {rate_bytes}/s." if moved["moved_bytes"] and moved["copy_ns"] > 0 else "."
    move = "Use a faster link or a narrower dtype, or run both phases on one worker with {chunking}."
    return Explanation(
        Fact("Moving KV from the prefill worker to the decode worker cost requests {cost_ns}.", cost_ns=case.cost_ns),
        [Observation(Fact("{transfers:transfer} spent {copy_ns} copying" + rate, **moved), [moved["span_id"]])],
        request_ids(case.victims),
        Advice(Fact(move, chunking=case.flag("chunked_prefill")), _SHARED_STEPS),
    )


def _with_the_wait_for_room(case: Case) -> Explanation:
    summary = "Moving KV to the decode worker cost requests {cost_ns}, which includes any wait for room there."
    move = "If the decode side's KV pool is full, raise {blocks} there. Otherwise use a faster link, or one worker."
    return Explanation(
        Fact(summary, cost_ns=case.cost_ns),
        [case.victims_as_evidence],
        request_ids(case.victims),
        Advice(Fact(move, blocks=case.flag("num_blocks")), _SHARED_STEPS),
    )


def _moves(trial: Trial) -> list[Ladder]:
    if not trial.has_pools or not trial.link_gbit_per_s:
        return []
    return [Ladder([{"link_gbit_per_s": float(f"{trial.link_gbit_per_s * times:.2g}")} for times in (2, 4, 10, 25)])]


CAUSE = Cause(
    name="kv_transfer", claims=(Claim(Delay.KV_COPY),), explain=_explain, moves=_moves, judged_by=("worst_gap_p99_ms",)
)
