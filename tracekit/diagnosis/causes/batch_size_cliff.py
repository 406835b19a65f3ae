"""Step time jumps above some batch size, as when the largest CUDA graph is outgrown."""

from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Explanation, Fact, Observation
from tracekit.diagnosis.symptoms import beyond_the_untouched, knock_on
from tracekit.ledger.delays import Delay
from tracekit.model.abilities import Ability

_NEAREST_STEPS = 20
_SIDES = """
    WITH nearest AS (
        SELECT *, decode_seqs > $2 AS is_above FROM _all_steps
        WHERE instance = $1 AND prompt_seqs = 0 AND decode_seqs > 0
        QUALIFY rank() OVER (PARTITION BY is_above ORDER BY abs(decode_seqs - $2 - 0.5)) <= $3
    )
    SELECT
        median(busy_ns) AS step_ns, median(decode_seqs) AS seqs, median(launch_ns / busy_ns) AS launch_share,
        avg(is_replayed::INT) AS replayed_share, min(span_id) AS span_id
    FROM nearest GROUP BY is_above ORDER BY is_above
"""


def _explain(case: Case) -> Explanation:
    instance = case.instance["instance"]
    seqs = case.value("SELECT arg_max(seqs, jump_ns) FROM _cliffs WHERE instance = ?", instance)
    below, above = case.rows(_SIDES, instance, seqs, _NEAREST_STEPS)
    use = case.row(
        """
        SELECT sum(busy_ns) FILTER (cliff_ns > 0) / sum(busy_ns) AS share, max(decode_seqs + prompt_seqs) AS largest
        FROM _step_costs WHERE instance = ?
        """,
        instance,
    )
    summary = Fact(
        "Steps take {ratio:.1f} times as long once the batch passes {seqs:request}, which cost requests {cost_ns}.",
        ratio=above["step_ns"] / below["step_ns"],
        seqs=seqs,
        cost_ns=case.cost_ns,
    )
    sides = [Fact("{step_ns} for {seqs:.0f} requests", **side) for side in (below, above)]
    seen = Fact("A decode step takes {sides}. {share} of step time was past that size.", sides=sides, **use)
    evidence = [Observation(seen, span_ids([above, below]))]
    for name, template in {
        "replayed_share": "{below_share} of steps below it were replayed from a graph, and {above_share} above.",
        "launch_share": "Launching kernels took {below_share} of a step below it, and {above_share} above.",
    }.items():
        if None not in (below[name], above[name]):
            evidence.append(Observation(Fact(template, below_share=below[name], above_share=above[name])))
    move = Fact(
        "That is how outgrowing the largest CUDA graph looks. Capture graphs for batches of up to {largest:,}{flag}, "
        "or add replicas until batches stay within {seqs}.",
        largest=case.instance["max_seqs"] or use["largest"],
        flag=Fact(" with {flag}", flag=flag) if (flag := case.engine.flags.get("largest_graph")) else "",
        seqs=seqs,
    )
    advice = Advice(move, Fact("More graphs take device memory and lengthen start-up."))
    return Explanation(summary, evidence + knock_on(case), [], advice)


CAUSE = Cause(
    name="batch_size_cliff",
    claims=(Claim(Delay.PAST_CLIFF),),
    explain=_explain,
    found_on="FROM _cliffs",
    takes_over=(beyond_the_untouched(Delay.PAST_CLIFF),),
    needs=frozenset({Ability.STEPS}),
    blind_spot=lambda _: Fact("Whether steps jump in cost at some batch size, or drafted tokens go to waste."),
)
