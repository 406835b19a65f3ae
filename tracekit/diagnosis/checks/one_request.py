"""Step 1: where the worst served request's time went."""

from tracekit.diagnosis.checks.inquiry import NOTABLE_STEPS, Inquiry
from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.diagnosis.story import breakdown
from tracekit.store.database import row, value


def worst_request_query(requests: str) -> str:
    """Of those requests, the one that lost most beyond what is ordinary, or failing that, waited longest to start."""
    return f"""
        SELECT request_no FROM {requests} LEFT JOIN _typical_steps USING (instance) LEFT JOIN (
            SELECT request_no, sum(excess_ns) AS lost_ns
            FROM (FROM _delays UNION ALL BY NAME FROM _outside_delays) GROUP BY request_no
        ) USING (request_no)
        ORDER BY if(lost_ns > {NOTABLE_STEPS} * typical_step_ns, lost_ns, 0) DESC, ttft_ns DESC NULLS LAST, request_no
        LIMIT 1
    """


def check(inquiry: Inquiry) -> Answer:
    if inquiry.is_client_only and not inquiry.causes - {"outside_engine", "unknown"}:
        return _from_the_client(inquiry)
    db = inquiry.db
    request_no = value(db, worst_request_query("requests"))
    request = row(db, "FROM requests WHERE request_no = ?", request_no)
    template = "The worst served is {request_id}. "
    if request["ttft_ns"] is not None:
        template += "TTFT {ttft_ns}: {waiting}."
    elif request["output_tokens"]:
        return Answer("cannot_tell", Fact(template + "The step of its first token is not in the trace.", **request))
    else:
        template += "It got no token in {e2e_ns}: {waiting}."
    if request["worst_gap_ns"] is not None:
        template += " Its worst gap was {worst_gap_ns}."
    elif request["tpot_ns"] is not None:
        template += " Its stream: {streaming}."
    stages = {"waiting": breakdown(db, request_no, "ttft"), "streaming": breakdown(db, request_no, "stream")}
    return Answer("found" if inquiry.causes - {"outside_engine"} else "clear", Fact(template, **request, **stages))


def _from_the_client(inquiry: Inquiry) -> Answer:
    seen = row(
        inquiry.db,
        """
        SELECT
            arg_max(request_id, ttft_ns) AS slowest_id, max(ttft_ns) AS worst_ns, median(ttft_ns) AS median_ns,
            arg_max(request_no, ttft_ns) AS slowest_no,
            count(*) FILTER (ttft_ns IS NULL AND status != 'refused') AS unanswered,
            max(e2e_ns) FILTER (ttft_ns IS NULL) AS unanswered_ns
        FROM requests
        """,
    )
    slowest = Fact(
        "Of those that got a first token, {slowest_id} waited longest, {worst_ns}; the median is {median_ns}.",
        **seen,
    )
    if seen["worst_ns"] is not None:
        phases = Fact("Its wait: {phases}.", phases=breakdown(inquiry.db, seen["slowest_no"], "ttft"))
        query = "SELECT bool_or(phase != 'unexplained') FROM _ledger WHERE request_no = ? AND stage = 'ttft'"
        is_known = value(inquiry.db, query, seen["slowest_no"])
        slowest = paragraph(slowest, phases if is_known else Fact("Where that time went is not known."))
    unanswered = Fact("{unanswered:request} got no token in up to {unanswered_ns}.", **seen)
    answered = Fact("No token arrived.") if seen["worst_ns"] is None else slowest
    return Answer("cannot_tell", paragraph(answered, unanswered if seen["unanswered"] else None))
