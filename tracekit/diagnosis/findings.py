"""From a cause's cost to its finding: what, where, when and who."""

from dataclasses import replace

from tracekit.diagnosis.case import Case
from tracekit.diagnosis.cause import Cause
from tracekit.diagnosis.facts import Blame, Fact, FoundCause, Group, Observation, paragraph
from tracekit.diagnosis.groups import culprit_groups, victim_groups
from tracekit.diagnosis.scene import find_scene, selected_period, when_in_words
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection

# The sentence already names the instance.
_PLACES = ("host.name", "k8s.pod.name")
_USUALLY = " (usually {usual_share} of requests)"
_LONGEST_VALUE = 80
_OTHERS = """
    SELECT count(DISTINCT request_no) AS requests, count(DISTINCT value) AS others, min(value) AS other
    FROM _case_charges JOIN _own_labels USING (request_no)
    WHERE attribute = ? AND NOT list_contains(?::VARCHAR[], value)
"""
# A peer that took no request while the worst instance took thirty, and that no new one replaced.
_DROPPED_OUT = """
    WITH
        lives AS (
            SELECT instance, min(start_ns) AS first_ns, max(start_ns) AS last_ns
            FROM _all_requests JOIN _peer_groups USING (instance)
            WHERE peer_group = (SELECT peer_group FROM _peer_groups WHERE instance = $1) GROUP BY ALL
        ),
        later AS (SELECT start_ns FROM _all_requests WHERE instance = $1 AND start_ns <= $2 ORDER BY 1 DESC LIMIT 30)
    SELECT name, last_ns AS last_at_ns FROM lives JOIN _instance_names USING (instance)
    WHERE last_ns < (SELECT min(start_ns) FROM later HAVING count(*) = 30)
        AND NOT EXISTS (FROM lives AS new WHERE new.first_ns > lives.first_ns + $3)
    ORDER BY last_ns DESC LIMIT 1
"""
_START_UP_NS = 5 * 10**9


def finding(
    db: Connection, targets: Targets, cause: Cause, cost_ns: int, all_causes: frozenset[str], *, is_placed: bool = True
) -> FoundCause:
    """Unless it `is_placed`, its summary says nothing that needs the whole fleet and the whole period."""
    scene = find_scene(db, cause.name, builds_up=cause.builds_up, found_on=cause.found_on)
    case = Case(db, targets, cause.name, cost_ns, all_causes, scene)
    explanation = cause.explain(case)
    culprits = culprit_groups(db, explanation.blame)
    victims = victim_groups(db, culprits)
    worst = case.victims[0]
    worst_hit = Fact("Worst hit: {request_id} lost {lost_ns} to this.", **worst)
    explanation = replace(
        explanation,
        summary=paragraph(
            explanation.summary,
            _where_and_when(case) if is_placed else None,
            _dropped_out(case) if is_placed and cause.builds_up else None,
            _caused(case, explanation.blame, culprits),
            _suffered(victims, culprits),
        ),
        evidence=[*explanation.evidence, Observation(worst_hit, [worst["span_id"]], "estimated")],
    )
    limit = None
    if explanation.blame and explanation.blame.is_load and (named := _worth_naming(culprits)) and named[0].value:
        limit = Fact("Or limit the traffic with {who}, or give it replicas of its own.", **_together(named))
    return FoundCause(cause.name, cost_ns, explanation, scene.instances, scene.period, culprits, victims, limit)


def _where_and_when(case: Case) -> Fact:
    instances, when = case.scene.instances, when_in_words(case.scene.episodes, selected_period(case.db))
    fleet = case.row("SELECT count(*) AS size, count(coalesce(pod, host)) AS named FROM _instance_names")
    where = ", on {names}." if fleet["size"] > 1 or fleet["named"] else "."
    if len(instances) == fleet["size"] > 2:
        where = ", on all {size:,} instances."
    return Fact("{when}" + where, when=when, names=case.names(instances), **fleet)


def _dropped_out(case: Case) -> Fact | None:
    gone = case.rows(_DROPPED_OUT, case.scene.instances[0], case.scene.period.end_ns, _START_UP_NS)
    return Fact("{name} took no request after {last_at_ns}.", **gone[0]) if gone else None


def _caused(case: Case, blame: Blame | None, groups: list[Group]) -> Fact | None:
    if not (blame and (named := _worth_naming(groups))):
        return None
    others = case.row(_OTHERS, named[0].attribute, [group.value for group in named])
    template = blame.deed + ("" if blame.is_of_instances else _USUALLY)
    if others["requests"]:
        whose = "{attribute}={other}" if others["others"] == 1 else "{others:other value} of {attribute}"
        template += "; {requests:request} with " + whose + " lost time to it"
    return Fact(template + ".", **_together(named), **others | {"other": _shortened(others["other"] or "")})


def _suffered(groups: list[Group], culprits: list[Group]) -> Fact | None:
    accused = {group.attribute for group in culprits}
    named = _worth_naming([group for group in groups if group.attribute not in accused])
    template = "{who} suffered most, with {share} of the lost time" + _USUALLY + "."
    return Fact(template, **_together(named)) if named else None


def _worth_naming(groups: list[Group]) -> list[Group]:
    """The strongest, and any other values of the same label."""
    groups = [group for group in groups if group.attribute not in _PLACES]
    return [group for group in groups if group.attribute == groups[0].attribute]


def _together(groups: list[Group]) -> dict[str, object]:
    def who(group: Group) -> Fact:
        template = "Requests with no {attribute}" if group.value is None else "{attribute}={value}"
        return Fact(template, attribute=group.attribute, value=_shortened(group.value or ""))

    return {
        "attribute": groups[0].attribute,
        "who": [who(group) for group in groups],
        "share": sum(group.share for group in groups),
        "usual_share": sum(group.usual_share for group in groups),
    }


def _shortened(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else value[: _LONGEST_VALUE - 1] + "…"
