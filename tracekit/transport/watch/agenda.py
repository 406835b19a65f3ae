"""Which replicas get the real diagnosis on a tick. It costs seconds, so at most one group does."""

from collections.abc import Mapping

from tracekit.transport.watch.state import SECOND_NS, TICK_NS, Incident, Replica
from tracekit.transport.watch.tracker import SETTLED_NS, calm_from_ns

MOST_SUBJECTS = 8
ROUTINE_NS = 600 * SECOND_NS
# Requests that were hurt end after the vitals have come right.
AFTERMATH_NS = 2 * TICK_NS

_FIRST_ROUTINE_NS = 60 * SECOND_NS
_FOLLOW_UP_NS, _FOLLOWED_UP = 30 * SECOND_NS, 3
# A replica that has looked off for this long, with nothing found, is diagnosed less and less often.
_EAGER_NS = 30 * SECOND_NS


def subjects_at(tick_ns: int, replicas: Mapping[str, Replica], incidents: list[Incident]) -> list[str]:
    """The most pressing first."""
    present = {key: one for key, one in replicas.items() if 0 <= tick_ns - one.judged_ns <= AFTERMATH_NS}
    waiting = sorted(
        (key for key, one in present.items() if one.examined_ns < tick_ns), key=lambda key: present[key].examined_ns
    )
    open_ones = [one for one in incidents if one.status == "open"]
    doubted = {
        key for one in incidents if one.status == "suspected" and _is_pending(one, tick_ns) for key in one.replicas
    }
    explained = {key for one in open_ones if tick_ns < one.start_ns + SETTLED_NS for key in one.replicas}
    pressing = [
        *(key for key in waiting if key in doubted),
        *(key for key in waiting if key not in explained and _looks_off(present[key], tick_ns)),
        *(key for one in open_ones for key in _to_follow_up(one, waiting, present, tick_ns)),
    ]
    routine = [key for key in waiting if _is_due(present[key], tick_ns)]
    # One replica that is always pressing must not keep the rest from their turn.
    overdue = [key for key in routine if _is_due(present[key], tick_ns - _FOLLOW_UP_NS)]
    return list(dict.fromkeys(pressing + overdue if pressing else routine))[:MOST_SUBJECTS]


def _is_pending(suspected: Incident, tick_ns: int) -> bool:
    """Whether it only awaits confirmation, or is new and may yet grow."""
    is_growing = (
        suspected.changed_ns - _EAGER_NS < suspected.start_ns and suspected.end_ns > suspected.changed_ns - TICK_NS
    )
    is_due = suspected.is_bad_enough or (is_growing and tick_ns >= suspected.changed_ns + AFTERMATH_NS)
    return is_due and tick_ns - suspected.changed_ns <= _EAGER_NS


def _looks_off(replica: Replica, tick_ns: int) -> bool:
    age_ns = replica.examined_ns - replica.off_since_ns
    pause_ns = TICK_NS if age_ns < _EAGER_NS else min(age_ns // 2, ROUTINE_NS)
    is_unseen = replica.off_ns > 0 and replica.examined_ns < replica.off_ns + TICK_NS
    return is_unseen and tick_ns - replica.examined_ns >= pause_ns


def _to_follow_up(incident: Incident, waiting: list[str], replicas: Mapping[str, Replica], tick_ns: int) -> list[str]:
    """A few of the worst tell whether it goes on. All must be seen calm before it closes."""
    keys, closable_ns = [key for key in incident.uncleared if key in waiting], calm_from_ns(incident)
    if tick_ns >= closable_ns:
        return [key for key in keys if replicas[key].examined_ns < max(closable_ns, tick_ns - _FOLLOW_UP_NS)]
    worst = keys[:_FOLLOWED_UP]
    return worst if any(tick_ns - replicas[key].examined_ns >= _FOLLOW_UP_NS for key in worst) else []


def _is_due(replica: Replica, tick_ns: int) -> bool:
    """A fault that was there from the start never looks off."""
    first_due_ns = replica.first_ns + _FIRST_ROUTINE_NS
    return tick_ns >= (replica.examined_ns + ROUTINE_NS if replica.examined_ns >= first_due_ns else first_due_ns)
