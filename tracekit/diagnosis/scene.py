"""Where a cause's cost fell, and from when to when."""

from typing import NamedTuple

import numpy as np

from tracekit.diagnosis.facts import Period
from tracekit.model.step_cost import Floats
from tracekit.store.database import Connection, row, value

# An instance that lost this much less than the worst is not where the trouble is.
_INSTANCE_SHARE = 0.1
_HELD_SHARE = 0.9
# A period that holds less than that is still the answer if it is far shorter: the rest is background.
_CORE_SHARE, _FAR_SHORTER = 0.6, 0.2
# A period's edges run on for as long as cost falls this much thicker than outside it, and not far thinner than inside.
_OVER_BACKGROUND, _FADED_SHARE = 1.5, 0.05
_WIDENINGS = 8
_MOST_BUILD_UP_LIFETIMES = 3
_USUAL_REQUESTS = 3000

_INSTANCES = """
    SELECT list(instance ORDER BY ns DESC, instance) FROM (
        SELECT instance, sum(ns) AS ns FROM _placed_charges WHERE cause = ? GROUP BY instance
        QUALIFY sum(ns) >= ? * max(sum(ns)) OVER ()
    )
"""
# A stream may last minutes, so its loss is put at the steps that caused it, where those are known.
_LOSSES = """
    WITH
        own AS (
            FROM _placed_charges
            WHERE cause = $cause AND list_contains($instances, instance) AND end_ns >= $since_ns
                AND start_ns <= $until_ns
        ),
        struck AS (
            FROM _strikes
            WHERE list_contains($instances, instance) AND delay IN (SELECT delay FROM own WHERE NOT is_symptom)
                AND end_ns > (SELECT min(start_ns) FROM own) AND start_ns < (SELECT max(end_ns) FROM own)
        ),
        moved AS (SELECT sum(ns) AS ns FROM own WHERE stage = 'stream' AND EXISTS (FROM struck))
    SELECT start_ns - $origin_ns, end_ns - $origin_ns, ns::DOUBLE FROM own
    WHERE stage = 'ttft' OR NOT EXISTS (FROM struck)
    UNION ALL
    SELECT start_ns - $origin_ns, end_ns - $origin_ns, ns * coalesce((FROM moved), 0) / sum(ns) OVER () FROM struck
"""
# The last moment before a period at which no more requests were open than usual, give or take chance.
_BUILD_UP = """
    WITH
        own AS (
            SELECT start_ns, end_ns FROM _all_requests
            WHERE list_contains($instances, instance) AND start_ns < $start_ns
            ORDER BY start_ns DESC LIMIT $most_requests
        ),
        levels AS (
            SELECT at_ns, change, sum(change) OVER (ORDER BY at_ns, change) AS open,
                lead(at_ns) OVER (ORDER BY at_ns, change) AS until_ns
            FROM (SELECT unnest([start_ns, end_ns]) AS at_ns, unnest([1, -1]) AS change FROM own)
        ),
        before AS (SELECT *, least(until_ns, $start_ns) - at_ns AS ns FROM levels WHERE at_ns < $start_ns),
        usual AS (SELECT weighted_avg(open, ns) AS mean FROM before)
    SELECT greatest(
        least(max(until_ns), $start_ns), $start_ns - $lifetimes * (SELECT median(end_ns - start_ns)::BIGINT FROM own)
    )
    FROM before, usual WHERE open <= mean + sqrt(mean)
"""


class Scene(NamedTuple):
    instances: list[str]
    """Worst first."""
    period: Period


def find_scene(db: Connection, cause: str, *, builds_up: bool, found_on: str | None) -> Scene:
    instances = value(db, _INSTANCES, cause, _INSTANCE_SHARE)
    period = find_period(db, cause, instances, selected_period(db), builds_up=builds_up)
    if found_on:
        faulty = value(
            db,
            f"SELECT list(instance ORDER BY instance) FROM _scoped_instances SEMI JOIN ({found_on}) USING (instance)",
        )
        instances = [instance for instance in instances if instance in faulty] or faulty
    return Scene(instances, period)


def find_period(db: Connection, cause: str, instances: list[str], within: Period, *, builds_up: bool) -> Period:
    """If the cause `builds_up`, as a queue does, its onset is when requests began to pile up."""
    origin_ns, whole = value(db, "FROM _origin"), selected_period(db)
    named = {"cause": cause, "instances": instances, "since_ns": within.start_ns, "until_ns": within.end_ns}
    columns = db.execute(_LOSSES, named | {"origin_ns": origin_ns}).fetchnumpy().values()
    starts, ends, costs = (np.asarray(column, np.float64) for column in columns)
    start_ns, end_ns = (origin_ns + round(ns) for ns in densest(starts, ends, costs, whole.end_ns - whole.start_ns))
    if builds_up:
        named = {
            "instances": instances,
            "start_ns": start_ns,
            "lifetimes": _MOST_BUILD_UP_LIFETIMES,
            "most_requests": _USUAL_REQUESTS * len(instances),
        }
        start_ns = db.execute(_BUILD_UP, named).fetchall()[0][0] or start_ns
    return Period(start_ns, end_ns)


def selected_period(db: Connection) -> Period:
    return Period(**row(db, "SELECT min(start_ns) AS start_ns, max(end_ns) AS end_ns FROM requests"))


def densest(starts: Floats, ends: Floats, costs: Floats, length: float) -> tuple[float, float]:
    """The stretch that holds nearly all of some costs, each spread evenly from its start to its end.

    `length` is that of all the time in which they could have fallen.
    """
    ends = np.maximum(ends, starts + 1000)
    edges, places = np.unique([*starts, *ends], return_inverse=True)
    rates = costs / (ends - starts)
    density = np.maximum(np.cumsum(np.bincount(places, np.concatenate([rates, -rates])))[:-1], 0)
    so_far = np.concatenate([[0], np.cumsum(density * np.diff(edges))])
    total, length = so_far[-1], max(length, edges[-1] - edges[0])

    def thicker_than(rate: float) -> _Span:
        gains = so_far - rate * edges
        last = int(np.argmax(gains - np.minimum.accumulate(gains)))
        first = int(np.argmin(gains[: last + 1]))
        return _Span(edges[first], edges[last], so_far[last] - so_far[first], rate)

    spans = [thicker_than(total / length / 2**halvings) for halvings in range(1, 12)]
    holding = next((one for one in spans if one.cost >= _HELD_SHARE * total), None)
    if holding is None or not total:
        return edges[0], edges[-1]
    cores = (thicker_than(total / length * times) for times in (4, 2, 1))
    short = (one for one in cores if one.length <= _FAR_SHORTER * holding.length)
    span = next((one for one in short if one.cost >= _CORE_SHARE * total), holding)
    for _ in range(_WIDENINGS):
        background = (total - span.cost) / max(length - span.length, 1)
        span = thicker_than(min(span.rate, max(_OVER_BACKGROUND * background, _FADED_SHARE * span.cost / span.length)))
    return span.start, span.end


class _Span(NamedTuple):
    start: float
    end: float
    cost: float
    rate: float

    @property
    def length(self) -> float:
        return max(self.end - self.start, 1)
