"""Waiting for a slot: overload, too few slots, or a batch that nobody may join."""

from dataclasses import replace
from math import inf

from tracekit.diagnosis import client_view
from tracekit.diagnosis.case import PROMPT_TOKENS, SLOT_TIME, Case, add_replica, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.causes.slow_decode import no_batch_size_fits
from tracekit.diagnosis.causes.unknown import slow_streams
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation, paragraph
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_WAITED_FOR = {
    "max_seqs": "a free slot",
    "policy": "the running batch to end",
    "token_budget": "the prompts ahead of them",
}
_SLOWER_STEPS = Fact("Larger batches make each step slower, so every stream's gaps grow, and they use more KV.")
# A limit on slots holds the number running constant for as long as anyone waits.
_AT_LIMIT_SHARE = 0.85
# In a large batch, a few slots are always between one request and the next.
_NEARLY = 0.96
_USUAL_SHARE = 0.05
_ROOMY_POOL_SHARE = 0.5
_SURGE, _MIN_OTHERS = 1.25, 20
_ARRIVAL_RATES = """
    WITH arrivals AS (
        SELECT start_ns, _is_in_an_episode(start_ns, start_ns) AS is_then FROM _all_requests
        WHERE list_contains($1, instance) AND start_ns >= _all_read_from_ns()
    )
    SELECT
        count(*) FILTER (is_then) * 1e9 / $2 AS then,
        count(*) FILTER (NOT is_then) AS others,
        others * 1e9 / nullif(greatest(max(start_ns) - min(start_ns) - $2, 0), 0) AS otherwise
    FROM arrivals
"""


def _explain(case: Case) -> Explanation:
    if not case.can(Ability.STAGES):
        seen = client_view.waiting(case)
        return replace(seen, evidence=seen.evidence + _surge(case))
    if case.has_unseen_company:
        return _in_a_sample(case)
    return _by_reason(case) if case.can(Ability.STEPS) else _by_crowding(case)


def _in_a_sample(case: Case) -> Explanation:
    """Its waits come here only if it shows that the slots were full."""
    summary = "{victims:request} waited {cost_ns} in all, most of it while every slot was taken."
    move = Fact("Raise {slots}, or add a replica.", slots=case.setting("max_seqs"))
    return Explanation(
        Fact(summary, victims=case.num_victims, cost_ns=case.cost_ns),
        [case.victims_as_evidence],
        [],
        Advice(move, _SLOWER_STEPS),
    )


def _by_reason(case: Case) -> Explanation:
    reason = next((detail for detail in case.details if detail != Delay.QUEUE), case.main_detail)
    summary = Fact(
        "{victims:request} waited {cost_ns} in all for " + _WAITED_FOR.get(reason, "admission") + ".",
        victims=case.num_victims,
        cost_ns=case.cost_ns,
    )
    share = case.value("SELECT sum(ns) FILTER (phase = 'queue') / sum(ns) FROM ledger WHERE stage = 'ttft'")
    evidence = [Observation(Fact("The queue is {share} of all time to first token.", share=share or 0))]
    fullest = """
        SELECT step_id, span_id, wait_reason, coalesce(num_waiting, 0) AS waiting, decode_seqs + prompt_seqs AS running
        FROM _case_steps WHERE wait_reason = ? ORDER BY num_waiting DESC, step_no LIMIT 1
    """
    for step in case.rows(fullest, reason):
        seen = Fact(
            "Step {step_id} left {waiting:request} waiting (reason: {wait_reason}) while it ran {running}.", **step
        )
        evidence.append(Observation(seen, span_ids([step])))
    blame = PROMPT_TOKENS if reason == "token_budget" else SLOT_TIME
    return Explanation(summary, evidence + _surge(case), [], _advise(case, reason), blame)


def _surge(case: Case) -> list[Observation]:
    length_ns = sum(period.end_ns - period.start_ns for period in case.scene.episodes)
    rates = case.row(_ARRIVAL_RATES, case.scene.instances, max(length_ns, 1))
    is_surge = rates["others"] >= _MIN_OTHERS and rates["then"] >= _SURGE * (rates["otherwise"] or inf)
    seen = Fact("Requests arrived at {then:,.1f} a second then, and {otherwise:,.1f} at other times.", **rates)
    return [Observation(seen)] if is_surge else []


