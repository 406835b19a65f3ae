"""Garbage collection, compilation, or gaps between steps."""

from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration

_MOVES = {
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


def explain(case: Case) -> Finding:
    # A gap with no request open is idleness, so only pieces inside some request count.
    stalls = case.rows("""
        WITH
            open AS (
                SELECT instance, start_ns, max(max(end_ns)) OVER (PARTITION BY instance ORDER BY start_ns) AS until_ns
                FROM requests GROUP BY instance, start_ns
            ),
            pieces AS (
                SELECT piece.*, step.span_id AS step_span_id
                FROM _timeline AS piece
                LEFT JOIN _steps AS step USING (step_no)
                ASOF JOIN open ON piece.instance = open.instance AND piece.start_ns + length_ns // 2 >= open.start_ns
                WHERE piece IN ('pause', 'gap') AND piece.start_ns + length_ns <= until_ns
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
    """)
    evidence = [
        Evidence(
            f"{_name(stall['kind'], stall['number'])} took {duration(stall['total_ns'])}, the longest "
            f"{duration(stall['longest_ns'])}; a decode step takes about {duration(case.engine['typical_step_ns'])}.",
            span_ids([stall]),
        )
        for stall in stalls
        if stall["total_ns"] * 10 >= stalls[0]["total_ns"]
    ]
    what, advice, trade_off = _MOVES.get(stalls[0]["kind"] if stalls else "gap", _UNNAMED)
    summary = f"The engine's thread was held up by {what}, which cost requests {duration(case.cost_ns)}."
    return case.finding(summary, evidence, [], advice, trade_off)


def _name(kind: str, number: int) -> str:
    return f"{count(number, 'gap')} between steps" if kind == "gap" else count(number, f"{kind} pause")
