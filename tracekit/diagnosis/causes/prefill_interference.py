"""Streams stalled by other requests' prompts."""

from typing import Any

from tracekit.diagnosis.case import MAX_CULPRITS, OVERLOAD_SHARE, REPLICA_COST, Case, span_ids
from tracekit.diagnosis.causes.small_token_budget import NO_BUDGET_FITS
from tracekit.diagnosis.chunk_size import plan_chunks
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration, percent

# A prompt that cost others this much less than the worst did is a bystander.
_CULPRIT_SHARE = 0.1


def explain(case: Case) -> Finding:
    culprits = _culprits(case)
    streams = case.row("""
        SELECT
            sum(ns) FILTER (phase = 'interference') AS lost_ns,
            lost_ns / sum(ns) AS share,
            (SELECT max(worst_gap_ns) FROM requests) AS worst_gap_ns,
            (SELECT quantile_cont(gap_ns, 0.99) FROM tokens) AS p99_ns
        FROM ledger WHERE stage = 'stream'
    """)
    steps = case.rows("FROM steps WHERE prompt_ns > 0 ORDER BY prompt_ns DESC LIMIT 3")
    evidence = []
    if steps:
        text = (
            f"Step {steps[0]['step_id']} took {duration(steps[0]['busy_ns'])} with "
            f"{count(steps[0]['prompt_tokens'], 'prompt token')} in it; a decode step takes about "
            f"{duration(case.engine['typical_step_ns'])}."
        )
        evidence.append(Evidence(text, span_ids(steps)))
    if streams["lost_ns"]:
        evidence += [
            Evidence(
                f"The worst gap between tokens was {duration(streams['worst_gap_ns'])}; "
                f"p99 was {duration(streams['p99_ns'])}."
            ),
            Evidence(
                f"Streams lost {duration(streams['lost_ns'])} to prompts, {percent(streams['share'])} of their time.",
                span_ids(culprits),
                "estimated",
            ),
        ]
    if culprits and _stands_out(culprits[0]):
        return case.finding(_accuse(case, culprits[0]), evidence, culprits, *_advise(case, culprits))
    summary = "Prompts whose requests are not in the trace held others up."
    if culprits:
        summary = (
            f"Many prompts, none of them unusual, held streams up for {duration(streams['lost_ns'] or 0)} in all; "
            f"the worst gap was {duration(streams['worst_gap_ns'])}."
        )
    return case.finding(summary, evidence, [], *_advise(case, culprits))


def _stands_out(culprit: dict[str, Any]) -> bool:
    return bool(culprit["is_outsized"] or culprit["blame_share"] >= _CULPRIT_SHARE)


def _culprits(case: Case) -> list[dict[str, Any]]:
    """Prompts that ran while the selected requests were open, preferring those that made a step too long."""
    return case.rows(
        """
        WITH suspects AS (
            SELECT
                request_no,
                bool_or(stall_ns > 0 AND own.fresh_ns > 0) AS stalled,
                bool_or(is_outsized) AS is_outsized
            FROM _prompt_costs AS own JOIN _step_costs USING (step_no)
            WHERE instance IN (SELECT instance FROM instances)
                AND end_ns > (SELECT min(start_ns) FROM requests) AND start_ns < (SELECT max(end_ns) FROM requests)
            GROUP BY request_no
        ),
        guilty AS (
            FROM suspects JOIN _blame USING (request_no) QUALIFY stalled OR NOT bool_or(stalled) OVER ()
        )
        SELECT *, (interference_ns + queue_delay_ns) / sum(interference_ns + queue_delay_ns) OVER () AS blame_share
        FROM guilty JOIN _requests USING (request_no)
        QUALIFY interference_ns + queue_delay_ns >= ? * max(interference_ns + queue_delay_ns) OVER ()
        ORDER BY interference_ns DESC, queue_delay_ns DESC LIMIT ?
        """,
        _CULPRIT_SHARE,
        MAX_CULPRITS,
    )


def _accuse(case: Case, culprit: dict[str, Any]) -> str:
    who = f"Request {culprit['request_id']} ({count(culprit['input_tokens'] or 0, 'prompt token')})"
    if not culprit["interference_ns"]:
        return f"{who} kept others in the queue for {duration(culprit['queue_delay_ns'])} in all."
    stalls = case.row(
        """
        SELECT count(*) AS streams, max(lost_ns) AS longest_ns, max(num_steps) AS num_steps
        FROM (SELECT sum(ns) AS lost_ns, count(*) AS num_steps FROM _stalls WHERE culprit_no = ? GROUP BY victim_no)
        """,
        culprit["request_no"],
    )
    streams, longest = count(stalls["streams"], "stream"), duration(stalls["longest_ns"])
    harm = f"froze {streams} for {longest}"
    if stalls["num_steps"] > 1:
        harm = f"held up {streams} for as much as {longest} over {stalls['num_steps']} steps"
    return f"{who} {harm}, {duration(culprit['interference_ns'])} in all."


def _advise(case: Case, culprits: list[dict[str, Any]]) -> tuple[str, str]:
    engine = case.engine
    plan = plan_chunks(case.db, engine["instance"], case.targets.stream_ns)
    if case.prompt_load >= OVERLOAD_SHARE:
        return (
            f"Prompts alone need an estimated {percent(case.prompt_load)} of the engine's time, so smaller chunks "
            "would only move the wait to the queue. Add a replica, or limit the arrival rate.",
            REPLICA_COST,
        )
    if plan is None:
        return (
            "No token budget leaves room for prompts beside the decodes: lower "
            f"{case.setting('max_seqs')}, or run prompts on another replica.",
            "Fewer slots mean more queueing; another replica costs a device.",
        )
    moves = [case.flag("policy")] if engine["policy"] in ("prefill_first", "static") else []
    if engine["chunked_prefill"] is False:
        moves.append(case.flag("chunked_prefill"))
    if engine["token_budget"] is None or plan.token_budget < engine["token_budget"]:
        moves.append(f"{case.flag('token_budget')} {plan.token_budget}")
    if case.targets.stream_ns and "small_token_budget" in case.all_causes and engine["policy"] == "decode_first":
        return NO_BUDGET_FITS.format(case.setting("token_budget")), REPLICA_COST
    if not moves:
        return (
            f"{case.setting('token_budget')} is already about as small as is useful. Send less prompt work to "
            "this engine: add a replica, or reuse prefixes.",
            "Another replica costs a device.",
        )
    trade_off = "Long prompts will take more steps, so their TTFT grows, as does the wait of prompts behind them."
    if culprits and culprits[0]["input_tokens"]:
        tokens = culprits[0]["input_tokens"] - (culprits[0]["cached_tokens"] or 0)
        trade_off += f" A prompt of {tokens:,} tokens would need an estimated {duration(plan.prefill_ns(tokens))}."
    return f"Use {' '.join(moves)}: by estimate, that caps a step near {duration(plan.step_ns)}.", trade_off
