"""Slow, and the trace cannot say why."""

from tracekit.diagnosis import slow_steps
from tracekit.diagnosis.case import FETCH_STEPS, Case, span_ids, with_length
from tracekit.diagnosis.cause import Cause
from tracekit.diagnosis.client_view import SEE_METRICS
from tracekit.diagnosis.facts import GET_SERVER_SPANS, Advice, Explanation, Fact, Observation
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability
from tracekit.store.database import Connection, row

_WORST_FREEZE = """
    WITH worst AS (
        FROM _client_blamed_freezes SEMI JOIN requests USING (request_no) WHERE blamed_ns IS NULL
        ORDER BY gap_ns DESC LIMIT 1
    )
    SELECT
        gap_ns, request.span_id,
        (SELECT count(DISTINCT request_no) FROM _client_freezes AS other
         WHERE other.time_ns > worst.time_ns - worst.gap_ns // 2
            AND other.time_ns - other.gap_ns < worst.time_ns - worst.gap_ns // 2) AS streams,
        (SELECT arg_max({'request_id': request_id, 'input_tokens': input_tokens}, coalesce(input_tokens, 0))
         FROM _requests
         WHERE abs(first_token_ns - worst.time_ns) < worst.gap_ns // 10) AS starter
    FROM worst JOIN _requests AS request USING (request_no)
"""
_WORST_GAP = """
    SELECT request_id, request.span_id, gap.gap_ns, step_id
    FROM _unexplained_gaps AS gap JOIN requests AS request USING (request_no) JOIN _steps USING (step_no)
    ORDER BY stall_ns DESC, request_no LIMIT 1
"""
_NO_SENDING = "Without the times of sending, the reason cannot be told."


def slow_streams(db: Connection) -> Fact | None:
    """For instances without steps, where it is the only sign of preemption."""
    slow = row(db, "SELECT count(*) AS n, max(ratio) AS ratio FROM _slow_streams SEMI JOIN requests USING (request_no)")
    template = "{n:stream} ran up to {ratio:.1f} times slower than those beside them, as preempted ones do."
    return Fact(template, **slow) if slow["n"] else None


def _explain(case: Case) -> Explanation:
    if not case.can(Ability.STAGES):
        return _inside_the_server(case)
    if case.has_unseen_company:
        return _in_unseen_company(case)
    if not case.can(Ability.STEPS):
        return _without_steps(case)
    return slow_steps.explain(case) if case.main_detail == Delay.SLOW_STEP else _missing_spans(case)


def _missing_spans(case: Case) -> Explanation:
    return Explanation(
        Fact("Requests lost {cost_ns} where the trace has no steps or spans to say why.", cost_ns=case.cost_ns),
        [Observation(Fact("These requests have the most such time."), span_ids(case.victims))],
        [],
        Advice(
            Fact("Record again straight to a file, since samplers and full export queues drop spans."),
            Fact("A complete trace is larger; the detail `steps` keeps it small and loses nothing."),
        ),
    )


def _in_unseen_company(case: Case) -> Explanation:
    if case.main_detail == Delay.MISSING_SPANS:
        return _missing_spans(case)
    if case.main_detail == Delay.UNRECORDED_QUEUE:
        waited = (
            "Requests lost {cost_ns}, most of it in the queue. Whether they waited for a slot, for KV blocks or behind "
            "a long prompt is not in the trace."
        )
        return Explanation(Fact(waited, cost_ns=case.cost_ns), [case.victims_as_evidence], [], FETCH_STEPS)
    summary = Fact(
        "Requests lost about {cost_ns} in steps that were far longer than usual. Another request's prompt would look "
        "like this, and so would a pause: who shared those steps is not in the trace.",
        cost_ns=case.cost_ns,
    )
    seen = "{request_id} waited {gap_ns} for a token, up to the end of step {step_id}; a usual gap is {step_ns}."
    step_ns = case.instance["typical_step_ns"]
    evidence = [Observation(Fact(seen, **gap, step_ns=step_ns), span_ids([gap])) for gap in case.rows(_WORST_GAP)]
    return Explanation(summary, evidence or [case.victims_as_evidence], [], FETCH_STEPS)


def _without_steps(case: Case) -> Explanation:
    summary = Fact(
        "Requests lost about {cost_ns} where these spans cannot say why. A pause, a preemption or a missed cache hit "
        "would look like this.",
        cost_ns=case.cost_ns,
    )
    move = Fact("This needs each step and token time. {how}", how=case.engine.see_more)
    return Explanation(summary, [case.victims_as_evidence], [], Advice(move, Fact("A fuller trace is larger.")))


def _knows_when(case: Case) -> bool:
    return not case.value("SELECT bool_or(sending = 'unknown') FROM _client_requests")


def _late_first_tokens(case: Case) -> Explanation:
    waits = case.row("""
        SELECT count(*) AS late, median(wait_ns) AS wait_ns, median(best_ns) AS best_ns
        FROM _client_long_waits SEMI JOIN requests USING (request_no)
    """)
    why = (
        ", and no fixed number of slots shows. KV pressure does that, and so do a spent token budget, other "
        "clients' requests, a pause and reasoning that is not streamed. A client cannot tell which."
    )
    why = why if _knows_when(case) else f". {_NO_SENDING}"
    summary = Fact("Requests lost {cost_ns} waiting for their first token" + why, cost_ns=case.cost_ns)
    seen = Fact("{late:request} waited a median {wait_ns}, where a prompt as long could start in {best_ns}.", **waits)
    advice = Advice(SEE_METRICS, Fact("Nothing."))
    return Explanation(summary, [Observation(seen, span_ids(case.victims))], [], advice)


def _inside_the_server(case: Case) -> Explanation:
    if case.main_detail == "long_wait":
        return _late_first_tokens(case)
    evidence = [Observation(Fact("These requests lost most."), span_ids(case.victims))]
    for freeze in case.rows(_WORST_FREEZE) if _knows_when(case) else ():
        seen = Fact("The worst gap that no prompt accounts for, {gap_ns}, held up {streams:stream} at once.", **freeze)
        evidence = [Observation(seen, [freeze["span_id"]])]
        if starter := freeze["starter"]:
            seen = Fact(
                "It ended as {who} got its first token, but nothing shows that this prompt takes so long. A pause, a "
                "preemption or another client's prompt looks the same.",
                who=with_length(starter),
            )
            evidence.append(Observation(seen, [freeze["span_id"]], "estimated"))
    summary = "Requests lost {cost_ns} to stalls, timeouts or missed targets. "
    summary += "No client can see why." if _knows_when(case) else _NO_SENDING
    advice = Advice(GET_SERVER_SPANS, Fact("The server must be one that emits spans."))
    return Explanation(Fact(summary, cost_ns=case.cost_ns), evidence, [], advice)


CAUSE = Cause(name="unknown", claims=(), explain=_explain)
