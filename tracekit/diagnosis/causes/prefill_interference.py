"""Streams stalled by other requests' prompts."""

from tracekit.diagnosis import client_view
from tracekit.diagnosis.case import (
    CULPRIT_SHARE,
    MAX_CULPRITS,
    PROMPT_TOKENS,
    Case,
    Row,
    add_replica,
    request_ids,
    span_ids,
    with_length,
)
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.causes.small_token_budget import no_budget_fits
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_MORE_STEPS = Fact("Long prompts will take more steps, so their TTFT grows, as does the wait of prompts behind them.")


def _explain(case: Case) -> Explanation:
    if not case.can(Ability.STAGES):
        return client_view.interference(case)
    streams = case.row("""
        SELECT
            coalesce(sum(ns) FILTER (phase = 'interference'), 0) AS lost_ns,
            lost_ns / sum(ns) AS lost_share,
            (SELECT max(worst_gap_ns) FROM requests) AS worst_gap_ns,
            (SELECT itl_ms.p99 * 1e6 FROM _itl) AS p99_ns
        FROM ledger WHERE stage = 'stream'
    """)
    return _from_steps(case, streams) if case.can(Ability.STEPS) else _from_overlaps(case, streams)


def _from_steps(case: Case, streams: Row) -> Explanation:
    culprits = _culprits(case)
    steps = case.rows("FROM _case_costs WHERE prompt_ns > 0 ORDER BY prompt_ns DESC, step_no LIMIT 3")
    longest = (
        "Step {step_id} took {busy_ns} with {prompt_tokens:prompt token} in it; a decode step takes about {step_ns}."
    )
    evidence = [
        Observation(Fact(longest, **step, step_ns=case.instance["typical_step_ns"]), span_ids(steps))
        for step in steps[:1]
    ]
    if streams["lost_share"]:
        lost = Fact("Prompts took {lost_share} of the streams' time, ordinary ones included.", **streams)
        evidence += [
            Observation(Fact("The worst gap between tokens was {worst_gap_ns}; p99 was {p99_ns}.", **streams)),
            Observation(lost, span_ids(culprits), "estimated"),
        ]
    advice = _advise(case)
    if culprits and (culprits[0]["is_outsized"] or culprits[0]["blame_share"] >= CULPRIT_SHARE):
        return Explanation(_accuse(case, culprits[0]), evidence, request_ids(culprits), advice, PROMPT_TOKENS)
    summary = "Prompts that are not in the trace, or that ran before the selected requests arrived, held them up."
    if culprits:
        summary = (
            "Many prompts, none of them unusual, held others up for {cost_ns} in all; the worst gap was {worst_gap_ns}."
        )
    return Explanation(Fact(summary, **streams, cost_ns=case.cost_ns), evidence, [], advice, PROMPT_TOKENS)


def _culprits(case: Case) -> list[Row]:
    """By what they cost the selected requests, preferring those that made a step too long."""
    return case.rows(
        """
        WITH
            suspects AS (
                SELECT
                    request_no,
                    bool_or(stall_ns > 0 AND own.fresh_ns > 0) AS stalled,
                    bool_or(is_outsized) AS is_outsized
                FROM _prompt_costs AS own JOIN _case_costs USING (step_no)
                GROUP BY request_no
            ),
            guilty AS (
                SELECT *, interference_ns + queue_delay_ns AS harm_ns
                FROM suspects JOIN _steps_harm('_selected', 0, 9223372036854775807) USING (request_no)
                QUALIFY stalled OR NOT bool_or(stalled) OVER ()
            )
        FROM (
            SELECT *, harm_ns / sum(harm_ns) OVER () AS blame_share FROM guilty SEMI JOIN _requests USING (request_no)
            QUALIFY harm_ns >= ? * max(harm_ns) OVER ()
            ORDER BY interference_ns DESC, queue_delay_ns DESC, request_no LIMIT ?
        ) JOIN _requests USING (request_no)
        ORDER BY interference_ns DESC, queue_delay_ns DESC, request_no
        """,
        CULPRIT_SHARE,
        MAX_CULPRITS,
    )


def _stalled_streams(case: Case, culprit: Row) -> Row:
    return case.row(
        """
        SELECT count(*) AS streams, max(lost_ns) AS longest_ns, max(num_steps) AS num_steps
        FROM (
            SELECT victim_no, sum(ns) AS lost_ns, count(*) AS num_steps FROM _stalls WHERE culprit_no = ? GROUP BY ALL
        )
        SEMI JOIN requests ON request_no = victim_no
        """,
        culprit["request_no"],
    )


