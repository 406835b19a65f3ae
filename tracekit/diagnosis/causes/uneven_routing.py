"""Requests waited or crowded on some instances while their peers had room."""

from tracekit.diagnosis.case import SLOT_TIME, Case, span_ids
from tracekit.diagnosis.cause import Cause, Claim, Takeover
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.diagnosis.symptoms import LACK_OF_BLOCKS, SLOWER_SERVICE, WAITS_FOR_ROOM
from tracekit.ledger.delays import Delay

# Peers have room if they hold fewer requests than this instance can run.
_BESIDE_ROOM = """
    FROM _balance JOIN (
        SELECT *, max(open - waiting) OVER (PARTITION BY instance) AS capacity
        FROM _company JOIN _admissions USING (request_no)
    ) USING (request_no)
    WHERE peer_open < capacity
"""
# With a fair share of the open requests, so many fewer would have been waiting.
_OF_QUEUES = f"""
    SELECT DISTINCT request_no, delay, (own_open - fair_open) / (waiting + 1) AS share
    FROM ({_BESIDE_ROOM}) JOIN _symptoms USING (request_no) WHERE open_excess > 0 AND peer_open < open - waiting
"""
# Larger requests would cause these too, so they count only as far as the instance was sent more than its share.
# They grow faster than the load does: at twice its share, they are all the router's doing.
_OF_LOAD = f"""
    SELECT DISTINCT request_no, delay, 2 * routed_excess AS share
    FROM ({_BESIDE_ROOM}) JOIN _symptoms USING (request_no)
"""
_AS_THEY_ARRIVED = """
    SELECT
        avg(routed_excess) AS excess, median(own_open) AS own, median(peer_open) AS peers,
        arg_max(span_id, own_open - peer_open) AS span_id
    FROM _balance SEMI JOIN _case_charges USING (request_no) JOIN _requests USING (request_no)
"""
_SHARES = """
    WITH peers AS (
        FROM _routing_groups WHERE routing_group = (SELECT routing_group FROM _routing_groups WHERE instance = $1)
    )
    SELECT count(*) FILTER (instance = $1) / count(*) AS share, count(DISTINCT instance) AS instances
    FROM _all_requests SEMI JOIN peers USING (instance) WHERE start_ns BETWEEN $2 AND $3
"""
_FAVOURED, _BUNCHED = 1.25, 0.1


def _explain(case: Case) -> Explanation:
    period = case.scene.period
    sent = case.row(_SHARES, case.instance["instance"], period.start_ns, period.end_ns)
    seen = case.row(_AS_THEY_ARRIVED)
    values = {**sent, **seen, "name": case.instance["name"], "cost_ns": case.cost_ns}
    summary = (
        "Requests were sent in bunches to one instance after another while their peers had room, which cost them "
        "{cost_ns}."
    )
    move = (
        "Route by each replica's open requests as the router itself counts them, or take the better of two random "
        "picks. A load figure that is polled is stale, and sends a whole burst to one place."
    )
    if (sent["share"] or 0) * sent["instances"] >= _FAVOURED:
        summary = (
            "{name} was sent {share} of the requests of {instances:instance} while its peers had room, which cost "
            "requests {cost_ns}."
        )
        move = (
            "Route to the replica with the fewest open requests. Look for sticky sessions, a hot key, long-lived "
            "connections or wrong weights. Another replica would not help."
        )
    elif (seen["excess"] or 0) < _BUNCHED:
        summary = (
            "{name} was sent no more requests than its peers but held them longer, so they waited there while its "
            "peers had room, which cost them {cost_ns}."
        )
        move = "Route to the replica with the fewest open requests or tokens, not in turn or by tenant."
    company = Fact(
        "Those that lost time typically found {own:.0f} requests open, and {peers:.0f} on each peer.", **values
    )
    advice = Advice(Fact(move), Fact("Spreading requests that share a prefix loses some cache hits."))
    return Explanation(Fact(summary, **values), [Observation(company, span_ids([seen]))], [], advice, SLOT_TIME)


CAUSE = Cause(
    name="uneven_routing",
    claims=(Claim(Delay.CROWDING),),
    explain=_explain,
    comes_with_bursts=True,
    takes_over=(
        Takeover("FROM _balance WHERE open_excess > 0", WAITS_FOR_ROOM, _OF_QUEUES),
        Takeover(
            "FROM _balance WHERE routed_excess > 0", (*WAITS_FOR_ROOM, *LACK_OF_BLOCKS, *SLOWER_SERVICE), _OF_LOAD
        ),
    ),
    builds_up=True,
)
