"""Quiet against loaded: did the same work take longer, or did requests only wait longer for it?"""

from typing import Any, NamedTuple

from tracekit.database import Connection, row, rows
from tracekit.diagnosis.causes.unknown import PROFILING_COST, SLOW_STEP_ADVICE
from tracekit.diagnosis.results import Check, Evidence, Finding
from tracekit.wording import duration

NAME = "Quiet against loaded"
_MIN_REQUESTS = 3
_MIN_STEPS = 10
_TTFT_GROWTH = 2.0
_STEP_SLOWDOWN = 1.5


class Contrast(NamedTuple):
    quiet: str
    loaded: str
    quiet_phases_ns: dict[str, float]
    """The mean of each phase before the first token."""
    loaded_phases_ns: dict[str, float]
    step_ratio: float | None
    """How much longer the same work took when loaded. None if the two share no work."""


def within_run(db: Connection) -> Contrast | None:
    sides = [_ttft_phases(db, f"(FROM arrival_load WHERE load = '{load}')") for load in ("quiet", "loaded")]
    if not all(sides):
        return None
    # The cost model allows for the batch's size, so what is left over is a change of pace.
    pace = row(
        db,
        """
        WITH paced AS (
            SELECT
                busy_ns / predicted_ns AS pace,
                ntile(3) OVER (ORDER BY decode_seqs + coalesce(num_waiting, 0), step_no) AS third
            FROM _steps SEMI JOIN steps USING (step_no) WHERE prompt_seqs = 0 AND predicted_ns > 0
        )
        SELECT count(*) AS steps, median(pace) FILTER (third = 3) / median(pace) FILTER (third = 1) AS ratio FROM paced
        """,
    )
    ratio = pace["ratio"] if pace["steps"] >= 3 * _MIN_STEPS else None
    return Contrast("in quiet stretches", "in busy ones", sides[0], sides[1], ratio)


def against_baseline(db: Connection, baseline: Connection) -> Contrast | None:
    quiet, loaded = _ttft_phases(baseline, "requests"), _ttft_phases(db, "requests")
    if not quiet or not loaded:
        return None
    return Contrast("in the baseline", "in this run", quiet, loaded, same_work_ratio(baseline, db))


def same_work_ratio(before: Connection, after: Connection) -> float | None:
    """Decode step time after over before, on steps with equal batch size and like context."""
    query = """
        SELECT (decode_seqs, floor(2 * log2(1 + decode_context_tokens))) AS work,
            count(*) AS steps, median(busy_ns) AS ns
        FROM _steps SEMI JOIN steps USING (step_no) WHERE prompt_seqs = 0 AND busy_ns > 0 GROUP BY 1
    """
    earlier = {kind["work"]: kind for kind in rows(before, query)}
    ratios = sorted(
        kind["ns"] / earlier[kind["work"]]["ns"]
        for kind in rows(after, query)
        if kind["work"] in earlier
        for _ in range(min(kind["steps"], earlier[kind["work"]]["steps"]))
    )
    return ratios[len(ratios) // 2] if len(ratios) >= _MIN_STEPS else None


def check(contrast: Contrast | None) -> Check:
    if contrast is None:
        return Check(NAME, "cannot_tell", "There are too few requests, or the load never varies. Try --baseline.")
    quiet_ns, loaded_ns = sum(contrast.quiet_phases_ns.values()), sum(contrast.loaded_phases_ns.values())
    summary = f"Mean TTFT is {duration(quiet_ns)} {contrast.quiet} and {duration(loaded_ns)} {contrast.loaded}"
    grew = loaded_ns >= _TTFT_GROWTH * quiet_ns
    growth = {phase: ns - contrast.quiet_phases_ns.get(phase, 0) for phase, ns in contrast.loaded_phases_ns.items()}
    phase = max(growth, key=growth.__getitem__)
    summary += f"; most of the growth is {phase}." if grew else "."
    if contrast.step_ratio is None:
        return Check(
            NAME, "found" if grew else "clear", f"{summary} Too few steps have like work to compare their pace."
        )
    summary += f" The same decode work takes {contrast.step_ratio:.2f} times as long"
    if contrast.step_ratio >= _STEP_SLOWDOWN:
        return Check(NAME, "found", f"{summary}, so the steps themselves are slower.")
    if grew and phase == "queue":
        return Check(NAME, "found", f"{summary}, so this is queueing or admission, not slower kernels.")
    return Check(NAME, "found" if grew else "clear", f"{summary}.")


def slowdown_finding(db: Connection, contrast: Contrast | None) -> Finding | None:
    """Steps that are all slow look normal from inside their own run; only a baseline shows them."""
    if contrast is None or contrast.step_ratio is None or contrast.step_ratio < _STEP_SLOWDOWN:
        return None
    own = row(db, "SELECT sum(own_ns - own_over_ns) AS ns FROM _stages WHERE stage = 'stream'")
    steps = rows(db, "SELECT span_id FROM steps WHERE prompt_seqs = 0 ORDER BY busy_ns DESC LIMIT 3")
    text = "Steps with equal batch size and like context were compared between the two runs."
    return Finding(
        cause="unknown",
        summary=f"The same decode work takes {contrast.step_ratio:.1f} times as long as in the baseline. "
        "The trace cannot say why.",
        cost_ns=int((own["ns"] or 0) * (1 - 1 / contrast.step_ratio)),
        evidence=[Evidence(text, [step["span_id"] for step in steps])],
        culprits=[],
        advice=SLOW_STEP_ADVICE,
        trade_off=PROFILING_COST,
    )


def _ttft_phases(db: Connection, chosen: str) -> dict[str, Any]:
    found = rows(
        db,
        f"""
        WITH timed AS (FROM requests SEMI JOIN {chosen} AS chosen USING (request_no) WHERE ttft_ns IS NOT NULL)
        SELECT phase, sum(ns) / (SELECT count(*) FROM timed) AS ns
        FROM ledger SEMI JOIN timed USING (request_no)
        WHERE stage = 'ttft' AND (SELECT count(*) FROM timed) >= ?
        GROUP BY phase
        """,
        _MIN_REQUESTS,
    )
    return {entry["phase"]: entry["ns"] for entry in found}
