"""A family is the instances that cannot be read apart, because they hold spans of the same requests."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tracekit.lake.catalog import Entry
from tracekit.sources import source_named


class Family(NamedTuple):
    writers: frozenset[str]
    entries: list[Entry]

    @property
    def spans(self) -> int:
        return sum(entry.partition.spans for entry in self.entries)


def families(entries: Iterable[Entry]) -> list[Family]:
    """Pools are linked by their transfers. Processes of one host are, if an engine has several or is recorded twice."""
    by_writer, by_instance, by_host = defaultdict(list), defaultdict(set), defaultdict(list)
    for entry in entries:
        by_writer[entry.writer].append(entry)
        by_instance[entry.survey.instance].add(entry.writer)
        for _, host in entry.survey.places:
            by_host[host].append(entry)
    everyone = [entry for own in by_writer.values() for entry in own]
    links = [{entry.writer, *by_instance[partner]} for entry in everyone for partner in entry.survey.partners]
    for host, own in by_host.items():
        together = everyone if host is None else own
        sources = {entry.survey.source for entry in together if entry.survey.source}
        if len(sources) > 1 or any(map(has_several_processes, sources)):
            links.append({entry.writer for entry in together})
    members = {writer: frozenset([writer]) for writer in by_writer}
    for link in set(map(frozenset, links)):
        joined = frozenset().union(*{members[writer] for writer in link})
        members.update(dict.fromkeys(joined, joined))
    found = sorted(set(members.values()), key=min)
    return [Family(writers, [entry for writer in sorted(writers) for entry in by_writer[writer]]) for writers in found]


def has_several_processes(source: str) -> bool:
    shape = source_named(source).request_span
    return shape is not None and shape.companions != "false"
