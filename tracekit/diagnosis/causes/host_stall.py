"""Garbage collection, compilation, or gaps between steps."""

from tracekit.diagnosis.case import Case, Row, span_ids
from tracekit.diagnosis.cause import Cause, Claim, Takeover
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_BY_KIND = {
    "gc": (
        "garbage collection",
        "Call gc.freeze() once the process has started up, and stop any code that calls gc.collect() while serving.",
        "Frozen objects and uncollected cycles keep their memory.",
    ),
    "compile": ("compilation", "Warm up with every batch shape before taking traffic.", "Start-up takes longer."),
}
_UNNAMED = (
    "something that the trace does not name",
    "Profile the engine's thread between steps, for example with py-spy; look for blocking calls, other "
    "threads that hold the GIL, and CPU throttling.",
    "Profiling slows the engine a little while it runs.",
)
_NOTABLE_SHARE = 0.1

# A gap with no request open is idleness, so only pieces inside some selected request count.
_STALLS = """
    WITH
        open AS (
            SELECT
                stay.instance, start_ns,
                max(max(end_ns)) OVER (PARTITION BY stay.instance ORDER BY start_ns) AS until_ns
            FROM requests JOIN _stays AS stay USING (request_no) GROUP BY stay.instance, start_ns
        ),
        pieces AS (
            SELECT piece.*, step.span_id AS step_span_id
            FROM _timeline AS piece
            LEFT JOIN _steps AS step USING (step_no)
            ASOF JOIN open ON piece.instance = open.instance AND piece.start_ns + length_ns // 2 >= open.start_ns
            WHERE piece IN ('pause', 'gap') AND piece.start_ns + length_ns <= until_ns
                AND _is_on_scene(piece.instance, piece.start_ns, piece.start_ns + length_ns)
        )
    SELECT
        if(piece = 'pause', reason, 'gap') AS kind,
        sum(length_ns) AS total_ns,
        max(length_ns) AS longest_ns,
        count(*) AS number,
        arg_max(if(piece = 'pause', pause.span_id, step_span_id), length_ns) AS span_id
    FROM pieces
    ASOF LEFT JOIN _pauses AS pause ON pieces.instance = pause.instance AND pieces.start_ns >= pause.start_ns
    GROUP BY 1 ORDER BY total_ns DESC
"""
# A process that is frozen stops inside steps as well as between them. So where unnamed gaps keep holding requests up, a
# step that is as much too long is the same stall.
_OF_SLOW_STEPS = """
    WITH freezes AS (
        SELECT instance, median(gap_ns) AS freeze_ns
        FROM (
            SELECT instance, host_ns - pause_ns - _ordinary_host_ns(busy_end_ns - busy_start_ns) AS gap_ns FROM _states
            WHERE state IN ('queue', 'prefilling', 'streaming')
                AND request_no NOT IN (SELECT request_no FROM _idle_holds)
        ) JOIN _typical_steps USING (instance)
        WHERE gap_ns >= 10 * typical_step_ns GROUP BY instance HAVING count(*) >= 3
    )
    SELECT request_no, delay, 1 AS share FROM _symptoms JOIN _requests USING (request_no) JOIN freezes USING (instance)
    GROUP BY request_no, delay HAVING _is_most_of(sum(ns), any_value(freeze_ns))
"""


def _explain(case: Case) -> Explanation:
    stalls = case.rows(_STALLS)
    what, move, price = map(Fact, _BY_KIND.get(stalls[0]["kind"] if stalls else "gap", _UNNAMED))
    return Explanation(
        Fact(
            "The engine's thread was held up by {what}, which cost requests {cost_ns}.", what=what, cost_ns=case.cost_ns
        ),
        [_observed(case, stall) for stall in stalls if stall["total_ns"] >= _NOTABLE_SHARE * stalls[0]["total_ns"]],
        [],
        Advice(move, price),
    )


def _observed(case: Case, stall: Row) -> Observation:
    what = "{number:gap} between steps" if stall["kind"] == "gap" else "{number:{kind} pause}"
    took = (
        " took {total_ns}"
        + ", the longest {longest_ns}" * (stall["number"] > 1)
        + "; a decode step takes about {step_ns}."
    )
    return Observation(Fact(what + took, **stall, step_ns=case.instance["typical_step_ns"]), span_ids([stall]))


CAUSE = Cause(
    name="host_stall",
    claims=(Claim(Delay.HOST),),
    explain=_explain,
    takes_over=(Takeover("FROM _charges WHERE delay = 'slow_step'", (Delay.SLOW_STEP,), _OF_SLOW_STEPS),),
    needs=frozenset({Ability.PAUSES}),
    blind_spot=lambda _: Fact("Whether the host paused: a pause would pass for prefill, decode or the frontend."),
)
