"""From what successive diagnoses saw, to incidents that each open once and close once."""

import hashlib
from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from tracekit.transport.watch.state import SECOND_NS, TICK_NS, Incident, State, Trouble
from tracekit.transport.watch.weighing import may_precede_a_queue

# A cause must be seen twice running. If it keeps changing, the alert waits no longer than this.
_MOST_DOUBT_NS = 2 * TICK_NS
# One that is well past the bar, and no longer new, needs no second look.
_PLAIN_WEIGHT = 1.5
# By then, requests that an overload has queued are beginning to end.
_QUEUE_SHOWS_NS = 20 * SECOND_NS
# The longer that an incident lasted, the longer the calm that ends it.
_LEAST_CALM_NS, _MOST_CALM_NS, _CALM_SHARE = 60 * SECOND_NS, 600 * SECOND_NS, 0.5
# Less than opens an incident keeps it open.
_LINGERING_WEIGHT = 0.5
# Until then, whatever else goes wrong in an incident's place is part of it. Later, only if it is not far worse.
SETTLED_NS, _FAR_WORSE = 120 * SECOND_NS, 3
_REMEMBERED_NS = 3600 * SECOND_NS

Ending = Literal["recovered", "silent"]


class Change(NamedTuple):
    incident: Incident
    ending: Ending | None = None
    """None if it opened."""


def calm_from_ns(incident: Incident) -> int:
    """When it can close, if no more of it is seen."""
    calm_ns = round(_CALM_SHARE * (incident.end_ns - incident.start_ns))
    return incident.end_ns + min(max(calm_ns, _LEAST_CALM_NS), _MOST_CALM_NS)


class Tracker:
    def __init__(self, state: State) -> None:
        self._state = state

    def having(self, status: str) -> list[Incident]:
        return [one for one in self._state.incidents if one.status == status]

    def observe(
        self, troubles: list[Trouble], judged: Collection[str], as_of_ns: int, *, is_last_look: bool = False
    ) -> Iterator[Change]:
        """`judged` are the replicas in which the diagnosis would have seen any trouble."""
        doubted = [one for one in self.having("suspected") if not set(judged).isdisjoint(one.replicas)]
        self._state.incidents = [
            one
            for one in self._state.incidents
            if one not in doubted and (one.status == "open" or as_of_ns - one.changed_ns < _REMEMBERED_NS)
        ]
        for trouble in troubles:
            if self._is_over(trouble):
                continue
            if host := next((one for one in self.having("open") if _is_part_of(trouble, one)), None):
                _absorb(host, trouble)
                continue
            earlier = [one for one in doubted if _share_a_place(trouble, one)]
            noticed_ns = min((one.noticed_ns for one in earlier if one.is_bad_enough), default=as_of_ns)
            incident = self._suspect(trouble, noticed_ns, as_of_ns)
            is_confirmed = _is_plain(trouble, as_of_ns) or any(one.worst.cause == trouble.cause for one in earlier)
            is_sure = (is_confirmed or as_of_ns - noticed_ns >= _MOST_DOUBT_NS) and not _is_early(trouble, as_of_ns)
            if incident.is_bad_enough and (is_sure or is_last_look):
                yield self._open(incident, as_of_ns)
        for incident in self.having("open"):
            calm = [key for key in judged if self._state.replicas[key].judged_ns >= calm_from_ns(incident)]
            yield from _clear(incident, calm, as_of_ns, "recovered")

    def give_up_on(self, key: str, at_ns: int) -> Iterator[Change]:
        """A replica that has fallen silent can never be seen to recover."""
        for incident in self.having("open"):
            yield from _clear(incident, [key], at_ns, "silent")

    def _is_over(self, trouble: Trouble) -> bool:
        """A diagnosis looks back, and so may see again what has been closed."""
        return any(_share_a_place(trouble, one) and trouble.end_ns <= one.changed_ns for one in self.having("closed"))

    def _suspect(self, trouble: Trouble, noticed_ns: int, as_of_ns: int) -> Incident:
        closed_ns = [one.end_ns for one in self.having("closed") if _share_a_place(trouble, one)]
        incident = Incident(
            first_cause=trouble.cause,
            worst=trouble,
            replicas=list(trouble.replicas),
            uncleared=list(trouble.replicas),
            instance_names=dict(zip(trouble.instances, trouble.instance_names, strict=True)),
            start_ns=max([trouble.start_ns, *closed_ns]),
            end_ns=trouble.end_ns,
            first_arrival_ns=max([trouble.first_arrival_ns, *closed_ns]),
            intensity=trouble.intensity,
            noticed_ns=noticed_ns,
            changed_ns=as_of_ns,
        )
        self._state.incidents.append(incident)
        return incident

    def _open(self, incident: Incident, as_of_ns: int) -> Change:
        identity = repr((incident.worst.cause, incident.replicas, incident.start_ns, as_of_ns))
        incident.status, incident.id = "open", hashlib.sha256(identity.encode()).hexdigest()[:12]
        return Change(incident)


def _is_plain(trouble: Trouble, as_of_ns: int) -> bool:
    return trouble.weight >= _PLAIN_WEIGHT and as_of_ns - trouble.start_ns >= _QUEUE_SHOWS_NS


def _is_early(trouble: Trouble, as_of_ns: int) -> bool:
    return may_precede_a_queue(trouble.cause) and as_of_ns - trouble.start_ns < _QUEUE_SHOWS_NS


def _share_a_place(trouble: Trouble, incident: Incident) -> bool:
    return not set(trouble.replicas).isdisjoint(incident.replicas)


def _is_part_of(trouble: Trouble, incident: Incident) -> bool:
    is_alike, is_there = trouble.cause == incident.worst.cause, _share_a_place(trouble, incident)
    if not is_there:
        return is_alike and trouble.start_ns <= calm_from_ns(incident) and incident.start_ns <= trouble.end_ns
    # A chronic fault must not hide an outage.
    is_later = trouble.start_ns > incident.start_ns + SETTLED_NS
    is_far_worse = trouble.weight >= 1 and trouble.intensity > _FAR_WORSE * incident.intensity
    return is_alike or not (is_later and is_far_worse)


def _absorb(incident: Incident, trouble: Trouble) -> None:
    if trouble.weight >= 1:
        if trouble.cost_ns > incident.worst.cost_ns:
            incident.worst = trouble
        incident.intensity = max(incident.intensity, trouble.intensity)
        incident.replicas = list(dict.fromkeys([*incident.replicas, *trouble.replicas]))
        incident.instance_names |= dict(zip(trouble.instances, trouble.instance_names, strict=True))
    # Other, lesser troubles come and go on any busy replica, and would keep it open for ever.
    elif trouble.cause != incident.worst.cause or trouble.weight < _LINGERING_WEIGHT:
        return
    if hurt := [key for key in trouble.replicas if key in incident.replicas]:
        incident.end_ns = max(incident.end_ns, trouble.end_ns)
        incident.uncleared = list(dict.fromkeys([*hurt, *incident.uncleared]))


def _clear(incident: Incident, keys: Collection[str], at_ns: int, ending: Ending) -> Iterator[Change]:
    incident.uncleared = [key for key in incident.uncleared if key not in keys]
    if not incident.uncleared:
        incident.status, incident.changed_ns = "closed", at_ns
        yield Change(incident, ending)
