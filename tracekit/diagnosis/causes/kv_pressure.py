"""Preemption and recomputation, or admission waiting for blocks."""

from tracekit.diagnosis.case import CULPRIT_SHARE, MAX_CULPRITS, Case, Row, request_ids, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Blame, Explanation, Fact, Observation
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability
from tracekit.model.instances import Kind
from tracekit.sources import engine_named

_LOSSES = {
    Delay.NO_BLOCKS: "waiting for blocks in the queue",
    Delay.PREEMPTED: "preempted",
    Delay.RECOMPUTE: "recomputing",
    Delay.OTHERS_RECOMPUTE: "behind others' recomputation",
    Delay.TRANSFER_ROOM: "waiting for room on the decode worker",
}
_HELD_BLOCKS = Blame(
    """
    SELECT request_no, (input_tokens + coalesce(output_tokens, 0) / 2) * (end_ns - admitted_ns) AS weight
    FROM _suspects JOIN _admissions USING (request_no)
    """,
    "{who} held about {share} of the KV in use",
    is_load=True,
)


def _explain(case: Case) -> Explanation:
    summary = Fact(
        "The KV pool ran out, which cost requests {cost_ns}: {losses}.",
        cost_ns=case.cost_ns,
        losses=case.losses(_LOSSES),
    )
    longest = case.rows("""
        SELECT *, end_ns - start_ns AS out_ns, count(*) OVER () AS total FROM preemptions
        ORDER BY out_ns DESC, request_no LIMIT 3
    """)
    settings = {"blocks": case.setting("num_blocks"), "slots": case.setting("max_seqs")}
    if not case.can(Ability.KV_USE):
        seen = "{total:preemption}; the longest kept {request_id} out for {out_ns}."
        advice = Advice(
            Fact("Raise {blocks}. If memory is short, lower {slots} or add a replica.", **settings),
            Fact("A larger pool leaves the device less spare memory; fewer slots move the wait to the queue."),
        )
        return Explanation(
            summary,
            [Observation(Fact(seen, **one), span_ids(longest)) for one in longest[:1]],
            [],
            advice,
            _HELD_BLOCKS,
        )
    advice = Advice(
        Fact(
            "Raise {blocks}. If memory is short, lower {slots} so that fewer requests start than can finish, or add a "
            "replica.",
            **settings,
        ),
        Fact("More blocks take device memory and allow larger, slower steps; fewer slots move the wait to the queue."),
    )
    culprits = _restarted_prompts(case) or _largest_holders(case) or _displacers(case)
    return Explanation(
        summary, _pool_use(case) + _preemptions(case, longest), request_ids(culprits), advice, _HELD_BLOCKS
    )


def _pool_use(case: Case) -> list[Observation]:
    pool = case.row(
        """
        SELECT
            max(kv_blocks_used) AS peak_blocks,
            coalesce(sum(busy_ns) FILTER (wait_reason = 'kv_blocks') / sum(busy_ns), 0) AS blocked_share
        FROM _case_steps WHERE instance = ?
        """,
        case.instance["instance"],
    )
    seen = Fact(
        "Use peaked at {peak_blocks:,} of {num_blocks:,} blocks, and admission was stopped for lack of them during "
        "{blocked_share} of step time.",
        **pool,
        num_blocks=case.instance["num_blocks"],
    )
    return [Observation(seen)] if pool["peak_blocks"] and case.instance["num_blocks"] else []


def _preemptions(case: Case, longest: list[Row]) -> list[Observation]:
    if not longest:
        return []
    worst = longest[0]
    by = worst["by_request_id"] or Fact("a request not in the trace")
    seen = Fact(
        "{total:preemption} made {tokens:token} run again. The longest: {request_id} was displaced by {by} "
        "for {out_ns}.",
        **worst,
        tokens=case.value("FROM _recomputed_tokens"),
        by=Fact("its own growth") if by == worst["request_id"] else by,
    )
    return [Observation(seen, span_ids(longest))]


