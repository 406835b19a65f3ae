"""Prefill that reuse could have avoided."""

from tracekit.diagnosis.case import MAX_CULPRITS, Case, Row, request_ids, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Blame, Explanation, Fact, Observation
from tracekit.diagnosis.trial import Ladder, Trial, scaled
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability
from tracekit.model.instances import Kind
from tracekit.store.database import Connection, rows, value

_BY_REASON = {
    "routing": (
        "the router sent them away from the instance that held their prefix",
        "Route by prefix or by conversation, so that requests which share a prefix reach the same replica.",
        "Routing by prefix balances load less evenly.",
    ),
    "evicted": (
        "their prefixes had been evicted",
        "Route requests that share a prefix to one replica, or if the prefixes outgrow the pool, raise {blocks}.",
        "Routing by prefix balances load less evenly; more blocks take device memory.",
    ),
    "diverged": (
        "they differ {where}, ahead of a long shared part",
        "Move what varies, such as a timestamp or a user's name, to after the shared part of the prompt.",
        "A reordered prompt can change the model's answers, so check them.",
    ),
    "salt": (
        "equal prefixes had different salts",
        "Give one cache_salt to all requests that may share a prefix.",
        "Requests under one salt can detect each other's prompts by timing.",
    ),
    "disabled": (
        "it is switched off",
        "Use {caching}.",
        "Hashing costs a little host time, and users can detect each other's prompts unless salted.",
    ),
    "short": (
        "what they share is less than a block",
        "Lower {block_size}.",
        "Smaller blocks make block tables longer and attention a little slower.",
    ),
}
_OTHERWISE = {
    "evicted": Advice(
        Fact(
            "Route requests that share a prefix to one replica. Check that the engine's cache has no smaller limit of "
            "its own, and that this model can resume from a cached prefix."
        ),
        Fact("Routing by prefix balances load less evenly."),
    ),
    "short": Advice(Fact("Put all that prompts share at their start."), Fact("That can change the model's answers.")),
    "disabled": None,
}
_MISSED = Blame(
    "SELECT request_no, tokens AS weight FROM _misses SEMI JOIN _suspects USING (request_no)",
    "{who} had {share} of the missed tokens",
)
_HIT_RATES = """
    SELECT
        coalesce(sum(cached_tokens), 0) / sum(input_tokens) AS share,
        share + sum(tokens) FILTER (reason = 'routing') / sum(input_tokens) AS possible_share
    FROM _selected LEFT JOIN _misses USING (request_no)
"""
_NOT_SHOWN = (
    "of something that this selection does not show",
    "Widen the selection to the requests whose prompts ran, and read their miss_reason.",
    "Nothing.",
)


def misses_by_reason(db: Connection) -> list[Row]:
    """Each reason's requests, tokens and estimated prefill time, costliest first."""
    return rows(
        db,
        """
        WITH priced AS (SELECT request_no, sum(avoidable_ns) AS ns FROM _prompt_costs GROUP BY request_no)
        SELECT
            reason,
            count(*) AS requests,
            sum(tokens)::BIGINT AS tokens,
            sum(priced.ns)::BIGINT AS prefill_ns,
            median(diverged_at) AS diverged_at,
            arg_max(span_id, (tokens, -request_no)) AS span_id
        FROM _misses JOIN _selected USING (request_no) JOIN priced USING (request_no)
        GROUP BY 1 ORDER BY prefill_ns DESC
        """,
    )


def can_trace_reuse(db: Connection) -> bool:
    """Across instances. Conversation ids miss a shared system prompt, but that is soon cached on every instance."""
    return bool(
        value(
            db, "SELECT count(*) FILTER (has_marks) >= count(*) / 2 FROM _selected LEFT JOIN _marked USING (request_no)"
        )
    )


def _explain(case: Case) -> Explanation:
    reasons = misses_by_reason(case.db)
    culprits = case.rows(
        """
        FROM _misses JOIN _suspects USING (request_no) QUALIFY _stands_out(tokens)
        ORDER BY tokens DESC, request_no LIMIT ?
        """,
        MAX_CULPRITS,
    )
    seen = "{reason}: {requests:request} ran {tokens:reusable token} again, {prefill_ns} of prefill."
    evidence = [Observation(Fact(seen, **miss), span_ids([miss]), "estimated") for miss in reasons]
    if any(miss["reason"] == "routing" for miss in reasons):
        hits = "The cache supplied {share} of prompt tokens. With each sent to its prefix, about {possible_share}."
        evidence.append(Observation(Fact(hits, **case.row(_HIT_RATES)), basis="estimated"))
    main = reasons[0] if reasons else {"reason": None, "diverged_at": None}
    values = {
        "where": Fact("early" if main["diverged_at"] is None else "near token {diverged_at:.0f}", **main),
        "blocks": case.setting("num_blocks"),
        "block_size": case.setting("block_size"),
        "caching": case.flag("prefix_caching"),
    }
    why, move, price = (Fact(template, **values) for template in _BY_REASON.get(main["reason"] or "", _NOT_SHOWN))
    summary = "Prompts missed the prefix cache because {why}, which cost requests {cost_ns}."
    advice = Advice(
        move, price, is_setting=main["reason"] in _OTHERWISE, otherwise=_OTHERWISE.get(main["reason"] or "")
    )
    return Explanation(Fact(summary, why=why, cost_ns=case.cost_ns), evidence, request_ids(culprits), advice, _MISSED)


def _blind_spot(kind: Kind) -> Fact:
    why = "misses have no reason." if kind.can(Ability.CACHE_HITS) else "no cache hit is recorded."
    return Fact(
        "Whether prefix reuse was missed: " + ("no request records a miss reason." if kind.can(Ability.STEPS) else why)
    )


def _moves(trial: Trial) -> list[Ladder] | Fact:
    if [miss["reason"] for miss in misses_by_reason(trial.db)][:1] == ["routing"]:
        return []
    if not value(trial.db, "SELECT count(shared_tokens) FROM _selected"):
        return Fact("the trace does not record who shares a prefix")
    if not trial.replays_cache:  # A sample starts with an empty cache. Otherwise, the pool does not explain the misses.
        return Fact("a replay of part of the trace does not give its cache hits") if trial.is_sample else []
    engine, reasons = trial.workers[0], {miss["reason"] for miss in misses_by_reason(trial.db)}
    if not engine.prefix_caching:
        return [Ladder([{"prefix_caching": True}])]
    sizes = [size for size in (256, 64, 16) if size < engine.block_size and "short" in reasons]
    pools = scaled(engine.num_blocks, (1.25, 1.5, 2, 3, 4)) if "evicted" in reasons and not trial.has_pools else []
    return [Ladder([{"num_blocks": blocks} for blocks in pools]), Ladder([{"block_size": size} for size in sizes])]


CAUSE = Cause(
    name="prefix_cache_miss",
    claims=(Claim(Delay.AVOIDABLE_PREFILL),),
    explain=_explain,
    needs=frozenset({Ability.MISS_REASONS}),
    blind_spot=_blind_spot,
    moves=_moves,
    judged_by=("ttft_p50_ms",),
)