def _accuse(case: Case, culprit: Row) -> Fact:
    # The time and place that follow are those of the whole cost, which is then no one request's doing.
    is_one_of_many = culprit["blame_share"] < CULPRIT_SHARE
    ending = ". It was one of many prompts, which cost requests {cost_ns} in all." if is_one_of_many else "."
    who = with_length(culprit)
    if not culprit["interference_ns"]:
        return Fact("Request {who} kept others waiting in the queue" + ending, who=who, cost_ns=case.cost_ns)
    stalls = _stalled_streams(case, culprit)
    harm = "froze {streams:stream} for {longest_ns}"
    if (stalls["num_steps"] or 0) > 1:
        harm = "held up {streams:stream} for as much as {longest_ns} over {num_steps} steps"
    return Fact("Request {who} " + harm + ending, who=who, cost_ns=case.cost_ns, **stalls)


def _advise(case: Case) -> Advice:
    instance = case.instance
    if share := case.overload_share:
        why = "Prompts alone need an estimated {share} of the engine's time. Add a replica, or limit the arrival rate."
        return add_replica(Fact(why, share=share))
    if case.targets.stream_ns and "small_token_budget" in case.all_causes and instance["policy"] == "decode_first":
        return no_budget_fits(case)
    flags = [case.flag("policy")] if instance["policy"] in ("prefill_first", "static") else []
    if instance["chunked_prefill"] is False:
        flags.append(case.flag("chunked_prefill"))
    template = "Lower {budget}, and use {flags}." if flags else "Lower {budget}."
    return Advice(Fact(template, budget=case.setting("token_budget"), flags=tuple(flags)), _MORE_STEPS)


def _from_overlaps(case: Case, streams: Row) -> Explanation:
    culprits = case.outsized_culprits("interference_ns + queue_delay_ns")
    slower = Fact("Others' prompts took about {lost_share} of the streams' time.", **streams)
    evidence = [Observation(slower, span_ids(culprits), "estimated")]
    if streams["worst_gap_ns"] is not None:
        evidence.append(Observation(Fact("The worst gap between tokens was {worst_gap_ns}.", **streams)))
    for waiter in case.rows("FROM _selected WHERE step_wait_ns > 0 ORDER BY step_wait_ns DESC, request_no LIMIT 1"):
        waited = Fact(
            "{request_id} waited {step_wait_ns} for the running step before it reached the queue; a decode step takes "
            "about {step_ns}.",
            **waiter,
            step_ns=case.instance["typical_step_ns"],
        )
        evidence.append(Observation(waited, [waiter["span_id"]], "estimated"))
    summary = Fact(
        "Many prompts, none of them unusual, held others up for about {cost_ns} in all.", cost_ns=case.cost_ns
    )
    for top in culprits[:1]:
        harms = {"interference_ns": "{streams:stream}", "queue_delay_ns": "those waiting to start"}
        costs = [Fact(harm, **_stalled_streams(case, top)) for name, harm in harms.items() if top[name]]
        template = "Request {who} ran its prompt for about {prefill_ns}, which held up {costs}."
        summary = Fact(template, who=with_length(top), prefill_ns=top["prefill_ns"], costs=costs)
    return Explanation(
        summary, evidence, request_ids(culprits), Advice(_lower_the_budget(case), _MORE_STEPS), PROMPT_TOKENS
    )


def _lower_the_budget(case: Case) -> Fact:
    template = "Lower {budget}"
    if not case.rows("FROM _chunking WHERE instance = ?", case.instance["instance"]):
        template += ", with {chunking}"
    if "small_token_budget" in case.all_causes:
        template += ", but only if streams matter more than the prompts that already queue behind chunks"
    return Fact(template + ".", budget=case.flag("token_budget"), chunking=case.flag("chunked_prefill"))


def _moves(trial: Trial) -> list[Ladder]:
    return [trial.smaller_budgets()]


CAUSE = Cause(
    name="prefill_interference",
    claims=(Claim(Delay.OTHERS_PROMPTS),),
    explain=_explain,
    comes_with_bursts=True,
    needs=frozenset({Ability.STEPS}),
    blind_spot=lambda _: Fact(
        "Exactly whose prompt held up whom: that is inferred from where requests overlap in time."
    ),
    moves=_moves,
    judged_by=("worst_gap_p99_ms",),
)
