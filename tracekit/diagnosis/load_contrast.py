"""Quiet against loaded: did the same work take longer, or did requests only wait longer for it?"""

from typing import Any, NamedTuple

from tracekit.database import Connection, row, rows, value
from tracekit.diagnosis.causes.unknown import PROFILING_COST, SLOW_STEP_ADVICE
from tracekit.diagnosis.results import Check, Evidence, Finding
from tracekit.wording import duration, series

NAME = "Quiet against loaded"
_MIN_REQUESTS = 3
_MIN_STEPS = 10
_MIN_PROMPT_STEPS = 5
_TTFT_GROWTH = 2.0
# A busy engine always costs the running step and a share of the next, which an idle one does not.
_GROWTH_STEPS = 3
_STEP_SLOWDOWN = 1.5


class Contrast(NamedTuple):
    quiet: str
    loaded: str
    quiet_phases_ns: dict[str, float]
    """The mean of each phase before the first token."""
    loaded_phases_ns: dict[str, float]
    step_ratio: float | None
    """How much longer the same work took when loaded. None if the two share no work."""
    prompt_step_ratio: float | None = None
    """The same for steps with prompts, against a baseline."""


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
    ratios = same_work_ratio(baseline, db), same_work_ratio(baseline, db, with_prompts=True)
    return Contrast("in the baseline", "in this run", quiet, loaded, *ratios)


def same_work_ratio(before: Connection, after: Connection, *, with_prompts: bool = False) -> float | None:
    """Step time after over before, on decode steps of like batch and context, or else on steps of like prompts."""
    decodes = "decode_seqs, floor(2 * log2(1 + decode_context_tokens))"
    prompts = "floor(log2(1 + decode_seqs)), floor(3 * log2(1 + prompt_tokens)), floor(log2(1 + prompt_pairs))"
    query = f"""
        SELECT ({prompts if with_prompts else decodes}) AS work, count(*) AS steps, median(busy_ns) AS ns
        FROM _steps SEMI JOIN steps USING (step_no) WHERE (prompt_seqs > 0) = {with_prompts} AND busy_ns > 0 GROUP BY 1
    """
    earlier = {kind["work"]: kind for kind in rows(before, query)}
    ratios = sorted(
        kind["ns"] / earlier[kind["work"]]["ns"]
        for kind in rows(after, query)
        if kind["work"] in earlier
        for _ in range(min(kind["steps"], earlier[kind["work"]]["steps"]))
    )
    return ratios[len(ratios) // 2] if len(ratios) >= (_MIN_PROMPT_STEPS if with_prompts else _MIN_STEPS) else None


def check(db: Connection, contrast: Contrast | None) -> Check:
    if contrast is None:
        return Check(NAME, "cannot_tell", "There are too few requests, or the load never varies. Try --baseline.")
    quiet_ns, loaded_ns = sum(contrast.quiet_phases_ns.values()), sum(contrast.loaded_phases_ns.values())
    summary = f"Mean TTFT is {duration(quiet_ns)} {contrast.quiet} and {duration(loaded_ns)} {contrast.loaded}"
    growth = {phase: ns - contrast.quiet_phases_ns.get(phase, 0) for phase, ns in contrast.loaded_phases_ns.items()}
    phase = max(growth, key=growth.__getitem__)
    step_ns = value(db, "SELECT max(typical_step_ns) FROM instances") or 0
    grew = loaded_ns >= max(_TTFT_GROWTH * quiet_ns, quiet_ns + _GROWTH_STEPS * step_ns)
    if grew and phase == "prefill":
        summary, grew = f"{summary}, mostly from their own prefill, not from waiting.", False
    else:
        summary += f"; most of the growth is {phase}." if grew else "."
    if (contrast.prompt_step_ratio or 0) >= _STEP_SLOWDOWN:
        slower = f"Steps with like prompts take {contrast.prompt_step_ratio:.2f} times as long"
        return Check(NAME, "found", f"{summary} {slower}, so the steps themselves are slower.")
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
    ratios = {"stream": contrast.step_ratio, "ttft": contrast.prompt_step_ratio} if contrast else {}
    slower = {stage: ratio for stage, ratio in ratios.items() if ratio and ratio >= _STEP_SLOWDOWN}
    if not slower:
        return None
    own_ns = "SELECT coalesce(sum(own_ns - own_over_ns), 0) FROM _stages WHERE stage = ?"
    slowest = "SELECT span_id FROM steps WHERE (prompt_seqs > 0) = ? ORDER BY busy_ns DESC LIMIT 3"
    work = {"stream": "decode", "ttft": "prompt"}
    how = series(f"{work[stage]} work takes {ratio:.1f} times as long" for stage, ratio in slower.items())
    steps = rows(db, slowest, "ttft" in slower)
    return Finding(
        cause="unknown",
        summary=f"The same {how} as in the baseline. The trace cannot say why.",
        cost_ns=int(sum(value(db, own_ns, stage) * (1 - 1 / ratio) for stage, ratio in slower.items())),
        evidence=[Evidence("Steps with like work were compared between the runs.", [s["span_id"] for s in steps])],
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
