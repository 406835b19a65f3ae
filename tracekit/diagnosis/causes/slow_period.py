"""The same work takes longer than it did at another time on that instance."""

from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation, Period
from tracekit.diagnosis.symptoms import beyond_the_untouched, knock_on, unless_hidden
from tracekit.ledger.delays import Delay

_MOST_SPELLS_SHOWN = 3
_STILL_RISING = 1.15
_SPELLS = """
    WITH ends AS (SELECT instance, max(start_ns) AS last_arrival_ns FROM _all_requests GROUP BY instance)
    SELECT *, end_ns >= last_arrival_ns IS TRUE AND NOT _has_unread_end() AS lasts
    FROM _slow_spells JOIN _instance_names USING (instance) LEFT JOIN ends USING (instance)
    WHERE list_contains($1, instance)
    ORDER BY _is_on_scene(instance, start_ns, end_ns) DESC, instance != $2, (end_ns - start_ns) * (1 - 1 / ratio) DESC
"""
_LOOK = "the device's clocks, temperature and power cap (nvidia-smi -q), other processes on it, and CPU throttling"


def _explain(case: Case) -> Explanation:
    spells = case.rows(_SPELLS, case.scene.instances, case.instance["instance"])
    worst = spells[0]
    values = {**worst, "cost_ns": case.cost_ns, "name": case.names(case.scene.instances)}
    what = "The same work took about {ratio:.1f} times as long as at other times"
    move, price = "Look at what happened on {name} at that time: " + _LOOK + ".", "Nothing."
    if worst["end_ratio"] >= _STILL_RISING * worst["ratio"] and worst["lasts"]:
        what = "The same work took longer and longer, {end_ratio:.1f} times as long by the end"
        move = "Restart {name}. If that cures it, something grows with uptime: profile the engine when young and old."
        price = "A restart empties the prefix cache, and the others must carry that traffic meanwhile."
    elif worst["lasts"]:
        what = "The same work became about {ratio:.1f} times as slow, and had not recovered by the latest span"
        move = "Undo whatever changed on {name} at that time. If nothing did, look at " + _LOOK + "."
    steps = case.rows("FROM _case_costs ORDER BY prompt_seqs > 0, slow_period_ns DESC, step_no LIMIT 3")
    seen = "From {period}, {name} took {ratio:.2f} times as long as at its best, allowing for the work in each step."
    evidence = [
        Observation(
            Fact(seen, period=Period(spell["start_ns"], spell["end_ns"]), **spell),
            span_ids(steps or case.victims) if spell is worst else [],
            "estimated",
        )
        for spell in spells[:_MOST_SPELLS_SHOWN]
    ]
    others = (one for one in spells if one["instance"] != worst["instance"])
    if any(one["start_ns"] < worst["end_ns"] and worst["start_ns"] < one["end_ns"] for one in others):
        shared = Fact("Several slowed at once, so look for what they share: a host, power, cooling or a rollout.")
        evidence.append(Observation(shared, basis="estimated"))
    summary = Fact(what + ", which cost requests {cost_ns}.", **values)
    return Explanation(
        summary, evidence + knock_on(case) + unless_hidden(case), [], Advice(Fact(move, **values), Fact(price))
    )


CAUSE = Cause(
    name="slow_period",
    claims=(Claim(Delay.SLOW_PERIOD),),
    explain=_explain,
    found_on="FROM _slow_spells",
    takes_over=(beyond_the_untouched(Delay.SLOW_PERIOD),),
    is_a_comparison=True,
)
