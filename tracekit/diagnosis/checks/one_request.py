"""Step 1: where the worst served request's time went."""

from tracekit.diagnosis.case import Row
from tracekit.diagnosis.checks.inquiry import NOTABLE_STEPS, Inquiry
from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.diagnosis.story import breakdown
from tracekit.store.database import Connection, row, value


def worst_request_query(requests: str) -> str:
    return f"{worst_first_query(requests)} LIMIT 1"


def worst_first_query(requests: str) -> str:
    """Those requests by how much they lost beyond what is ordinary, or failing that, by their wait to start."""
    return f"""
        SELECT request_no FROM {requests} LEFT JOIN _typical_steps USING (instance) LEFT JOIN (
            SELECT request_no, sum(excess_ns) AS lost_ns
            FROM (FROM _delays UNION ALL BY NAME FROM _outside_delays) GROUP BY request_no
        ) USING (request_no)
        ORDER BY if(lost_ns > {NOTABLE_STEPS} * typical_step_ns, lost_ns, 0) DESC, ttft_ns DESC NULLS LAST, request_no
    """


def check(inquiry: Inquiry) -> Answer:
    db = inquiry.db
    # Chosen once for every source, since the views draw this request under these words.
    request = row(db, "FROM requests WHERE request_no = ?", value(db, worst_request_query("requests")))
    if inquiry.is_client_only and not inquiry.causes - {"outside_engine", "unknown"}:
        return _from_the_client(db, request)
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
    request_no = request["request_no"]
    stages = {"waiting": breakdown(db, request_no, "ttft"), "streaming": breakdown(db, request_no, "stream")}
    return Answer("found" if inquiry.causes - {"outside_engine"} else "clear", Fact(template, **request, **stages))


def _from_the_client(db: Connection, request: Row) -> Answer:
    seen = row(
        db,
        """
        SELECT
            median(ttft_ns) AS median_ns,
            count(*) FILTER (ttft_ns IS NULL AND status != 'refused') AS unanswered,
            max(e2e_ns) FILTER (ttft_ns IS NULL) AS unanswered_ns
        FROM requests
        """,
    )
    unanswered = Fact("{unanswered:request} got no token in up to {unanswered_ns}.", **seen)
    worst = Fact("No token arrived.") if seen["median_ns"] is None else _as_seen(db, request, seen["median_ns"])
    return Answer("cannot_tell", paragraph(worst, unanswered if seen["unanswered"] else None))


def _as_seen(db: Connection, request: Row, median_ns: float) -> Fact:
    if request["ttft_ns"] is None:
        return Fact("The worst served is {request_id}, which had no first token in {e2e_ns}.", **request)
    template = "The worst served is {request_id}. TTFT {ttft_ns}, where the median is {median_ns}. "
    query = "SELECT bool_or(phase != 'unexplained') FROM _ledger WHERE request_no = ? AND stage = 'ttft'"
    is_known = value(db, query, request["request_no"])
    template += "Its wait: {phases}." if is_known else "Where that time went is not known."
    if request["worst_gap_ns"] is not None:
        template += " Its worst gap was {worst_gap_ns}."
    return Fact(template, **request, median_ns=median_ns, phases=breakdown(db, request["request_no"], "ttft"))