def _advise(case: Case, reason: str) -> Advice:
    if reason == "policy" and case.instance["policy"] != "decode_first":
        return Advice(
            Fact("Use {policy}, so that requests join a running batch.", policy=case.flag("policy")),
            Fact("Streams will share steps with new prompts, which lengthens some gaps between tokens."),
        )
    if share := case.overload_share:
        why = "Prompts alone need an estimated {share} of the engine's time. Add a replica, or limit the arrival rate."
        return add_replica(Fact(why, share=share))
    if reason == "token_budget":
        move = Fact("Raise {budget}, spread the arrivals, or add a replica.", budget=case.setting("token_budget"))
        return Advice(move, Fact("A larger budget lengthens the gaps between tokens; another replica costs a device."))
    if reason == "policy":
        return Advice(
            Fact("See the engine's log for why its policy admitted nobody."), Fact("Nothing."), is_setting=False
        )
    if "slow_decode" in case.all_causes:
        return no_batch_size_fits(case)
    peak = case.value("SELECT max(kv_blocks_used) FROM _met_steps WHERE instance = ?", case.instance["instance"])
    room = None
    if peak and case.instance["num_blocks"]:
        share = peak / case.instance["num_blocks"]
        so = "raise {blocks} with it." if share > _ROOMY_POOL_SHARE else "there is room."
        room = Fact("KV use peaked at {share} of the pool, so " + so, share=share, blocks=case.flag("num_blocks"))
    return Advice(
        paragraph(Fact("Raise {slots}, or add a replica.", slots=case.setting("max_seqs")), room), _SLOWER_STEPS
    )


def _by_crowding(case: Case) -> Explanation:
    """No reason is recorded, but how many were running while others waited tells a limit on slots from the rest."""
    crowd = case.rows(
        "SELECT running, ns / sum(ns) OVER () AS share FROM _crowding WHERE instance = ? ORDER BY running DESC",
        case.instance["instance"],
    )
    usual = [level for level in crowd if level["share"] >= _USUAL_SHARE] or crowd[:1] or [{"running": 0, "share": 0}]
    waited = "{victims:request} waited {cost_ns} in all in the queue"
    values = {
        **usual[0],
        **{name: case.flag(name) for name in ("max_seqs", "num_blocks", "token_budget")},
        "victims": case.num_victims,
        "cost_ns": case.cost_ns,
        "gauges": case.engine.kv_gauges,
        "fewest": usual[-1]["running"],
    }
    share = case.value("SELECT sum(ns) FILTER (phase = 'queue') / sum(ns) FROM ledger")
    evidence = [Observation(Fact("The queue is {share} of all request time.", share=share), span_ids(case.victims))]
    values["share"] = sum(
        level["share"] for level in crowd if _NEARLY * values["running"] <= level["running"] <= values["running"]
    )
    if values["share"] >= _AT_LIMIT_SHARE and usual[0]["running"]:
        seen = Fact("During {share} of the waiting, {running} were running, or all but a few.", **values)
        summary, price = waited + ", while {running} ran at a time.", _SLOWER_STEPS
        move = (
            "If {max_seqs} is {running}, raise it or add a replica. If it is higher, the KV pool may hold only that "
            "many: see {gauges}."
        )
    else:
        moved = Fact("While requests waited, the number running moved between {fewest} and {running}.", **values)
        seen = paragraph(moved, slow_streams(case.db))
        summary = (
            waited + ", and not for a fixed number of slots: KV pressure does that, and so does a spent token budget."
        )
        move = (
            "See {gauges}. If the pool is full, raise {num_blocks}: a larger {max_seqs} would not help. If it is not, "
            "raise {token_budget} or add a replica."
        )
        price = Fact(
            "A larger pool leaves the device less spare memory; a larger budget lengthens the gaps between tokens."
        )
    evidence.append(Observation(seen, basis="estimated"))
    return Explanation(
        Fact(summary, **values), evidence + _surge(case), [], Advice(Fact(move, **values), price), SLOT_TIME
    )


def _moves(trial: Trial) -> list[Ladder]:
    return [trial.joining(), trial.more_slots(), trial.larger_budgets(), trial.more_blocks()]


CAUSE = Cause(
    name="queueing",
    claims=(Claim(Delay.QUEUE),),
    explain=_explain,
    comes_with_bursts=True,
    builds_up=True,
    moves=_moves,
)
