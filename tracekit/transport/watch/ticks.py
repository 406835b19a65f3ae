"""The ticks of trace time that are ready to be judged, in order, with what was measured in each."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tracekit.store.database import Connection
from tracekit.transport.watch.agenda import AFTERMATH_NS
from tracekit.transport.watch.screen import Vitals, measure
from tracekit.transport.watch.spool import Spool
from tracekit.transport.watch.state import TICK_NS

_STRIDE_NS = 60 * TICK_NS


class Unjudged(NamedTuple):
    """A replica's ticks after `since_ns`, up to `until_ns`."""

    since_ns: int
    until_ns: int


def ticks(
    db: Connection, spool: Spool, owners: Mapping[int, str], unjudged: Mapping[str, Unjudged]
) -> Iterator[tuple[int, dict[str, Vitals]]]:
    """Those that hold spans, and the few after each, in which what was left in doubt is settled. Silence is skipped."""
    owners = {resource_id: key for resource_id, key in owners.items() if key in unjudged}
    coming = {tick_ns for own in unjudged.values() if own.since_ns for tick_ns in _after(own.since_ns)}
    last_ns, reached_ns = max((own.until_ns for own in unjudged.values()), default=0) // TICK_NS * TICK_NS, 0
    while (since_ns := _next_start_ns(spool, owners, unjudged, reached_ns)) is not None:
        reached_ns = min(since_ns + _STRIDE_NS, last_ns)
        spans = spool.spans(owners, since_ns, reached_ns)
        measured = measure(db, spans, owners) if spans else {}
        coming |= {one for tick_ns in measured for one in (tick_ns, *_after(tick_ns))}
        for tick_ns in sorted(one for one in coming if one <= reached_ns):
            coming.remove(tick_ns)
            due = {key for key, own in unjudged.items() if own.since_ns < tick_ns <= own.until_ns}
            yield tick_ns, {key: vitals for key, vitals in measured.get(tick_ns, {}).items() if key in due}
    yield from ((tick_ns, {}) for tick_ns in sorted(coming))


def _after(at_ns: int) -> range:
    tick_ns = at_ns // TICK_NS * TICK_NS
    return range(tick_ns + TICK_NS, tick_ns + AFTERMATH_NS + 1, TICK_NS)


def _next_start_ns(
    spool: Spool, owners: Mapping[int, str], unjudged: Mapping[str, Unjudged], reached_ns: int
) -> int | None:
    """Of the first tick from `reached_ns` on that may hold spans to judge."""
    starts_ns = []
    for resource_id, ends in spool.extents():
        if own := unjudged.get(owners.get(resource_id, "")):
            start_ns = max(ends.start_ns - 1, own.since_ns, reached_ns)
            if start_ns < min(ends.end_ns, own.until_ns // TICK_NS * TICK_NS):
                starts_ns.append(start_ns // TICK_NS * TICK_NS)
    return min(starts_ns, default=None)
