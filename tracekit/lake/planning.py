"""Which of a lake's spans a selection needs: its own, and as much around them as shows what is usual."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tracekit.diagnosis.facts import Period
from tracekit.lake.catalog import SPANS_PER_TASK, Catalog, Entry
from tracekit.lake.context import last_end_ns, lead_up_ns, references, widened
from tracekit.lake.excerpt import Excerpt, Reference, Slice, spans_in
from tracekit.lake.families import Family, families
from tracekit.lake.layout import NEVER_NS, WINDOW_NS, Partition, short_hash
from tracekit.lake.tasks import packed
from tracekit.sources.runs import RunChoice


class Context(NamedTuple):
    """How much is read beyond the selection itself."""

    margin_spans: int
    """Of the same instances, before and after."""
    backlog_spans: int
    peer_spans: int
    least_peers: int
    has_reference: bool


FOR_A_DIAGNOSIS = Context(100_000, backlog_spans=1_000_000, peer_spans=100_000, least_peers=2, has_reference=True)
FOR_A_ROLLUP = Context(60_000, backlog_spans=600_000, peer_spans=0, least_peers=0, has_reference=True)
FOR_ONE_REQUEST = Context(100_000, backlog_spans=0, peer_spans=100_000, least_peers=0, has_reference=False)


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
    since_ns = lead_up_ns(catalog, writers, arrivals.start_ns, context.backlog_spans)
    wider = widened(catalog, writers, Period(since_ns, arrivals.end_ns), context.margin_spans)
    near = catalog.entries(present := catalog.overlapping(wider))
    kin = families(filter(is_chosen, near))
    selected = [family for family in kin if family.writers & writers]
    until_ns = last_end_ns((entry for family in selected for entry in family.entries), wider.end_ns)
    is_first, is_last = wider.start_ns <= catalog.windows[0], until_ns >= catalog.windows[-1] + WINDOW_NS
    period = Period(0 if is_first else wider.start_ns, NEVER_NS if is_last else until_ns)

    read = selected + _peers([family for family in kin if not family.writers & writers], selected, period, context)
    clients = {entry.writer for entry in near if entry.survey.source == "client" and not is_chosen(entry)}
    everyone = clients.union(*(family.writers for family in read))
    earlier = references(catalog, writers, period.start_ns) if context.has_reference else []
    excerpt = Excerpt(
        lake=catalog.lake,
        choice=replace(choice, skips_absent=True),
        slices=_slices(catalog.overlapping(period, everyone), earlier, period),
        period=period,
        lacks_instances=len(read) < len(kin) or len(near) < len(present),
    )
    return excerpt, wider


def _slices(partitions: list[Partition], earlier: list[Reference], period: Period) -> list[Slice]:
    by_writer = defaultdict(list)
    for one in partitions:
        by_writer[one.writer].append(one)
    return [
        Slice([one for writer in pack for one in by_writer[writer]], [one for one in earlier if one.writer in pack])
        for pack in packed(sorted(by_writer), lambda writer: spans_in(by_writer[writer], period), SPANS_PER_TASK)
    ]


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
