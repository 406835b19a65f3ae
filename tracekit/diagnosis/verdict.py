"""The first lines of a diagnosis. Whatever the findings leave out of account is said before them."""

from typing import Any

from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.client_view import buffering
from tracekit.diagnosis.facts import PREDICTED, Fact, FoundCause, Period, first_few, paragraph
from tracekit.diagnosis.problems import false_first_tokens, outside_failures, unread_backlogs
from tracekit.store.database import Connection, row, value

# With more than this unexplained or unrecorded, finding nothing rules nothing out.
_BLIND_SHARE = 0.05
_UNACCOUNTED = """
    SELECT *, stepless + unserved + strangers AS number, number / (requests + unserved + strangers) AS share FROM
        (SELECT count(*) AS requests FROM _selected),
        (SELECT count(*) AS stepless, list(DISTINCT name ORDER BY name) AS names
         FROM _selected SEMI JOIN _stepless_instances USING (instance) JOIN _instance_names USING (instance)),
        (SELECT count(*) AS unserved FROM _picked_unserved_clients WHERE status NOT IN ('failed', 'refused')),
        (SELECT count(DISTINCT (stretch.instance, key)) AS strangers
         FROM _stretches AS stretch JOIN _met_steps ON step_no = first_step_no WHERE request_no IS NULL)
"""
# A test with a time limit drops what is open, all at once, while others are still being completed.
_DROPPED_AT_THE_END = """
    WITH run AS (
        SELECT max(end_ns) AS last_ns, max(end_ns) FILTER (status = 'ok') AS last_ok_ns,
            max(e2e_ns) FILTER (status = 'ok') AS longest_ns, median(e2e_ns) FILTER (status = 'ok') AS usual_ns
        FROM _requests
    )
    SELECT bool_and(end_ns >= last_ns - usual_ns / 10 AND e2e_ns <= longest_ns AND last_ns - last_ok_ns <= usual_ns)
    FROM _selected, run WHERE status = 'aborted'
"""
_GAPS = {
    "stepless": "{stepless:request} ran where no steps were recorded ({names})",
    "unserved": "{unserved:request} that clients sent left no span on any server",
    "strangers": "{strangers:request} ran in steps but left no span",
}


def blind_share(inquiry: Inquiry) -> float | None:
    """The share of an engine's request time that is unexplained, if it is enough to hide a cause."""
    share = value(inquiry.db, "SELECT sum(ns) FILTER (phase = 'unexplained') / sum(ns) FROM ledger") or 0
    return share if share > _BLIND_SHARE and not inquiry.is_client_only else None


def verdict(
    inquiry: Inquiry, causes: list[FoundCause], figures: dict[str, Any], met: dict[str, Any] | None, blind: float | None
) -> Fact:
    """`blind` is from `blind_share`."""
    db, unseen, slower = inquiry.db, unaccounted(inquiry.db), _far_slower(inquiry.db)
    caveats = (
        _unserved(db, figures),
        outside_failures(db),
        _hung_up(db, causes),
        false_first_tokens(db),
        buffering(db) if inquiry.is_client_only else None,
        unseen,
        slower,
        *unread_backlogs(db)[:1],
    )
    if causes:
        hidden = Fact("But {share} of request time is unexplained, and may hide a larger cause.", share=blind)
        conclusion = paragraph(causes[0].explanation.summary, hidden if blind else None)
    else:
        conclusion = _without_a_cause(inquiry, met, blind, is_partial=bool(unseen or slower))
    return paragraph(PREDICTED if figures["predicted"] else None, *caveats, conclusion)


def _unserved(db: Connection, figures: dict[str, Any]) -> Fact | None:
    """They cost no time, so no cause would ever show them."""
    statuses = figures["statuses"]
    # An engine's abort is its caller's choice. A client's own is a timeout.
    is_client = figures["source"] == "client"
    dropped = None
    if is_client and "aborted" in statuses and value(db, _DROPPED_AT_THE_END):
        dropped = Fact(
            "The test ended with {number:request} still open, counted as aborted.", number=statuses["aborted"]
        )
    kinds = ("refused", "failed", "aborted") if is_client and not dropped else ("refused", "failed")
    lost = [Fact("{number:,} {status}", number=statuses[kind], status=kind) for kind in kinds if kind in statuses]
    if not lost:
        return dropped
    query = """
        SELECT list(DISTINCT name ORDER BY name) AS names, min(end_ns) AS start_ns, max(end_ns) AS end_ns
        FROM requests JOIN _instance_names USING (instance) WHERE list_contains(?, status)
    """
    names, *edges_ns = row(db, query, list(kinds)).values()
    where = ", on {names}." if len(names) < value(db, "SELECT count(*) FROM instances") else "."
    template = "Of {total:request}, some were never served: {lost}. That was from {period}" + where
    never = Fact(template, total=figures["requests"], lost=lost, period=Period(*edges_ns), names=first_few(names))
    return paragraph(never, dropped)


def _hung_up(db: Connection, causes: list[FoundCause]) -> Fact | None:
    query = """
        SELECT count(*) AS number, count(*) / (SELECT count(*) FROM requests) AS share, median(e2e_ns) AS after_ns
        FROM clients WHERE status = 'aborted'
    """
    gone = row(db, query)
    is_said = bool(causes) and causes[0].cause == "abandoned_work"
    template = "{number:client} ({share}) hung up before the answer was complete, typically after {after_ns}."
    return Fact(template, **gone) if gone["number"] and not is_said else None


def _far_slower(db: Connection) -> Fact | None:
    query = """
        SELECT list(name ORDER BY name) AS names, min(coalesce(decode_ratio, prompt_ratio)) AS ratio
        FROM _peer_paces SEMI JOIN instances USING (instance) JOIN _instance_names USING (instance) WHERE may_be_unlike
    """
    slower = row(db, query)
    template = (
        "The same work takes {ratio:.0f} times as long on {names} as elsewhere. The spans name no device: unless that "
        "is other hardware, it is the root of any slowness there."
    )
    return Fact(template, names=first_few(slower["names"]), ratio=slower["ratio"]) if slower["names"] else None


def unaccounted(db: Connection) -> Fact | None:
    unseen = row(db, _UNACCOUNTED)
    if unseen["share"] <= _BLIND_SHARE:
        return None
    gaps = [
        Fact(words, **unseen | {"names": first_few(unseen["names"] or [])})
        for name, words in _GAPS.items()
        if unseen[name]
    ]
    return Fact("Of the traffic, {share} is unaccounted for: {gaps}.", share=unseen["share"], gaps=gaps)


def _without_a_cause(inquiry: Inquiry, met: dict[str, Any] | None, blind: float | None, *, is_partial: bool) -> Fact:
    if inquiry.is_client_only:
        return Fact("No cause found, but client spans cannot see inside the server, so none is ruled out.")
    if blind:
        return Fact("No cause found, but {share} of request time is unexplained, so none is ruled out.", share=blind)
    if met and (missed := met["violated"] - met["unserved"]):
        query = "SELECT cause, sum(overshoot_share) AS part FROM _harms GROUP BY 1 HAVING part >= 0.5 ORDER BY 2 DESC"
        cause = value(inquiry.db, query)
        return Fact(
            "No one cause stands out, though {missed:request} ({share}) missed a target"
            + (", most of all through {cause}." if cause else "."),
            missed=missed,
            share=missed / (met["met"] + met["violated"] + met["undecided"]),
            cause=cause,
        )
    if is_partial:
        return Fact("No other cause was found.")
    return Fact("No findings: no cause that this trace can show cost requests much time.")
