"""How two sides differ other than in speed: in their load, their engines, and how they were recorded."""

from dataclasses import dataclass
from functools import cached_property
from math import hypot
from typing import Any

from tracekit.diagnosis.contrast import same_work_ratio
from tracekit.diagnosis.problems import outside_failures
from tracekit.model.closed_loop import find_closed_loop
from tracekit.model.instances import kinds, viewpoint
from tracekit.present.sentences import word
from tracekit.store.database import Connection, row, rows, value

MIN_CHANGE = 0.10

_COUNT, _RATE = "number of requests", "requests per second"
_BURSTINESS = "burstiness (spread of arrival gaps over their mean)"
_REUSE = "share of prompt tokens seen before"
_WORKLOAD = f"""
    SELECT
        stddev_pop(gap_ns) / nullif(avg(gap_ns), 0) AS "{_BURSTINESS}",
        sum(cached_tokens + lost_tokens) / nullif(sum(input_tokens), 0) AS "{_REUSE}",
        count(*) AS "{_COUNT}",
        (count(*) - 1) * 1e9 / (SELECT arrivals_ns FROM _period) AS "{_RATE}",
        median(input_tokens) AS "median prompt length",
        avg(input_tokens) AS "mean prompt length",
        if(bool_and(status = 'ok'), avg(output_tokens), NULL) AS "mean output length"
    FROM (SELECT *, start_ns - lag(start_ns) OVER (ORDER BY start_ns) AS gap_ns FROM requests)
"""
# These are noisy or near zero, so they must also differ by the amount given.
_MARGINS = {_BURSTINESS: 0.5, _REUSE: 0.1}
# The standard error of each figure, as a share of it.
_LUCK = f"""
    SELECT
        stddev_pop(gap_ns) / nullif(avg(gap_ns), 0) / sqrt(count(*)) AS "{_RATE}",
        1.25 * stddev_pop(ln(greatest(input_tokens, 1))) / sqrt(count(*)) AS "median prompt length",
        stddev_pop(input_tokens) / nullif(avg(input_tokens), 0) / sqrt(count(*)) AS "mean prompt length",
        stddev_pop(output_tokens) / nullif(avg(output_tokens), 0) / sqrt(count(*)) AS "mean output length"
    FROM (SELECT *, start_ns - lag(start_ns) OVER (ORDER BY start_ns) AS gap_ns FROM requests)
"""
_STANDARD_ERRORS = 3
# A side has a backlog if its median TTFT is this share of the time over which its requests arrived.
_BACKLOG_SHARE = 0.1
_SETTINGS = "model device role policy token_budget max_seqs block_size num_blocks chunked_prefill prefix_caching"
_SERVING = "instance IN (SELECT instance FROM _all_stays SEMI JOIN _picked USING (request_no))"


@dataclass(frozen=True)
class Side:
    name: str
    """`before` or `after`."""
    db: Connection
    selection: str
    """Words to follow "requests". Empty for a whole run."""

    @cached_property
    def summary(self) -> dict[str, Any]:
        query = f"""
            SELECT
                count(*) AS requests, min(start_ns) AS start_ns, max(start_ns) AS end_ns,
                (SELECT list(instance ORDER BY instance) FROM _instances WHERE {_SERVING}) AS instances,
                (SELECT list(name ORDER BY instance) FROM _instance_names WHERE {_SERVING}) AS instance_names
            FROM requests
        """
        return {"selection": self.selection, **row(self.db, query)}

    @cached_property
    def clients(self) -> int | None:
        """None unless the load is a closed loop."""
        loop = find_closed_loop(*self.db.execute("SELECT list(start_ns), list(end_ns) FROM requests").fetchall()[0])
        return loop.clients if loop else None

    @property
    def arrivals_ns(self) -> int:
        return int(max(self.summary["end_ns"] - self.summary["start_ns"], 1))

    @property
    def title(self) -> str:
        return f"the {'selection' if self.selection else 'run'} {self.name}"


def is_replay(before: Side, after: Side) -> bool:
    """The same prompt lengths, arriving at much the same times."""
    query = "SELECT input_tokens, start_ns - min(start_ns) OVER () AS at_ns FROM requests ORDER BY request_no"
    old, new = rows(before.db, query), rows(after.db, query)
    slack_ns = MIN_CHANGE * old[-1]["at_ns"] / len(old) + value(
        before.db, "SELECT coalesce(max(typical_step_ns), 0) FROM instances"
    )
    return len(old) == len(new) and all(
        a["input_tokens"] == b["input_tokens"] and abs(a["at_ns"] - b["at_ns"]) <= slack_ns
        for a, b in zip(old, new, strict=True)
    )


