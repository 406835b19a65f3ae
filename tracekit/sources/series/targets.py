"""Sorts the samples in some files into each server's pages, in order."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from tracekit.formats.metric_pages import Metric, samples, time_in_name
from tracekit.formats.sniffing import SniffedFile
from tracekit.formats.sources import folder_names
from tracekit.formats.text_lines import text_lines
from tracekit.sources.series import METRIC_NAMES, PROCESS_START

_WORDS = re.compile(r"\d+|[^\W\d_]+")
# Names such as these are in order of time, though not of the alphabet.
_ORDER_WORDS = {"before": "", "start": "", "pre": "", "during": "m", "mid": "m", "after": "~", "end": "~", "post": "~"}

_Key = tuple[str, int | None, int]
"""A target, a time, and a page within a file."""


@dataclass
class Page:
    title: str
    """For messages."""
    words: list[str]
    """Of its file's name, less any time."""
    at_ns: int | None
    values: dict[Metric, float] = field(default_factory=dict)

    @property
    def process_start_s(self) -> float | None:
        return next((value for metric, value in self.values.items() if metric.name == PROCESS_START), None)


def pages_by_target(files: Sequence[SniffedFile], problems: list[str]) -> dict[str, list[Page]]:
    """A target is named by its `instance` label, or else by its pages' folder."""
    found, folders = defaultdict[tuple[str, bool], list[Page]](list), folder_names(file.path for file in files)
    jobs: dict[str, list[str]] = {}
    for file in sorted(files, key=lambda file: _in_natural_order(file.path.name)):
        for (label, *_), page in _pages_in(file, jobs, problems).items():
            found[label or folders[file.path], bool(label)].append(page)
    if twice := [f"{target} ({', '.join(own)})" for target, own in jobs.items() if len(own) > 1]:
        problems.append(f"Several jobs scrape one server, and only the first is read: {'; '.join(twice[:3])}.")
    targets: dict[str, list[Page]] = {}
    for (name, is_labelled), pages in found.items():
        if all(page.at_ns for page in pages):
            pages[:] = _merged(pages) if is_labelled else sorted(pages, key=lambda page: page.at_ns or 0)
        targets |= {name: pages} if is_labelled else dict(_servers(name, pages))
    return targets


def _pages_in(file: SniffedFile, jobs: dict[str, list[str]], problems: list[str]) -> dict[_Key, Page]:
    """`jobs` gathers, for each target, those that scrape it."""
    named_ns, rest = time_in_name(file.path.name)
    words, faults, pages = (
        _WORDS.findall(rest.partition(".")[0]),
        list[int](),
        dict[_Key, Page](),
    )
    targets: dict[Metric, str | None] = {}
    for metric, value, at_ns, number in samples(text_lines(file, problems), METRIC_NAMES.__contains__, faults.append):
        if metric not in targets:
            labels = dict(metric.labels)
            name, job = labels.get("instance") or labels.get("pod", ""), labels.get("job", "")
            own = jobs.setdefault(name, [])
            own += [job] * bool(name and job and job not in own)
            targets[metric] = None if job in own[1:] else name
        if (target := targets[metric]) is None:
            continue
        if (key := (target, at_ns, number)) not in pages:
            title = file.path.name + (f", page {len(pages) + 1}" if pages and not at_ns else "")
            pages[key] = Page(title, words, at_ns or (None if number else named_ns))
        pages[key].values[metric] = value
    if faults:
        more = f", nor {len(faults) - 1:,} more" if len(faults) > 1 else ""
        problems.append(f"Line {faults[0]:,} of {file.path.name} cannot be read as a sample{more}.")
    return pages


def _merged(pages: list[Page]) -> list[Page]:
    """Files of overlapping windows hold the same scrapes."""
    by_time: dict[int | None, Page] = {}
    for page in sorted(pages, key=lambda page: page.at_ns or 0):
        by_time.setdefault(page.at_ns, page).values.update(page.values)
    return list(by_time.values())


def _servers(folder: str, pages: list[Page]) -> Iterator[tuple[str, list[Page]]]:
    """Processes in one folder are one server that restarted, unless they took turns or their files are named apart."""
    starts_s = [page.process_start_s for page in pages]
    called = ["-".join(w for w in page.words if not w.isdecimal() and w.lower() not in _ORDER_WORDS) for page in pages]
    if len(set(called) - {""}) == len(pages) > 1 and (None in starts_s or len(set(starts_s)) == len(pages)):
        yield from (("-".join(page.words), [page]) for page in pages)
        return
    processes = defaultdict[float | None, list[Page]](list)
    for start_s, page in zip(starts_s, pages, strict=True):
        processes[start_s].append(page)
    names = [_shared_start(own) if len(own) > 1 else "" for own in processes.values()]
    are_named_apart = all(names) and len(set(names)) == len(names)
    take_turns = sum(a != b for a, b in pairwise(starts_s)) >= len(processes)
    if len(processes) == 1 or None in processes or not (are_named_apart or take_turns):
        yield folder, pages
        return
    for number, (name, own) in enumerate(zip(names, processes.values(), strict=True), 1):
        yield name if are_named_apart else f"{folder}#{number}", own


def _shared_start(pages: list[Page]) -> str:
    alike = takewhile(lambda words: len(set(words)) == 1, zip(*(page.words for page in pages), strict=False))
    return "-".join(words[0] for words in alike)


def _in_natural_order(file_name: str) -> list[tuple[int, str]]:
    """So that 2 comes before 10."""
    words = _WORDS.findall(file_name.lower())
    return [
        (len(word.lstrip("0")), word.lstrip("0")) if word.isdecimal() else (99, _ORDER_WORDS.get(word, word))
        for word in words
    ]
