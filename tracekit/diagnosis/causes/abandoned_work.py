"""Work for clients that had already gone, and the retries that it breeds."""

from tracekit.diagnosis.case import CULPRIT_SHARE, MAX_CULPRITS, Case, request_ids, span_ids
from tracekit.diagnosis.cause import Cause, Claim, Takeover
from tracekit.diagnosis.facts import Advice, Blame, Explanation, Fact, Observation
from tracekit.diagnosis.symptoms import LACK_OF_BLOCKS, SLOWER_SERVICE, WAITS_FOR_ROOM
from tracekit.ledger.delays import Delay

_RUNNING = "SELECT request_no, instance, greatest(left_ns, admitted_ns) AS start_ns, end_ns, 1 AS weight FROM _hang_ups"
_WASTED_SLOTS = Blame(
    f"SELECT request_no, end_ns - start_ns AS weight FROM ({_RUNNING}) SEMI JOIN _suspects USING (request_no)",
    "{who} left {share} of the abandoned work",
)
# Each slot that serves nobody is that share of the engine's time lost to the queue.
_OF_WAITS = f"""
    WITH running AS ({_RUNNING})
    SELECT DISTINCT request_no, delay, weighted_ns / greatest(open - waiting, 1) / greatest(wait_ns, 1) AS share
    FROM _waste_waited_out('running') JOIN _company USING (request_no) JOIN _symptoms USING (request_no)
"""
# What the abandoned were of the company that a request kept.
_OF_SERVICE = f"""
    WITH
        lives AS (
            SELECT request_no AS window_no, offset_ns + admitted_ns AS busy_start_ns, offset_ns + end_ns AS busy_end_ns
            FROM _admissions JOIN _requests USING (request_no)
        ),
        company AS (
            SELECT false AS label, busy_start_ns, busy_end_ns, 1 AS weight FROM lives
            UNION ALL
            SELECT true, offset_ns + start_ns, offset_ns + end_ns, 1
            FROM ({_RUNNING}) JOIN _admissions USING (request_no)
        ),
        shares AS (
            SELECT window_no AS request_no, sum(ns) FILTER (label) / nullif(sum(ns) FILTER (NOT label), 0) AS share
            FROM _audience('lives', 'company') GROUP BY window_no
        )
    SELECT DISTINCT request_no, delay, share FROM shares JOIN _symptoms USING (request_no)
"""
# A retry has its first try's prompt, and is sent soon after that was given up.
_RETRIES = """
    WITH given_up AS (
        SELECT input_tokens, left_ns, (left_ns - start_ns) // 10 AS slack_ns
        FROM _hang_ups JOIN _requests USING (request_no)
    )
    SELECT count(*) FROM _suspects AS retry
    ASOF JOIN given_up ON retry.input_tokens = given_up.input_tokens AND retry.start_ns >= left_ns - slack_ns
    WHERE retry.start_ns <= left_ns + slack_ns
"""
_STORM_SHARE = 0.2


def _explain(case: Case) -> Explanation:
    gone = case.rows(f"""
        SELECT
            request_id, span_id, work.end_ns - work.start_ns AS work_ns, count(*) OVER () AS total,
            median(left_ns - request.start_ns) OVER () AS patience_ns,
            sum(work_ns) OVER () / (SELECT sum(end_ns - admitted_ns) FROM _suspects JOIN _admissions USING (request_no))
                AS slot_share,
            median(work_ns) OVER () AS usual_ns
        FROM ({_RUNNING}) AS work JOIN _hang_ups USING (request_no) JOIN _requests AS request USING (request_no)
        WHERE request_no IN (SELECT request_no FROM _suspects)
            OR NOT EXISTS (FROM _hang_ups SEMI JOIN _suspects USING (request_no))
        ORDER BY work_ns DESC, request_no LIMIT {MAX_CULPRITS}
    """)
    summary = Fact(
        "The engine went on with {total:request} after their clients had hung up, which cost requests {cost_ns}.",
        **gone[0],
        cost_ns=case.cost_ns,
    )
    seen = (
        "Those clients typically left after {patience_ns}. Work for nobody then held {slot_share} of the slots in use."
    )
    evidence = [Observation(Fact(seen, **gone[0] | {"slot_share": gone[0]["slot_share"] or 0}), span_ids(gone))]
    move = "Abort a request when its client disconnects, and check that every proxy on the way passes that on."
    if (retries := case.value(_RETRIES)) >= _STORM_SHARE * gone[0]["total"]:
        like = "{retries:request} look like retries: each came as a client gave up on a prompt of the same length."
        evidence.append(Observation(Fact(like, retries=retries), basis="estimated"))
        move = "Stop the retries or shed load until the queue clears, then give retries a backoff and a budget. " + move
    culprits = [one for one in gone if one["work_ns"] >= CULPRIT_SHARE * gone[0]["work_ns"] > 0]
    advice = Advice(Fact(move), Fact("An aborted answer cannot be cached or picked up again."))
    return Explanation(summary, evidence, request_ids(culprits), advice, _WASTED_SLOTS)


CAUSE = Cause(
    name="abandoned_work",
    claims=(Claim(Delay.ABANDONED),),
    explain=_explain,
    takes_over=(
        Takeover("FROM _hang_ups", (*WAITS_FOR_ROOM, Delay.NO_BLOCKS), _OF_WAITS),
        Takeover("FROM _hang_ups", (*LACK_OF_BLOCKS[1:], *SLOWER_SERVICE), _OF_SERVICE),
    ),
    builds_up=True,
)
