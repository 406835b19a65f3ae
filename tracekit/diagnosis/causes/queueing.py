"""Waiting for a slot: overload, too few slots, or a batch that nobody may join."""

from tracekit.diagnosis.case import OVERLOAD_SHARE, REPLICA_COST, Case, span_ids
from tracekit.diagnosis.causes.slow_decode import NO_BATCH_SIZE_FITS
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration, percent

_WAITED_FOR = {
    "max_seqs": "a free slot",
    "policy": "the running batch to end",
    "token_budget": "the prompts ahead of them",
}


def explain(case: Case) -> Finding:
    reason = case.main_detail
    queue = case.row("SELECT sum(ns) FILTER (phase = 'queue') / sum(ns) AS share FROM ledger WHERE stage = 'ttft'")
    fullest = case.rows("FROM _steps WHERE wait_reason = ? ORDER BY num_waiting DESC, step_no LIMIT 1", reason)
    summary = (
        f"{count(case.victims[0]['num_victims'], 'request')} waited {duration(case.cost_ns)} in all for "
        f"{_WAITED_FOR.get(reason, 'admission')}."
    )
    evidence = [Evidence(f"The queue is {percent(queue['share'] or 0)} of all time to first token.")]
    evidence += [
        Evidence(
            f"Step {step['step_id']} left {count(step['num_waiting'] or 0, 'request')} waiting (reason: {reason}) "
            f"while it ran {step['decode_seqs'] + step['prompt_seqs']}.",
            span_ids(fullest),
        )
        for step in fullest
    ]
    return case.finding(summary, evidence, [], *_advise(case))


def _advise(case: Case) -> tuple[str, str]:
    if case.main_detail == "policy":
        return (
            f"Use {case.flag('policy')}, so that requests join a running batch.",
            "Streams will share steps with new prompts, which lengthens some gaps between tokens.",
        )
    if case.prompt_load >= OVERLOAD_SHARE:
        return (
            f"Prompts alone need an estimated {percent(case.prompt_load)} of the engine's time, so no setting "
            "keeps up. Add a replica, or limit the arrival rate.",
            REPLICA_COST,
        )
    if case.main_detail != "max_seqs":
        return (
            "Prompts queue behind each other when they arrive close together. Those steps are already mostly prompt "
            f"work, so a larger {case.setting('token_budget')} gains little: spread the arrivals, or add a replica.",
            REPLICA_COST,
        )
    if "slow_decode" in case.all_causes:
        return NO_BATCH_SIZE_FITS.format(case.setting("max_seqs")), REPLICA_COST
    peak = case.row("SELECT max(kv_blocks_used) AS blocks FROM steps WHERE instance = ?", case.engine["instance"])[
        "blocks"
    ]
    advice = f"Raise {case.setting('max_seqs')}, or add a replica."
    if peak and case.engine["num_blocks"]:
        share = peak / case.engine["num_blocks"]
        advice += f" KV use peaked at {percent(share)} of the pool"
        advice += f", so raise {case.flag('num_blocks')} with it." if share > 0.5 else ", so there is room."
    return advice, "Larger batches make each step slower, so every stream's gaps grow, and they use more KV."