def are_limited_by_the_engine(before: Side, after: Side) -> bool:
    """Only then is throughput the engine's doing: under closed loops, or with a backlog."""
    if (before.selection or after.selection) and not _are_as_long(before, after):
        return False  # A window's rate is taken until its last request ends, which weighs more on a short one.
    query = "SELECT coalesce(median(ttft_ns), 0) FROM requests"
    has_backlog = any(value(side.db, query) > _BACKLOG_SHARE * side.arrivals_ns for side in (before, after))
    return has_backlog or bool(before.clients and after.clients)


def workload_changes(before: Side, after: Side, *, allows_for_luck: bool) -> list[str]:
    old, new = row(before.db, _WORKLOAD), row(after.db, _WORKLOAD)
    lucks = [row(side.db, _LUCK) if allows_for_luck else {} for side in (before, after)]

    def differs(name: str, scale: float = 1) -> bool:
        if old[name] is None or new[name] is None:
            return False
        luck = _STANDARD_ERRORS * hypot(*(one.get(name) or 0 for one in lucks))
        return bool(abs(new[name] * scale - old[name]) > max(max(MIN_CHANGE, luck) * old[name], _MARGINS.get(name, 0)))

    moot = set()
    if before.selection or after.selection:
        moot.add(_COUNT)  # It follows from how long each side is.
        # A canary gets a small part of the traffic, and the same load as each of its peers.
        scale = len(before.summary["instances"]) / len(after.summary["instances"])
        if scale != 1:
            moot |= {_BURSTINESS} if differs(_RATE, scale) else {_BURSTINESS, _RATE}
    if before.clients and after.clients:
        # Such clients send when they are answered, so their timing is the engine's doing.
        old["number of clients"], new["number of clients"] = before.clients, after.clients
        moot |= {_RATE, _BURSTINESS, _COUNT} if _are_as_long(before, after) else {_RATE, _BURSTINESS}
    return [f"{name}: {old[name]:,.4g} to {new[name]:,.4g}" for name in old if name not in moot and differs(name)]


def engine_changes(before: Side, after: Side) -> list[str]:
    columns = ", ".join(
        f'coalesce(string_agg(DISTINCT "{name}"::VARCHAR ORDER BY "{name}"::VARCHAR), \'unknown\') AS "{name}"'
        for name in ("service.version", *_SETTINGS.split())
    )
    query = f"""
        SELECT count(*) AS instances, {columns} FROM instances LEFT JOIN (
            SELECT instance, value AS "service.version" FROM _instance_labels WHERE attribute = 'service.version'
        ) USING (instance)
        WHERE NOT ? OR {_SERVING}
    """
    old, new = (row(side.db, query, bool(side.selection)) for side in (before, after))
    return [f"{name}: {old[name]} to {new[name]}" for name in old if old[name] != new[name]]


def caveats(before: Side, after: Side) -> list[str]:
    """The gravest first."""
    found = []
    is_part = bool(before.selection or after.selection)
    if (sources := (viewpoint(before.db), viewpoint(after.db)))[0] != sources[1]:
        found.append("The run before is as its {} saw it, and the run after as its {} did.".format(*sources))
    elif {kind.source for kind in kinds(before.db)} != {kind.source for kind in kinds(after.db)}:
        found.append("The runs were recorded in different ways, so a phase may move only because one cannot see it.")
    if is_part and (shared := _shared_requests(before, after)):
        found.append(f"{shared:,} of the requests are on both sides, which hides part of any difference.")
    for side in (before, after):
        query = "SELECT count(*) AS total, count(*) FILTER (status != 'ok' OR lacks_tokens) AS cut FROM _selected"
        if (seen := row(side.db, query))["cut"]:
            found.append(
                f"In {side.title}, {seen['cut']:,} of {seen['total']:,} requests did not complete or lack steps, "
                "which can flatter its latencies."
            )
        if failures := outside_failures(side.db):
            found.append(f"In {side.title}, {word(failures)}")
    ratio = same_work_ratio(before.db, after.db)
    if ratio is not None and abs(ratio - 1) >= MIN_CHANGE:
        why = (
            "Neither load nor a scheduler setting does that: the build, the model or the machine differs."
            if is_part
            else "No scheduler setting does that: the machine or the model changed too."
        )
        found.append(f"The same decode work took {ratio:.2f} times as long after as before. {why}")
    if before.clients and after.clients:
        found.append(
            f"Both loads are closed loops ({before.clients:,} and {after.clients:,} clients), "
            "so the faster is sent more."
        )
    return found


def _are_as_long(before: Side, after: Side) -> bool:
    return abs(after.arrivals_ns / before.arrivals_ns - 1) <= MIN_CHANGE


def _shared_requests(before: Side, after: Side) -> int:
    query = "SELECT span_id, start_ns, end_ns FROM requests"
    return len(set(before.db.execute(query).fetchall()) & set(after.db.execute(query).fetchall()))
