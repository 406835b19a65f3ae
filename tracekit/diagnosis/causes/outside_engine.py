"""The client saw much worse than the engine did."""

from tracekit.diagnosis.case import Case
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import duration

MOVES = {
    "late_send": (
        "the client sent its requests late",
        "Raise the client's concurrency or connection limit, or give it more cores. No engine setting helps.",
        "The engine will then see the load that was meant, and may queue it.",
    ),
    "buffering": (
        "first tokens arrived late though responses ended on time, as behind a buffering proxy",
        "Turn response buffering off for streams: in nginx, proxy_buffering off or the header X-Accel-Buffering: no.",
        "A slow client then holds its upstream connection for longer.",
    ),
    "network": (
        "time passed between the client and the engine",
        "Time each hop between them: the network, the gateway and its connection pool. No engine setting helps.",
        "Bypassing a gateway gives up its routing and limits.",
    ),
}


def explain(case: Case) -> Finding:
    seen = case.row("""
        SELECT
            median(client.ttft_ns) AS client_ttft_ns, median(request.ttft_ns) AS engine_ttft_ns,
            median(client.e2e_ns) AS client_e2e_ns, median(request.e2e_ns) AS engine_e2e_ns,
            median(client.worst_gap_ns) AS client_gap_ns, median(request.worst_gap_ns) AS engine_gap_ns,
            median(send_delay_ns) AS send_delay_ns,
            arg_max(client.span_id, coalesce(client.ttft_ns - request.ttft_ns, 0)) AS span_id
        FROM _clients AS client JOIN requests AS request USING (request_no)
    """)
    text = (
        f"Median TTFT was {duration(seen['client_ttft_ns'])} at the client and {duration(seen['engine_ttft_ns'])} in "
        f"the engine; end to end, {duration(seen['client_e2e_ns'])} and {duration(seen['engine_e2e_ns'])}. "
        f"The median delay in sending was {duration(seen['send_delay_ns'])}."
    )
    if seen["client_gap_ns"] is not None and seen["engine_gap_ns"] is not None:
        gaps = duration(seen["client_gap_ns"]), duration(seen["engine_gap_ns"])
        text += " A stream's worst gap was typically {} at the client and {} in the engine.".format(*gaps)
    what, advice, trade_off = MOVES[case.main_detail]
    summary = f"Clients waited {duration(case.cost_ns)} longer than the engine can account for: {what}."
    return case.finding(summary, [Evidence(text, [seen["span_id"]])], [], advice, trade_off)