def _restarted_prompts(case: Case) -> list[Row]:
    """Those that were preempted before their first token, if they threw away most of the work that was lost.

    Such a prompt was let in without room to finish. Whoever happened to need the next block is not at fault.
    """
    return case.rows(
        """
        WITH lost AS (
            SELECT request_no, sum(discarded_tokens) FILTER (p.start_ns < coalesce(first_token_ns, p.end_ns)) AS tokens,
                sum(sum(discarded_tokens)) OVER () AS all_tokens
            FROM preemptions AS p JOIN _suspects USING (request_no) GROUP BY request_no
        )
        SELECT request_id FROM lost JOIN _requests USING (request_no)
        QUALIFY _is_most_of(sum(tokens) OVER (), all_tokens) AND tokens >= ? * max(tokens) OVER ()
        ORDER BY tokens DESC, request_no LIMIT ?
        """,
        CULPRIT_SHARE,
        MAX_CULPRITS,
    )


def _displacers(case: Case) -> list[Row]:
    return case.rows(
        """
        SELECT by_request_id AS request_id, sum(p.end_ns - p.start_ns) AS out_ns
        FROM preemptions AS p SEMI JOIN _suspects USING (request_no) WHERE by_request_id != p.request_id
        GROUP BY 1 QUALIFY out_ns >= ? * sum(out_ns) OVER () ORDER BY out_ns DESC, 1 LIMIT ?
        """,
        CULPRIT_SHARE,
        MAX_CULPRITS,
    )


def _largest_holders(case: Case) -> list[Row]:
    """Of outsized requests: by tokens held, times the time for which others were refused blocks.

    A stretch holds one more token each step.
    """
    return case.rows(
        """
        WITH totals AS (
            SELECT
                step_no,
                if(wait_reason = 'kv_blocks' AND is_met, busy_ns, 0)::HUGEINT AS own_ns,
                sum(own_ns) OVER in_order AS ns,
                sum(own_ns * step_no) OVER in_order AS step_ns
            FROM _steps LEFT JOIN (SELECT step_no, true AS is_met FROM _case_steps) USING (step_no)
            WINDOW in_order AS (ORDER BY step_no)
        ),
        outsized AS (
            SELECT request_no, request_id, input_tokens + output_tokens AS tokens FROM _suspects
            QUALIFY _is_outsized(tokens, median(tokens) OVER ())
        )
        SELECT request_id, sum(
            (context_tokens + new_tokens - first_step_no) * (last.ns - first.ns + first.own_ns)
            + last.step_ns - first.step_ns + first.own_ns * first_step_no
        ) AS held
        FROM _stretches JOIN outsized USING (request_no)
        JOIN totals AS first ON first.step_no = first_step_no JOIN totals AS last ON last.step_no = last_step_no
        GROUP BY request_no, request_id HAVING held > 0 ORDER BY held DESC, request_no LIMIT ?
        """,
        MAX_CULPRITS,
    )


def _blind_spot(kind: Kind) -> Fact:
    engine = engine_named(kind.engine)
    if kind.can(Ability.PREEMPTIONS):
        return Fact(
            "How full the KV pool was, or whether the queue waited for it: see {gauges}.", gauges=engine.kv_gauges
        )
    return Fact(
        "Whether KV pressure played a part: {engine}'s spans hide preemption inside prefill and decode, and give no "
        "reason for a wait. See {gauges}.",
        engine=engine.title,
        gauges=engine.kv_gauges,
    )


def _moves(trial: Trial) -> list[Ladder]:
    return [trial.more_blocks(), trial.fewer_slots()]


CAUSE = Cause(
    name="kv_pressure",
    claims=tuple(map(Claim, _LOSSES)),
    explain=_explain,
    builds_up=True,
    needs=frozenset({Ability.KV_USE, Ability.PREEMPTIONS}),
    blind_spot=_blind_spot,
    moves=_moves,
    judged_by=("ttft_p99_ms", "worst_gap_p99_ms", "e2e_p99_ms"),
)
