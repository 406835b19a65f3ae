"""The time around a selection that has to be read too, so that what is usual, and what led up to it, can be told."""

from collections.abc import Iterable

from tracekit.diagnosis.facts import Period
from tracekit.lake.catalog import Catalog, Entry
from tracekit.lake.excerpt import Reference, spans_in
from tracekit.lake.layout import NEVER_NS, SECOND_NS, Partition
from tracekit.lake.place import LOOK_BACK_NS
from tracekit.lake.survey import LONG_BACKLOG_NS

_MARGINS_NS = [seconds * SECOND_NS for seconds in (20, 60, 150, 300, 900, 3600)]
_REFERENCE_NS = 30 * SECOND_NS
# A reference of fewer spans shows no pace. One of up to the second number is cheap enough to read whole.
_LEAST_REFERENCE_SPANS, _FEW_REFERENCE_SPANS = 500, 10_000


def widened(catalog: Catalog, writers: set[str], arrivals: Period, most_spans: int) -> Period:
    """By the widest margin that is affordable."""
    chosen_ns = _MARGINS_NS[0]
    for margin_ns in _MARGINS_NS[1:]:
        before = Period(arrivals.start_ns - margin_ns, arrivals.start_ns)
        after = Period(arrivals.end_ns, arrivals.end_ns + margin_ns)
        if sum(spans_in(catalog.overlapping(side, writers), side) for side in (before, after)) > most_spans:
            break
        chosen_ns = margin_ns
    return Period(max(arrivals.start_ns - chosen_ns, 0), min(arrivals.end_ns + chosen_ns, NEVER_NS))


def lead_up_ns(catalog: Catalog, writers: set[str], at_ns: int, most_spans: int) -> int:
    """From when to read, to see what built up a queue that was there at that time. If it costs too much, that time."""

    def is_affordable(since_ns: int) -> bool:
        period = Period(since_ns, at_ns)
        return at_ns - since_ns <= LOOK_BACK_NS and spans_in(catalog.overlapping(period, writers), period) <= most_spans

    def starts_ns(before_ns: int) -> list[int]:
        entries = catalog.entries(catalog.overlapping(Period(before_ns - LONG_BACKLOG_NS, before_ns), writers))
        backlogs = (backlog for entry in entries for backlog in entry.survey.backlogs_ns)
        return [start_ns for start_ns, end_ns in backlogs if start_ns < before_ns <= end_ns + LONG_BACKLOG_NS]

    onset_ns = at_ns
    while earlier_ns := starts_ns(onset_ns):
        if not is_affordable(onset_ns := min(earlier_ns)):
            return at_ns
    # With less calm before it than it has lasted, the queue would pass for what is usual.
    calm_ns = max(onset_ns - 3 * (at_ns - onset_ns) // 2, 0)
    return calm_ns if is_affordable(calm_ns) else onset_ns


def last_end_ns(entries: Iterable[Entry], arrived_by_ns: int) -> int:
    """At most, of their requests that arrived by then."""
    surveys = (entry.survey for entry in entries if entry.survey.last_ns and entry.survey.longest_ns)
    ends_ns = (min(arrived_by_ns + min(one.longest_ns or 0, LOOK_BACK_NS), one.last_ns or 0) for one in surveys)
    return min(max([arrived_by_ns, *(end_ns + SECOND_NS for end_ns in ends_ns)]), NEVER_NS)


def references(catalog: Catalog, writers: set[str], before_ns: int) -> list[Reference]:
    """Each instance's earliest busy time in the hour before, so that a slowdown which began since then shows."""
    earliest: dict[str, Partition] = {}
    for one in catalog.partitions(catalog.windows_in(before_ns - LOOK_BACK_NS, before_ns)):
        known = earliest.get(one.writer)
        if one.writer in writers and (known is None or known.spans < min(one.spans, _LEAST_REFERENCE_SPANS)):
            earliest[one.writer] = one
    found = []
    for partition, survey, *_ in catalog.entries(list(earliest.values())):
        since_ns, until_ns = min(part.first_ns for part in partition.parts), partition.end_ns
        if partition.spans > _FEW_REFERENCE_SPANS:
            since_ns = survey.busy_ns or since_ns
            until_ns = since_ns + _REFERENCE_NS
        if since_ns < before_ns:
            found.append(Reference(partition, Period(since_ns, min(until_ns, before_ns))))
    return found
