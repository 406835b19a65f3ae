"""Quiet against loaded, within one run or against a baseline: the waits, and the pace of like steps."""

from typing import NamedTuple

from tracekit.diagnosis.facts import Explanation, Fact, FoundCause, Observation
from tracekit.diagnosis.scene import selected_period
from tracekit.diagnosis.slow_steps import PROFILE_THE_DEVICE
from tracekit.store.database import Connection, row, rows, value

STEP_SLOWDOWN = 1.5

_MIN_REQUESTS = 3
_MIN_STEPS = 10
_MIN_PROMPT_STEPS = 5


class Contrast(NamedTuple):
    has_baseline: bool
    quiet_phases_ns: dict[str, float]
    """The mean of each phase before the first token."""
    loaded_phases_ns: dict[str, float]
    step_ratio: float | None
    """How much longer the same work took when loaded. None if the two share no work."""
    prompt_step_ratio: float | None = None
    """The same for steps with prompts, against a baseline."""


def within_run(db: Connection) -> Contrast | None:
    sides = _ttft_phases(db, "arrival_load")
    if len(sides) < 2:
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
    return Contrast(False, sides["quiet"], sides["loaded"], ratio)


def against_baseline(db: Connection, baseline: Connection) -> Contrast | None:
    everyone = "(SELECT request_no, 'all' AS load FROM requests)"
    quiet, loaded = (_ttft_phases(run, everyone).get("all") for run in (baseline, db))
    if not quiet or not loaded:
        return None
    ratios = same_work_ratio(baseline, db), same_work_ratio(baseline, db, with_prompts=True)
    return Contrast(True, quiet, loaded, *ratios)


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


def slowdown(db: Connection, contrast: Contrast | None) -> FoundCause | None:
    """Steps that are all slow look normal from inside their own run; only a baseline shows them."""
    ratios = {"stream": contrast.step_ratio, "ttft": contrast.prompt_step_ratio} if contrast else {}
    slower = {stage: ratio for stage, ratio in ratios.items() if ratio and ratio >= STEP_SLOWDOWN}
    if not slower:
        return None
    own_ns = "SELECT coalesce(sum(own_ns - own_over_ns), 0) FROM _stages WHERE stage = ?"
    slowest = "SELECT span_id FROM steps WHERE (prompt_seqs > 0) = ? ORDER BY busy_ns DESC LIMIT 3"
    work = {"stream": "decode", "ttft": "prompt"}
    how = [
        Fact("{work} work takes {ratio:.1f} times as long", work=work[stage], ratio=r) for stage, r in slower.items()
    ]
    span_ids = [step["span_id"] for step in rows(db, slowest, "ttft" in slower)]
    explanation = Explanation(
        Fact("The same {how} as in the baseline. The trace cannot say why.", how=how),
        [Observation(Fact("Steps with like work were compared between the runs."), span_ids)],
        [],
        PROFILE_THE_DEVICE,
    )
    cost_ns = int(sum(value(db, own_ns, stage) * (1 - 1 / ratio) for stage, ratio in slower.items()))
    busiest = rows(db, "SELECT instance FROM requests GROUP BY instance ORDER BY sum(e2e_ns) DESC, instance")
    instances = [one["instance"] for one in busiest]
    return FoundCause("unknown", cost_ns, explanation, instances, selected_period(db))


def _ttft_phases(db: Connection, sides: str) -> dict[str, dict[str, float]]:
    """By the `load` of each request in `sides`. One with too few requests is left out."""
    query = f"""
        WITH timed AS (
            SELECT request_no, load, count(*) OVER (PARTITION BY load) AS requests
            FROM requests JOIN {sides} AS side USING (request_no) WHERE ttft_ns IS NOT NULL AND load IS NOT NULL
        )
        SELECT load, phase, sum(ns) / requests FROM _ledger JOIN timed USING (request_no)
        WHERE stage = 'ttft' AND requests >= ? GROUP BY load, phase, requests ORDER BY phase
    """
    means: dict[str, dict[str, float]] = {}
    for load, phase, mean_ns in db.execute(query, [_MIN_REQUESTS]).fetchall():
        means.setdefault(load, {})[phase] = mean_ns
    return means
