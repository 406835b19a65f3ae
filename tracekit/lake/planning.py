"""Which of a lake's spans a selection needs: its own, and as much around them as shows what is usual."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tracekit.diagnosis.facts import Period
from tracekit.lake.catalog import SPANS_PER_TASK, Catalog, Entry
from tracekit.lake.excerpt import Excerpt, Slice, spans_in
from tracekit.lake.families import Family, families
from tracekit.lake.layout import NEVER_NS, SECOND_NS, WINDOW_NS, Partition, short_hash
from tracekit.lake.place import LOOK_BACK_NS
from tracekit.lake.tasks import packed
from tracekit.sources.runs import RunChoice

_MARGINS_NS = [seconds * SECOND_NS for seconds in (20, 60, 150, 300, 900, 3600)]
_REFERENCE_NS = 30 * SECOND_NS


class Context(NamedTuple):
    """How much is read beyond the selection itself."""

    margin_spans: int
    """Of the same instances, before and after."""
    peer_spans: int
    least_peers: int
    has_reference: bool


FOR_A_DIAGNOSIS = Context(100_000, 100_000, 2, True)
FOR_ONE_REQUEST = Context(100_000, 100_000, 0, False)
FOR_A_ROLLUP = Context(60_000, 0, 0, True)


def plan_excerpt(
    catalog: Catalog,
    choice: RunChoice,
    is_chosen: Callable[[Entry], bool],
    own: list[Entry],
    arrivals: Period,
    context: Context,
) -> tuple[Excerpt, Period]:
    """For the requests that reached `own` in that time. Also gives the wider time whose arrivals are read whole."""
    writers = {entry.writer for entry in own}
    margin_ns = _margin_ns(catalog, writers, arrivals, context.margin_spans)
    wider = Period(max(arrivals.start_ns - margin_ns, 0), min(arrivals.end_ns + margin_ns, NEVER_NS))
    # Requests that arrived before the margin are read too, if they were still open in it.
    near = catalog.entries(_overlapping(catalog, wider))
    engines = [entry for entry in near if is_chosen(entry)]
    kin = families(engines)
    selected = [family for family in kin if family.writers & writers]
    until_ns = max([wider.end_ns, *(_last_end_ns(entry, wider.end_ns) for one in selected for entry in one.entries)])
    is_first, is_last = wider.start_ns <= catalog.windows[0], until_ns >= catalog.windows[-1] + WINDOW_NS
    period = Period(0 if is_first else wider.start_ns, NEVER_NS if is_last else until_ns)

    read = selected + _peers([family for family in kin if not family.writers & writers], selected, period, context)
    clients = {entry.writer for entry in near if entry.survey.source == "client" and not is_chosen(entry)}
    reference = _reference(catalog, writers, period) if context.has_reference else None
    partitions = _by_writer(_overlapping(catalog, period))
    earlier = _by_writer(one for one in _overlapping(catalog, reference) if one.writer in writers) if reference else {}
    everyone = sorted(clients.union(*(family.writers for family in read)))
    packs = packed(everyone, lambda writer: spans_in(partitions.get(writer, []), period), SPANS_PER_TASK)
    slices = [Slice(*([one for w in pack for one in of.get(w, [])] for of in (partitions, earlier))) for pack in packs]
    lacks_instances = len(read) < len(kin)
    excerpt = Excerpt(
        lake=catalog.lake,
        choice=choice,
        slices=slices,
        period=period,
        reference=reference,
        lacks_instances=lacks_instances,
    )
    return excerpt, wider


def _margin_ns(catalog: Catalog, writers: set[str], arrivals: Period, most_spans: int) -> int:
    """The widest that is affordable."""
    chosen_ns = _MARGINS_NS[0]
    for margin_ns in _MARGINS_NS[1:]:
        before = Period(arrivals.start_ns - margin_ns, arrivals.start_ns)
        sides = (before, Period(arrivals.end_ns, arrivals.end_ns + margin_ns))
        own = (((one for one in _overlapping(catalog, side) if one.writer in writers), side) for side in sides)
        if sum(spans_in(partitions, side) for partitions, side in own) > most_spans:
            break
        chosen_ns = margin_ns
    return chosen_ns


def _last_end_ns(entry: Entry, arrived_by_ns: int) -> int:
    """At most, of its requests that arrived by then."""
    longest_ns = min(entry.survey.longest_ns or 0, LOOK_BACK_NS)
    return min(arrived_by_ns + longest_ns, entry.survey.last_ns or 0) + SECOND_NS


def _peers(others: list[Family], selected: list[Family], period: Period, context: Context) -> list[Family]:
    """All if they are small. Otherwise a few that serve the same model, and of as many versions as can be."""

    def spans(family: Family) -> float:
        return spans_in((entry.partition for entry in family.entries), period)

    if sum(map(spans, others)) <= context.peer_spans:
        return others
    own = [entry.survey for family in selected for entry in family.entries]
    models, versions = {one.model for one in own}, {one.version for one in own}
    alike = [family for family in others if any(entry.survey.model in models for entry in family.entries)]
    alike.sort(key=lambda family: short_hash(min(family.writers)))
    newcomer = next((family for family in alike if family.entries[0].survey.version not in versions), None)
    alike.sort(key=lambda family: family is not newcomer)
    affordable = packed(alike, spans, context.peer_spans)[:1] if context.least_peers else []
    return alike[: max([context.least_peers, *map(len, affordable)])]


def _reference(catalog: Catalog, writers: set[str], period: Period) -> Period | None:
    """The instances' earliest half minute in the hour before, so that a slowdown which began since then shows."""
    for window_ns in catalog.windows_in(period.start_ns - LOOK_BACK_NS, period.start_ns):
        if own := [one for one in catalog.partitions([window_ns]) if one.writer in writers]:
            since_ns = min(part.first_ns for one in own for part in one.parts)
            until_ns = min(since_ns + _REFERENCE_NS, period.start_ns)
            return Period(since_ns, until_ns) if since_ns < until_ns else None
    return None


def _overlapping(catalog: Catalog, period: Period) -> list[Partition]:
    listed = catalog.partitions(catalog.windows_in(period.start_ns - LOOK_BACK_NS, period.end_ns))
    return [one for one in listed if one.overlaps(period.start_ns, period.end_ns)]


def _by_writer(partitions: Iterable[Partition]) -> dict[str, list[Partition]]:
    grouped: dict[str, list[Partition]] = {}
    for one in partitions:
        grouped.setdefault(one.writer, []).append(one)
    return grouped
