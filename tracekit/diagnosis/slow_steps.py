"""Single steps that took far longer than their work explains, and what they have in common."""

from tracekit.diagnosis.case import MAX_CULPRITS, Case, Row, request_ids, span_ids
from tracekit.diagnosis.facts import Advice, Blame, Explanation, Fact, Observation

PROFILE_THE_DEVICE = Advice(
    Fact(
        "Look outside the scheduler: other processes on the device or its cores, throttling, swapping, or a "
        "change of model, dtype or driver. A profiler will show it."
    ),
    Fact("Profiling slows the engine a little while it runs."),
)

# A trait is what the slow steps have in common if nearly all have it, and chance would hardly ever do that.
_NEARLY_ALL, _CHANCE = 0.9, 0.001
_IDLE_STEPS = 50
_STARTS = """
    SELECT request_no, min(step_no) AS step_no FROM _prompt_shares WHERE request_no IS NOT NULL AND kind = 'prefill'
    GROUP BY request_no
"""
_TRAITS = f"""
    WITH steps AS (
        SELECT
            surprise_ns > 0 AS is_slow,
            decode_seqs = 0 AND coalesce(gap_ns - busy_ns > {_IDLE_STEPS} * typical_step_ns, true) AS idle,
            step_no IN (SELECT step_no FROM ({_STARTS})) AS start,
            gap_ns - busy_ns AS idle_ns
        FROM _case_costs JOIN _typical_steps USING (instance)
    )
    SELECT
        count(*) FILTER (is_slow) AS slow,
        avg(idle::INT) FILTER (is_slow) AS idle_share, avg(idle::INT) AS idle_chance,
        avg(start::INT) FILTER (is_slow) AS start_share, avg(start::INT) AS start_chance,
        min(idle_ns) FILTER (is_slow AND idle AND idle_ns > 0) AS idle_ns
    FROM steps
"""
# Where several requests began in one step, any of them may be the one.
_STARTERS = f"""
    SELECT request_no, surprise_ns / count(*) OVER (PARTITION BY step_no) AS weight,
        count(*) OVER (PARTITION BY step_no) AS starters
    FROM ({_STARTS}) JOIN _case_costs USING (step_no) WHERE surprise_ns > 0
"""


def explain(case: Case) -> Explanation:
    query = "SELECT *, count(*) OVER () AS total FROM {} WHERE surprise_ns > 0 ORDER BY surprise_ns DESC LIMIT 3"
    # If the selected requests met none, they inherited the backlog that earlier ones left.
    steps = case.rows(query.format("_case_costs")) or case.rows(query.format("_step_costs"))
    slow = "{total:step} took over twice as long as the work explains, which cost requests {cost_ns}. "
    traits = case.row(_TRAITS)
    values = {**traits, "total": steps[0]["total"], "cost_ns": case.cost_ns}
    seen = Fact(
        "Step {step_id} took {busy_ns}, where steps with the same work take about {predicted_ns}. No pause was "
        "recorded for that time.",
        **steps[0],
    )
    evidence = [Observation(seen, span_ids(steps), "estimated")]
    if _is_common(traits, "idle"):
        summary = Fact(slow + "They came after the engine had been idle, for {idle_ns} or more.", **values)
        move = "Keep the device awake: lock its clocks, or send a small request every few seconds."
        return Explanation(summary, evidence, [], Advice(Fact(move), Fact("An idle device then draws more power.")))
    if not _is_common(traits, "start"):
        return Explanation(Fact(slow + "The trace cannot say why.", **values), evidence, [], PROFILE_THE_DEVICE)
    alone = f"FROM ({_STARTERS}) JOIN _requests USING (request_no) WHERE starters = 1 ORDER BY weight DESC LIMIT ?"
    summary = Fact(
        slow + "They were slow only when certain requests started, so those bring work that the spans omit.", **values
    )
    seen = Fact(
        "A request started in {start_share} of the slow steps, and in {start_chance_share} of all.",
        **traits,
        start_chance_share=traits["start_chance"],
    )
    move = "See what those requests carry, such as an image or a new adapter, and give them replicas of their own."
    return Explanation(
        summary,
        [*evidence, Observation(seen)],
        request_ids(case.rows(alone, MAX_CULPRITS)),
        Advice(Fact(move), Fact("Another replica costs a device.")),
        Blame(_STARTERS, "{who} started {share} of the slow steps"),
    )


def _is_common(traits: Row, name: str) -> bool:
    share, chance = traits[f"{name}_share"] or 0, traits[f"{name}_chance"]
    return bool(share >= _NEARLY_ALL and chance ** (share * traits["slow"]) <= _CHANCE)
