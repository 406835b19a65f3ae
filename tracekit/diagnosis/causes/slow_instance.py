"""The same work takes longer on one instance, or one version, than on its peers."""

from tracekit.diagnosis.case import Case, Row, span_ids
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.facts import Advice, Blame, Explanation, Fact, Observation
from tracekit.diagnosis.symptoms import beyond_the_untouched, knock_on, unless_hidden
from tracekit.ledger.delays import Delay

_SERVED_THERE = Blame(
    "SELECT request_no, 1 AS weight FROM _suspects", "{share} of the slowed requests ran on {who}", is_of_instances=True
)
_PROMPTS_APART = 1.25
_PROMPTS_MAY_DIFFER = Advice(
    Fact(
        "It decodes as fast as its peers, so first see whether its prompts carry more than their tokens show, such as "
        "images. If they do, there is no fault. If not, compare its attention backend and power cap with a peer's."
    ),
    Fact("Nothing."),
)
# How the worst instance's labels differ from those of every peer that it is slower than.
_DIFFERENCES = r"""
    SELECT attribute, own.value, mode(peer.value) AS usual
    FROM _instance_labels AS own JOIN _instance_labels AS peer USING (attribute)
    WHERE own.instance = $1 AND list_contains($2, peer.instance)
        AND peer.instance NOT IN (SELECT instance FROM _peer_paces WHERE is_slow)
        AND regexp_matches(attribute, '^(service\.version|tracekit\.engine\.)')
    GROUP BY attribute, own.value HAVING bool_and(peer.value != own.value) ORDER BY attribute LIMIT 3
"""


def _explain(case: Case) -> Explanation:
    pace = case.row("FROM _peer_paces WHERE instance = ?", case.instance["instance"])
    is_prompts_only = (pace["decode_ratio"] or 0) < (pace["prompt_ratio"] or 0) / _PROMPTS_APART
    summary = Fact(
        "The same {work} takes {at_least}{ratio:.2f} times as long on {name} as on {peers}{others}, which cost "
        "requests {cost_ns}.",
        work="prompt work" if is_prompts_only else "work",
        at_least="at least " * pace["is_lower_bound"],
        ratio=pace["prompt_ratio" if is_prompts_only else "decode_ratio"],
        name=case.instance["name"],
        peers=case.names(pace["peers"]) if len(pace["peers"]) < len(case.scene.instances) else "its peers",
        others=", and others are slow too" * (len(case.scene.instances) > 1),
        cost_ns=case.cost_ns,
    )
    differences = case.rows(_DIFFERENCES, pace["instance"], pace["peers"])
    evidence = [_compared(case, pace), *knock_on(case), *unless_hidden(case)]
    evidence += [Observation(Fact("Its {attribute} is {value}, and theirs is {usual}.", **one)) for one in differences]
    if case.instance["device"] is None:
        unknown = Fact("The spans name no device, so a different one there would look the same.")
        evidence.append(Observation(unknown, basis="estimated"))
    advice = _PROMPTS_MAY_DIFFER if is_prompts_only and pace["decode_ratio"] else _advise(case, pace, differences)
    return Explanation(summary, evidence, [], advice, _SERVED_THERE)


def _compared(case: Case, pace: Row) -> Observation:
    kinds = {"decode_ratio": "{decode_ratio:.2f} times for decoding", "prompt_ratio": "{prompt_ratio:.2f} with prompts"}
    template = "Against {peers}, at like batch sizes and contexts: {ratios}."
    if pace["is_lower_bound"]:
        template = "Against {peers}: {ratios}. They never ran batches like its own, so their cost is extrapolated."
    ratios = [Fact(words, **pace) for name, words in kinds.items() if pace[name]]
    steps = case.rows("FROM _case_costs ORDER BY prompt_seqs > 0, slow_instance_ns DESC, step_no LIMIT 3")
    seen = Fact(template, peers=case.names(pace["peers"]), ratios=ratios)
    return Observation(seen, span_ids(steps or case.victims), "estimated")


def _advise(case: Case, pace: Row, differences: list[Row]) -> Advice:
    names = case.names(case.scene.instances)
    for version in (one for one in differences if one["attribute"] == "service.version"):
        move = Fact("Roll {names} back from version {value} to {usual}, then compare the two.", names=names, **version)
        return Advice(move, Fact("A rollback takes back whatever else the version changed."))
    if len(case.scene.instances) > len(pace["peers"]):
        move = Fact(
            "Too many are slow to drain. Find what {peers} has that they lack: its device, host, driver or flags.",
            peers=case.names(pace["peers"][:1]),
        )
        return Advice(move, Fact("If it is simply better hardware, there is no fault."))
    move = Fact(
        "Drain {names}. Then compare with a peer: the device's clocks, temperature and other processes (nvidia-smi "
        "-q), the CPU limit, the driver and the engine's flags.",
        names=names,
    )
    return Advice(move, Fact("The others must carry that traffic meanwhile."))


CAUSE = Cause(
    name="slow_instance",
    claims=(Claim(Delay.SLOW_INSTANCE),),
    explain=_explain,
    found_on="FROM _peer_paces WHERE is_slow",
    takes_over=(beyond_the_untouched(Delay.SLOW_INSTANCE),),
    is_a_comparison=True,
)
