"""From a cause's cost to its finding: what, where, when and who."""

from dataclasses import replace

from tracekit.diagnosis.case import Case
from tracekit.diagnosis.cause import Cause
from tracekit.diagnosis.facts import Blame, Fact, FoundCause, Group, Observation, paragraph
from tracekit.diagnosis.groups import culprit_groups, victim_groups
from tracekit.diagnosis.scene import find_scene, selected_period
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection

_THROUGHOUT_SHARE = 0.8
# The sentence already names the instance.
_PLACES = ("host.name", "k8s.pod.name")
_USUALLY = " (usually {usual_share} of requests)"
_OTHERS = """
    SELECT count(DISTINCT request_no) AS requests, count(DISTINCT value) AS others
    FROM _case_charges JOIN _own_labels USING (request_no) WHERE attribute = ? AND value IS DISTINCT FROM ?
"""


def finding(db: Connection, targets: Targets, cause: Cause, cost_ns: int, all_causes: frozenset[str]) -> FoundCause:
    scene = find_scene(db, cause.name, builds_up=cause.builds_up, found_on=cause.found_on)
    case = Case(db, targets, cause.name, cost_ns, all_causes, scene)
    explanation = cause.explain(case)
    culprits = culprit_groups(db, explanation.blame, scene.period)
    victims = victim_groups(db, scene.period, culprits)
    worst = case.victims[0]
    worst_hit = Fact("Worst hit: {request_id} lost {lost_ns} to this.", **worst)
    explanation = replace(
        explanation,
        summary=paragraph(
            explanation.summary,
            _where_and_when(case),
            _caused(case, explanation.blame, culprits),
            _suffered(victims, culprits),
        ),
        evidence=[*explanation.evidence, Observation(worst_hit, [worst["span_id"]], "estimated")],
    )
    limit = None
    if explanation.blame and explanation.blame.is_load and (group := _worth_naming(culprits)) and group.value:
        limit = Fact("Or limit the traffic with {who}, or give it replicas of its own.", who=_who(group))
    return FoundCause(cause.name, cost_ns, explanation, scene.instances, scene.period, culprits, victims, limit)


def _where_and_when(case: Case) -> Fact:
    (instances, period), whole = case.scene, selected_period(case.db)
    is_throughout = period.end_ns - period.start_ns >= _THROUGHOUT_SHARE * (whole.end_ns - whole.start_ns)
    when = "It went on throughout, from {period}" if is_throughout else "It lasted from {period}"
    fleet = case.row("SELECT count(*) AS size, count(coalesce(pod, host)) AS named FROM _instance_names")
    where = ", on {names}." if fleet["size"] > 1 or fleet["named"] else "."
    if len(instances) == fleet["size"] > 2:
        where = ", on all {size:,} instances."
    return Fact(when + where, period=period, names=case.names(instances), **fleet)


def _caused(case: Case, blame: Blame | None, groups: list[Group]) -> Fact | None:
    if not (blame and (group := _worth_naming(groups))):
        return None
    others = case.row(_OTHERS, group.attribute, group.value)
    template = blame.deed + ("" if blame.is_of_instances else _USUALLY)
    if others["requests"]:
        template += "; {requests:request} with {others:other value} of {attribute} lost time to it"
    return Fact(template + ".", who=_who(group), **vars(group), **others)


def _suffered(groups: list[Group], culprits: list[Group]) -> Fact | None:
    named = {group.attribute for group in culprits}
    if not (group := _worth_naming([group for group in groups if group.attribute not in named])):
        return None
    return Fact("{who} bore {share} of the loss" + _USUALLY + ".", who=_who(group), **vars(group))


def _worth_naming(groups: list[Group]) -> Group | None:
    return next((group for group in groups if group.attribute not in _PLACES), None)


def _who(group: Group) -> Fact:
    return Fact("Requests with no {attribute}" if group.value is None else "{attribute}={value}", **vars(group))
