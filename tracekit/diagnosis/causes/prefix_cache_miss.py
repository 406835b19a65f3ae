"""Prefill that reuse could have avoided."""

from typing import Any

from tracekit.database import Connection, rows
from tracekit.diagnosis.case import MAX_CULPRITS, Case, span_ids
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration


def misses_by_reason(db: Connection) -> list[dict[str, Any]]:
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


def explain(case: Case) -> Finding:
    reasons = misses_by_reason(case.db)
    culprits = case.rows(
        "FROM requests WHERE lost_tokens > 0 ORDER BY lost_tokens DESC, request_no LIMIT ?", MAX_CULPRITS
    )
    evidence = [
        Evidence(
            f"{miss['reason']}: {count(miss['requests'], 'request')} ran {count(miss['tokens'], 'reusable token')} "
            f"again, {duration(miss['prefill_ns'])} of prefill.",
            span_ids([culprit for culprit in culprits if culprit["miss_reason"] == miss["reason"]]),
            "estimated",
        )
        for miss in reasons
    ]
    main = reasons[0] if reasons else {"reason": "unknown"}
    why, advice, trade_off = _interpret(case, main)
    summary = f"Prompts missed the prefix cache because {why}, which cost requests {duration(case.cost_ns)}."
    return case.finding(summary, evidence, culprits, advice, trade_off)


def _interpret(case: Case, miss: dict[str, Any]) -> tuple[str, str, str]:
    match miss["reason"]:
        case "evicted":
            return (
                "their prefixes had been evicted",
                f"Raise {case.setting('num_blocks')}, or route requests that share a prefix to one replica.",
                "More blocks take device memory; routing by prefix balances load less evenly.",
            )
        case "diverged":
            where = "early" if miss["diverged_at"] is None else f"near token {miss['diverged_at']:.0f}"
            return (
                f"they differ {where}, ahead of a long shared part",
                "Move what varies, such as a timestamp or a user's name, to after the shared part of the prompt.",
                "A reordered prompt can change the model's answers, so check them.",
            )
        case "salt":
            return (
                "equal prefixes had different salts",
                "Give one cache_salt to all requests that may share a prefix.",
                "Requests under one salt can detect each other's prompts by timing.",
            )
        case "disabled":
            return (
                "it is switched off",
                f"Use {case.flag('prefix_caching')}.",
                "Hashing costs a little host time, and users can detect each other's prompts unless salted.",
            )
        case "short":
            return (
                "what they share is less than a block",
                f"Lower {case.setting('block_size')}.",
                "Smaller blocks make block tables longer and attention a little slower.",
            )
    return (
        "of something that this selection does not show",
        "Widen the selection to the requests whose prompts ran, and read their miss_reason.",
        "Nothing.",
    )
