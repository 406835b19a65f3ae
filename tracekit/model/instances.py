"""The instances that are selected, as Python values."""

from dataclasses import dataclass

from tracekit.model.abilities import Ability
from tracekit.store.database import Connection, value

REQUEST_TRACES = "request_traces"
"""The source of instances whose requests are known without the others that shared their steps."""


@dataclass(frozen=True)
class Kind:
    """Instances that were recorded alike, so that the same can be told of each."""

    source: str
    engine: str | None
    abilities: frozenset[Ability]
    instances: list[str]

    def can(self, ability: Ability) -> bool:
        return ability in self.abilities


def kinds(db: Connection) -> list[Kind]:
    """The one with the most abilities first."""
    found = db.execute("""
        SELECT source, engine, abilities, list(instance ORDER BY instance) FROM _selected_instances
        GROUP BY source, engine, abilities ORDER BY len(abilities) DESC, source, engine, abilities
    """).fetchall()
    return [Kind(source, engine, frozenset(map(Ability, able)), names) for source, engine, able, names in found]


def any_can(db: Connection, ability: Ability) -> bool:
    return any(kind.can(ability) for kind in kinds(db))


def all_can(db: Connection, ability: Ability) -> bool:
    return all(kind.can(ability) for kind in kinds(db))


def has_unseen_company(db: Connection) -> bool:
    return any(kind.source == REQUEST_TRACES for kind in kinds(db))


def viewpoint(db: Connection) -> str:
    """Whose spans the run is made of: `engine` or `client`."""
    return "engine" if value(db, "SELECT count(engine) FROM _instances") else "client"


def main_engine(db: Connection) -> str:
    """That of most of the selected instances."""
    return str(value(db, "SELECT mode(engine) FROM _selected_instances"))


def is_predicted(db: Connection) -> bool:
    return bool(value(db, "SELECT bool_or(is_predicted) FROM _instances"))


def has_replicas(db: Connection) -> bool:
    """Whether requests went to several instances, other than processes of one id that followed each other."""
    query = """
        WITH served AS (
            SELECT
                coalesce(given_id, instance) AS id,
                min(start_ns) < lag(max(end_ns)) OVER (ORDER BY min(start_ns)) AS is_beside_another
            FROM _selected LEFT JOIN (SELECT DISTINCT instance, given_id FROM _processes) USING (instance)
            GROUP BY given_id, instance
        )
        SELECT count(DISTINCT id) > 1 OR bool_or(is_beside_another) FROM served
    """
    return bool(value(db, query))
