"""Where a cause's cost fell, and from when to when."""

from typing import NamedTuple

import numpy as np

from tracekit.diagnosis.episodes import episodes
from tracekit.diagnosis.facts import Fact, Period
from tracekit.model.step_cost import Floats
from tracekit.store.database import Connection, row, value

# An instance that lost this much less than the worst is not where the trouble is.
_INSTANCE_SHARE = 0.1
_MOST_BUILD_UP_LIFETIMES = 3
_USUAL_REQUESTS = 3000
_THROUGHOUT_SHARE, _MOST_EPISODES_TOLD = 0.8, 3

_INSTANCES = """
    SELECT list(instance ORDER BY ns DESC, instance) FROM (
        SELECT instance, sum(ns) AS ns FROM _placed_charges WHERE cause = ? GROUP BY instance
        QUALIFY sum(ns) >= ? * max(sum(ns)) OVER ()
    )
"""
_LOSSES = """
    FROM _placed_charges
    WHERE cause = $cause AND list_contains($instances, instance) AND end_ns >= $since_ns AND start_ns <= $until_ns
"""
# Past a target, even ordinary delays are charged.
_STRIKES = f"""
    FROM _strikes
    WHERE list_contains($instances, instance) AND delay IN (SELECT delay FROM ({_LOSSES}) WHERE NOT is_symptom)
        AND (is_excess OR coalesce(_target('tpot'), _target('itl')) IS NOT NULL)
"""
_AS_COLUMNS = """
    SELECT list_position($instances, instance), start_ns - origin_ns, end_ns - origin_ns, ns FROM ({}), _origin
    WHERE {} ORDER BY 1, 3
"""
# The last moment before a period at which no more requests were open than usual, give or take chance.
# If arrivals clearly quickened after that, it is the moment at which they most likely did, by Poisson's law.
_BUILD_UP = """
    WITH
        own AS (
            SELECT start_ns, end_ns FROM _all_requests
            WHERE list_contains($instances, instance) AND start_ns < $start_ns AND start_ns >= _all_read_from_ns()
            ORDER BY start_ns DESC LIMIT $most_requests
        ),
        levels AS (
            SELECT at_ns, change, sum(change) OVER (ORDER BY at_ns, change) AS open,
                lead(at_ns) OVER (ORDER BY at_ns, change) AS until_ns
            FROM (SELECT unnest([start_ns, end_ns]) AS at_ns, unnest([1, -1]) AS change FROM own)
        ),
        before AS (SELECT *, least(until_ns, $start_ns) - at_ns AS ns FROM levels WHERE at_ns < $start_ns),
        usual AS (
            SELECT min(open) AS level
            FROM (SELECT open, sum(ns) OVER (ORDER BY open) / sum(ns) OVER () AS share FROM before) WHERE share >= 0.5
        ),
        rise AS (
            SELECT greatest(
                least(max(until_ns), $start_ns),
                $start_ns - $lifetimes * (SELECT median(end_ns - start_ns)::BIGINT FROM own)
            ) AS rise_ns
            FROM before, usual WHERE open <= level + 1.5 * sqrt(level)
        ),
        surges AS (
            SELECT start_ns, count(*) OVER (ORDER BY start_ns DESC) AS seen, ($start_ns - start_ns) * (
                SELECT count(*) / nullif(any_value(rise_ns) - min(start_ns), 0) FROM own, rise WHERE start_ns < rise_ns
            ) AS expected
            FROM own, rise WHERE start_ns >= rise_ns
        ),
        likelihoods AS (
            SELECT start_ns, seen * ln(seen / expected) - seen + expected AS gain FROM surges
            WHERE expected > 0 AND seen > 1.5 * expected
        )
    SELECT coalesce((SELECT arg_max(start_ns, gain) FROM likelihoods WHERE gain >= 10), (FROM rise))
"""


class Scene(NamedTuple):
    instances: list[str]
    """Worst first."""
    episodes: list[Period]
    """In order of time, with calm between them."""

    @property
    def period(self) -> Period:
        return Period(self.episodes[0].start_ns, self.episodes[-1].end_ns)


