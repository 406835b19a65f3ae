"""Preemption and recomputation, or admission waiting for blocks."""

from typing import Any

from tracekit.diagnosis.case import MAX_CULPRITS, Case, span_ids
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration, percent, series

_LOSSES = {
    "admission": "waiting for blocks in the queue",
    "preempted": "preempted",
    "recompute": "recomputing",
    "others_recompute": "behind others' recomputation",
    "transfer_room": "waiting for room on the decode worker",
}


def explain(case: Case) -> Finding:
    preemptions = case.rows(
        "SELECT *, count(*) OVER () AS total FROM preemptions ORDER BY end_ns - start_ns DESC LIMIT 3"
    )
    pool = case.row(
        """
        SELECT
            max(kv_blocks_used) AS peak_blocks,
            sum(busy_ns) FILTER (wait_reason = 'kv_blocks') / sum(busy_ns) AS blocked_share,
            (SELECT coalesce(sum(new_tokens), 0) FROM members WHERE kind = 'recompute') AS recomputed_tokens
        FROM steps WHERE instance = ?
        """,
        case.engine["instance"],
    )
    evidence = []
    if pool["peak_blocks"] and case.engine["num_blocks"]:
        text = (
            f"Use peaked at {pool['peak_blocks']:,} of {case.engine['num_blocks']:,} blocks, and admission was "
            f"stopped for lack of them during {percent(pool['blocked_share'] or 0)} of step time."
        )
        evidence.append(Evidence(text))
    if preemptions:
        worst = preemptions[0]
        by = "its own growth" if worst["by_request_id"] == worst["request_id"] else worst["by_request_id"]
        text = (
            f"{count(worst['total'], 'preemption')} made {count(pool['recomputed_tokens'], 'token')} run again. "
            f"The longest: {worst['request_id']} was displaced by {by or 'a request not in the trace'} for "
            f"{duration(worst['end_ns'] - worst['start_ns'])}."
        )
        evidence.append(Evidence(text, span_ids(preemptions)))
    return case.finding(
        describe_losses(case),
        evidence,
        _displacers(case) or _largest_holders(case),
        f"Raise {case.setting('num_blocks')}. If memory is short, lower {case.setting('max_seqs')} so that fewer "
        "requests start than can finish, or add a replica.",
        "More blocks take device memory and allow larger, slower steps; fewer slots move the wait to the queue.",
    )


def describe_losses(case: Case) -> str:
    losses = series(f"{duration(ns)} {_LOSSES[detail]}" for detail, ns in case.details.items())
    return f"The KV pool ran out: requests spent {losses}."


def _displacers(case: Case) -> list[dict[str, Any]]:
    return case.rows(
        """
        SELECT by_request_id AS request_id FROM preemptions WHERE by_request_id != preemptions.request_id
        GROUP BY 1 ORDER BY sum(end_ns - start_ns) DESC, 1 LIMIT ?
        """,
        MAX_CULPRITS,
    )


def _largest_holders(case: Case) -> list[dict[str, Any]]:
    """By tokens held, times the time for which others were refused blocks."""
    return case.rows(
        """
        SELECT request_id FROM _members JOIN steps USING (step_no) JOIN _requests USING (request_no)
        WHERE wait_reason = 'kv_blocks'
        GROUP BY request_no, request_id ORDER BY sum((context_tokens + new_tokens)::DOUBLE * busy_ns) DESC LIMIT ?
        """,
        MAX_CULPRITS,
    )
