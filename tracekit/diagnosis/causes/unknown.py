"""Slow, and the trace cannot say why."""

from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration

SLOW_STEP_ADVICE = (
    "Look outside the scheduler: other processes on the device or its cores, throttling, swapping, or a "
    "change of model, dtype or driver. A profiler will show it."
)
PROFILING_COST = "Profiling slows the engine a little while it runs."


def explain(case: Case) -> Finding:
    if case.main_detail != "slow_step":
        return case.finding(
            f"Requests lost {duration(case.cost_ns)} where the trace has no steps or spans to say why.",
            [Evidence("These requests have the most such time.", span_ids(case.victims))],
            [],
            "Record again straight to a file, since samplers and full export queues drop spans.",
            "A complete trace is larger; the detail `steps` keeps it small and loses nothing.",
        )
    steps = case.rows(
        "SELECT *, count(*) OVER () AS total FROM _step_costs WHERE surprise_ns > 0 ORDER BY surprise_ns DESC LIMIT 3"
    )
    text = (
        f"Step {steps[0]['step_id']} took {duration(steps[0]['busy_ns'])}, where steps with the same work take "
        f"about {duration(steps[0]['predicted_ns'])}. No pause was recorded for that time."
    )
    summary = (
        f"{count(steps[0]['total'], 'step')} took over twice as long as the work explains, which cost "
        f"requests {duration(case.cost_ns)}. The trace cannot say why."
    )
    evidence = [Evidence(text, span_ids(steps), "estimated")]
    return case.finding(summary, evidence, [], SLOW_STEP_ADVICE, PROFILING_COST)
