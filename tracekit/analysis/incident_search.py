"""A selection's incidents, with what a reader needs to know of the search."""

from typing import Any, NamedTuple

from tracekit.diagnosis.facts import PREDICTED, Period
from tracekit.diagnosis.incidents import incidents
from tracekit.diagnosis.problems import problems, unread_backlogs
from tracekit.diagnosis.scene import selected_period
from tracekit.diagnosis.targets import Targets
from tracekit.diagnosis.verdict import unaccounted
from tracekit.model.instances import is_predicted
from tracekit.present.sentences import word_each
from tracekit.store.database import Connection, value


class IncidentSearch(NamedTuple):
    found: list[dict[str, Any]]
    period: Period
    num_instances: int
    warnings: list[str]
    knows_the_hurt: bool = True
    """Otherwise an incident's figures are of all requests then."""


def search(targets: Targets, db: Connection) -> IncidentSearch:
    found = incidents(db, targets)
    return IncidentSearch(found, selected_period(db), value(db, "SELECT count(*) FROM instances"), warnings_of(db))


def warnings_of(db: Connection) -> list[str]:
    damage = problems(db) + unread_backlogs(db)
    return word_each([PREDICTED] * is_predicted(db) + damage + list(filter(None, [unaccounted(db)])))