def find_scene(db: Connection, cause: str, *, builds_up: bool, found_on: str | None) -> Scene:
    instances = value(db, _INSTANCES, cause, _INSTANCE_SHARE)
    periods = find_episodes(db, cause, instances, selected_period(db), builds_up=builds_up)
    if found_on:
        faulty = value(
            db,
            f"SELECT list(instance ORDER BY instance) FROM _scoped_instances SEMI JOIN ({found_on}) USING (instance)",
        )
        instances = [instance for instance in instances if instance in faulty] or faulty
    return Scene(instances, periods)


def find_episodes(db: Connection, cause: str, instances: list[str], within: Period, *, builds_up: bool) -> list[Period]:
    """If the cause `builds_up`, as a queue does, an onset is when requests began to pile up."""
    origin_ns, whole = value(db, "FROM _origin"), selected_period(db)
    named = {"cause": cause, "instances": instances, "since_ns": within.start_ns, "until_ns": within.end_ns}

    def read(query: str, condition: str) -> Floats:
        columns = db.execute(_AS_COLUMNS.format(query, condition), named).fetchnumpy().values()
        return np.column_stack([np.asarray(column, np.float64) for column in columns])

    waits, streams, strikes = read(_LOSSES, "stage = 'ttft'"), read(_LOSSES, "stage = 'stream'"), read(_STRIKES, "true")
    places = np.unique(streams[:, 0])
    placed = (_at_strikes(streams[streams[:, 0] == one, 1:], strikes[strikes[:, 0] == one, 1:]) for one in places)
    starts, ends, costs = np.vstack([waits[:, 1:], *placed]).T
    periods: list[Period] = []
    for episode in episodes(starts, ends, costs, whole.end_ns - whole.start_ns):
        start_ns = origin_ns + round(episode.start)
        if builds_up:
            start_ns = max([_built_up_from_ns(db, instances, start_ns), *(period.end_ns for period in periods)])
        periods.append(Period(start_ns, origin_ns + round(episode.end)))
    return periods


def when_in_words(found: list[Period], whole: Period) -> Fact:
    """A sentence without its end."""
    period, when = Period(found[0].start_ns, found[-1].end_ns), "That was from {period}"
    if len(found) > _MOST_EPISODES_TOLD:
        when = "That came in {number} episodes, from {period}"
    elif len(found) > 1:
        when = "That came in {number} episodes: {episodes}"
    elif period.end_ns - period.start_ns >= _THROUGHOUT_SHARE * (whole.end_ns - whole.start_ns):
        when = "Time was lost throughout, from {period}"
    return Fact(when, period=period, episodes=found, number=len(found))


def _at_strikes(losses: Floats, strikes: Floats) -> Floats:
    """A stream may last minutes, so its loss is put at the steps that caused it, where those are known.

    Each row is a start, an end and an amount. `strikes` are in order of their ends.
    """
    first, after = (np.searchsorted(strikes[:, 1], losses[:, edge], side="right") for edge in (0, 1))
    so_far = np.concatenate([[0], np.cumsum(strikes[:, 2])])
    is_struck = (met := so_far[after] - so_far[first]) > 0
    weights = np.where(is_struck, losses[:, 2] / np.maximum(met, 1), 0)
    changes = np.bincount(first, weights, len(so_far)) - np.bincount(after, weights, len(so_far))
    moved = np.column_stack([strikes[:, :2], strikes[:, 2] * np.cumsum(changes)[:-1]])
    return np.vstack([losses[~is_struck], moved[moved[:, 2] > 1e-6 * losses[:, 2].min()]])


def _built_up_from_ns(db: Connection, instances: list[str], start_ns: int) -> int:
    limits = {"lifetimes": _MOST_BUILD_UP_LIFETIMES, "most_requests": _USUAL_REQUESTS * len(instances)}
    return db.execute(_BUILD_UP, {"instances": instances, "start_ns": start_ns, **limits}).fetchall()[0][0] or start_ns


def selected_period(db: Connection) -> Period:
    return Period(**row(db, "SELECT min(start_ns) AS start_ns, max(end_ns) AS end_ns FROM requests"))
