"""Prefill that reuse could have avoided."""

from tracekit.diagnosis.case import MAX_CULPRITS, Case, Row, request_ids, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation, Settings
from tracekit.diagnosis.trial import Trial
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability
from tracekit.model.instances import Kind
from tracekit.store.database import Connection, rows, value

_BY_REASON = {
    "evicted": (
        "their prefixes had been evicted",
        "Raise {blocks}, or route requests that share a prefix to one replica.",
        "More blocks take device memory; routing by prefix balances load less evenly.",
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
            coalesce(miss_reason, 'unknown') AS reason,
            count(*) AS requests,
            sum(lost_tokens)::BIGINT AS tokens,
            sum(priced.ns)::BIGINT AS prefill_ns,
            median(diverged_at) AS diverged_at
        FROM _selected JOIN priced USING (request_no)
        WHERE lost_tokens > 0
        GROUP BY 1 ORDER BY prefill_ns DESC
        """,
    )


def _explain(case: Case) -> Explanation:
    reasons = misses_by_reason(case.db)
    culprits = case.rows(
        "FROM requests WHERE lost_tokens > 0 ORDER BY lost_tokens DESC, request_no LIMIT ?", MAX_CULPRITS
    )
    evidence = [
        Observation(
            Fact("{reason}: {requests:request} ran {tokens:reusable token} again, {prefill_ns} of prefill.", **miss),
            span_ids([culprit for culprit in culprits if culprit["miss_reason"] == miss["reason"]]),
            "estimated",
        )
        for miss in reasons
    ]
    main = reasons[0] if reasons else {"reason": None, "diverged_at": None}
    values = {
        "where": Fact("early" if main["diverged_at"] is None else "near token {diverged_at:.0f}", **main),
        "blocks": case.setting("num_blocks"),
        "block_size": case.setting("block_size"),
        "caching": case.flag("prefix_caching"),
    }
    why, move, price = (Fact(template, **values) for template in _BY_REASON.get(main["reason"] or "", _NOT_SHOWN))
    summary = "Prompts missed the prefix cache because {why}, which cost requests {cost_ns}."
    return Explanation(
        Fact(summary, why=why, cost_ns=case.cost_ns), evidence, request_ids(culprits), Advice(move, price)
    )


def _blind_spot(kind: Kind) -> Fact:
    why = "misses have no reason." if kind.can(Ability.CACHE_HITS) else "no cache hit is recorded."
    return Fact(
        "Whether prefix reuse was missed: " + ("no request records a miss reason." if kind.can(Ability.STEPS) else why)
    )


def _moves(trial: Trial) -> list[Settings] | Fact:
    if not trial.knows_sharing:
        return Fact("the trace does not record who shares a prefix")
    if not trial.workers[0].prefix_caching:
        return [{"prefix_caching": True}]
    was_evicted = value(trial.db, "SELECT bool_or(miss_reason = 'evicted') FROM requests")
    return [{"num_blocks": blocks} for blocks in trial.larger_pools() if was_evicted and not trial.has_pools]


CAUSE = Cause(
    name="prefix_cache_miss",
    claims=(Claim(Delay.AVOIDABLE_PREFILL),),
    explain=_explain,
    needs=frozenset({Ability.MISS_REASONS}),
    blind_spot=_blind_spot,
    moves=_moves,
    judged_by="ttft_p50_ms",
)
