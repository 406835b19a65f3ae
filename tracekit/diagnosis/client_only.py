"""What can honestly be said of a run that only its client recorded."""

from tracekit.database import Connection, row, value
from tracekit.diagnosis import checks, device, load_contrast, pools
from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.causes.outside_engine import MOVES
from tracekit.diagnosis.results import Check, Evidence, Finding
from tracekit.wording import count, duration, percent

GET_SERVER_SPANS = (
    "Record the server's spans too (tracekit serve --out, or tracekit collect), and diagnose a folder that holds both."
)
NOTHING_FOUND = "No cause found, but client spans cannot see inside the server, so none is ruled out."
_NEEDS_SERVER = "That needs the server's spans."
# A stream is buffered if its tokens all arrive in this share of the time that it took.
_BUFFERED_SHARE, _MIN_BUFFERED_TOKENS = 0.002, 4


def all_checks(db: Connection, causes: set[str]) -> list[Check]:
    seen = row(
        db,
        f"""
        SELECT
            arg_max(request_id, ttft_ns) AS slowest_id, max(ttft_ns) AS ttft_ns, median(ttft_ns) AS median_ttft_ns,
            count(*) FILTER (ttft_ns IS NULL AND status != 'refused') AS unanswered,
            max(e2e_ns) FILTER (ttft_ns IS NULL) AS unanswered_ns,
            (SELECT max(gap_ns) FROM _client_gaps SEMI JOIN requests USING (request_no)) AS worst_gap_ns,
            (SELECT median(gap_ns) FROM tokens) AS gap_ns,
            (SELECT count(*) FROM _client_stalls SEMI JOIN requests USING (request_no)) AS stalls,
            (SELECT median(send_delay_ns) FROM _outlines SEMI JOIN requests USING (request_no)) AS send_delay_ns,
            avg((last_token_ns - first_token_ns < {_BUFFERED_SHARE} * e2e_ns)::INT)
                FILTER (seen_tokens >= {_MIN_BUFFERED_TOKENS}) AS buffered_share
        FROM _selected
        """,
    )
    inside = Check(checks.INSIDE, "cannot_tell", f"Sending was a median {duration(seen['send_delay_ns'])} late.")
    if (seen["buffered_share"] or 0) >= 0.5:
        words = (
            f"In {percent(seen['buffered_share'])} of streams all tokens arrived at once, as behind a buffering "
            "proxy. TTFT and gaps then describe the buffer, not the engine."
        )
        inside = Check(checks.INSIDE, "found", words)
    elif "outside_engine" in causes:
        inside = Check(checks.INSIDE, "found", inside.summary)
    slowest = streams = "No token arrived."
    if seen["ttft_ns"] is not None:
        slowest = (
            f"Of those that got a first token, {seen['slowest_id']} waited longest, {duration(seen['ttft_ns'])}; "
            f"the median is {duration(seen['median_ttft_ns'])}. Where that time went is not known."
        )
        streams = "No gap between two tokens is recorded."
    if seen["unanswered"]:
        slowest += f" {count(seen['unanswered'], 'request')} got no token in up to {duration(seen['unanswered_ns'])}."
    if seen["gap_ns"] is not None:
        streams = f"The median gap is {duration(seen['gap_ns'])} and the worst {duration(seen['worst_gap_ns'])}."
    return [
        inside,
        device.check(db),
        Check("One request", "cannot_tell", slowest),
        checks.cohorts(db),
        _under_load(db),
        Check("Uneven streams", "found" if seen["stalls"] and "unknown" in causes else "cannot_tell", streams),
        Check("KV pressure", "cannot_tell", _NEEDS_SERVER),
        Check(pools.NAME, "cannot_tell", _NEEDS_SERVER),
    ]


def cannot_tell(db: Connection) -> list[str]:
    limits = [f"Where any time went inside the server, or which request is to blame. {GET_SERVER_SPANS}"]
    if value(db, "SELECT count(*) FROM store.spans WHERE name IN ('request', 'engine_step', 'llm_request')"):
        limits.append("Anything from the server's spans that are here: none of them matches one of these requests.")
    if not value(db, "SELECT count(*) FROM _tokens") and value(db, "SELECT max(output_tokens) > 1 FROM requests"):
        limits.append("ITL or the worst gap: this tool keeps only each request's mean gap. `tracekit load` keeps all.")
    return limits + checks.bundled_tokens(db)


def _explain_late_send(case: Case) -> Finding:
    late = case.row("""
        SELECT
            median(send_delay_ns) AS median_ns, max(send_delay_ns) AS worst_ns,
            arg_max(span_id, send_delay_ns) AS span_id
        FROM _outlines SEMI JOIN requests USING (request_no)
    """)
    text = f"The median delay in sending was {duration(late['median_ns'])}, and the worst {duration(late['worst_ns'])}."
    return case.finding(
        f"Requests lost {duration(case.cost_ns)} in the client, which sent them late.",
        [Evidence(text, [late["span_id"]])],
        [],
        *MOVES["late_send"][1:],
    )


def _explain_unseen(case: Case) -> Finding:
    evidence = [Evidence("These requests lost most.", span_ids(case.victims))]
    for stall in case.rows("""
        WITH worst AS (FROM _client_stalls SEMI JOIN requests USING (request_no) ORDER BY gap_ns DESC LIMIT 1)
        SELECT
            gap_ns, request.request_id, request.span_id,
            (SELECT count(DISTINCT request_no) FROM _client_stalls AS other
             WHERE other.time_ns > worst.time_ns - worst.gap_ns // 2
                AND other.time_ns - other.gap_ns < worst.time_ns - worst.gap_ns // 2) AS streams,
            (SELECT arg_max({'id': request_id, 'tokens': input_tokens}, input_tokens) FROM _requests
             WHERE abs(first_token_ns - worst.time_ns) < worst.gap_ns // 10) AS starter
        FROM worst JOIN _requests AS request USING (request_no)
    """):
        text = f"The worst gap, {duration(stall['gap_ns'])}, held up {count(stall['streams'], 'stream')} at once."
        evidence = [Evidence(text, [stall["span_id"]])]
        if starter := stall["starter"]:
            text = (
                f"It ended as {starter['id']} ({count(starter['tokens'], 'prompt token')}) got its first token. "
                "Prefill interference looks like that, but so does a pause."
            )
            evidence.append(Evidence(text, [stall["span_id"]], "estimated"))
    summary = f"Requests lost {duration(case.cost_ns)} to stalls, timeouts or missed targets. No client can see why."
    return case.finding(summary, evidence, [], GET_SERVER_SPANS, "The server must be one that emits spans.")


def _under_load(db: Connection) -> Check:
    ttft = row(
        db,
        """
        SELECT avg(ttft_ns) FILTER (load = 'quiet') AS quiet_ns, avg(ttft_ns) FILTER (load = 'loaded') AS loaded_ns
        FROM requests JOIN arrival_load USING (request_no)
        """,
    )
    words = "The load never varies."
    if ttft["quiet_ns"] is not None and ttft["loaded_ns"] is not None:
        words = (
            f"Mean TTFT is {duration(ttft['quiet_ns'])} in quiet stretches and {duration(ttft['loaded_ns'])} in busy "
            "ones. A client cannot tell a queue from slower steps."
        )
    return Check(load_contrast.NAME, "cannot_tell", words)


EXPLAINERS = {"outside_engine": _explain_late_send, "unknown": _explain_unseen}
