"""The client saw much worse than the engine did."""

from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_BY_DELAY = {
    Delay.LATE_SEND: (
        "the client sent its requests late",
        "Raise the client's concurrency or connection limit, or give it more cores. No engine setting helps.",
        "The engine will then see the load that was meant, and may queue it.",
    ),
    Delay.BUFFERING: (
        "first tokens arrived late though responses ended on time, as behind a buffering proxy",
        "Turn response buffering off for streams: in nginx, proxy_buffering off or the header X-Accel-Buffering: no.",
        "A slow client then holds its upstream connection for longer.",
    ),
    Delay.NETWORK: (
        "time passed between the client and the engine",
        "Time each hop between them: the network, the gateway and its connection pool. No engine setting helps.",
        "Bypassing a gateway gives up its routing and limits.",
    ),
}


def _explain(case: Case) -> Explanation:
    what, move, price = map(Fact, _BY_DELAY[Delay(case.main_detail)])
    if case.can(Ability.STAGES):
        summary, seen = "Clients waited {cost_ns} longer than the engine can account for: {what}.", _both_sides(case)
    elif case.main_detail == Delay.BUFFERING:
        summary, seen = "Clients waited {cost_ns} for tokens that the server had already made: {what}.", _held(case)
    else:
        summary, seen = "Requests lost {cost_ns} in the client, which sent them late.", _sending(case)
    return Explanation(Fact(summary, cost_ns=case.cost_ns, what=what), [seen], [], Advice(move, price))


def _both_sides(case: Case) -> Observation:
    seen = case.row("""
        SELECT
            median(client.ttft_ns) AS client_ttft_ns, median(request.ttft_ns) AS engine_ttft_ns,
            median(client.e2e_ns) AS client_e2e_ns, median(request.e2e_ns) AS engine_e2e_ns,
            median(client.worst_gap_ns) AS client_gap_ns, median(request.worst_gap_ns) AS engine_gap_ns,
            median(send_delay_ns) AS send_delay_ns,
            arg_max(client.span_id, coalesce(client.ttft_ns - request.ttft_ns, 0)) AS span_id
        FROM _clients AS client JOIN requests AS request USING (request_no)
    """)
    template = (
        "Median TTFT was {client_ttft_ns} at the client and {engine_ttft_ns} in the engine; end to end, "
        "{client_e2e_ns} and {engine_e2e_ns}. The median delay in sending was {send_delay_ns}."
    )
    if seen["client_gap_ns"] is not None and seen["engine_gap_ns"] is not None:
        template += (
            " A stream's worst gap was typically {client_gap_ns} at the client and {engine_gap_ns} in the engine."
        )
    return Observation(Fact(template, **seen), [seen["span_id"]])


def _held(case: Case) -> Observation:
    held = case.row("""
        SELECT median(server_decode_ns) AS made_ns, median(last_token_ns - first_token_ns) AS came_ns
        FROM _client_requests SEMI JOIN requests USING (request_no) WHERE buffered_ns > 0
    """)
    seen = Fact(
        "By the server's own timings, their tokens typically took {made_ns} to make; they came in {came_ns}.", **held
    )
    return Observation(seen, span_ids(case.victims))


def _sending(case: Case) -> Observation:
    late = case.row("""
        SELECT
            median(send_delay_ns) AS median_ns, max(send_delay_ns) AS worst_ns,
            arg_max(span_id, send_delay_ns) AS span_id
        FROM _selected
    """)
    seen = Fact("The median delay in sending was {median_ns}, and the worst {worst_ns}.", **late)
    return Observation(seen, [late["span_id"]])


CAUSE = Cause(name="outside_engine", claims=tuple(map(Claim, _BY_DELAY)), explain=_explain)
