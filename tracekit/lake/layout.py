"""Lake format 1: what each file is called. A name says enough that a listing alone can plan the work.

lake.json
spans/window=20260921T1405Z/run=prod/instance=r3/<first second>-<last second>-<spans>-<content>.parquet
problems/<source file>.json
cache/<kind and version>/<the same three folders>/<fingerprint of the parts>.<ending>
"""

import hashlib
import re
import time
from calendar import timegm
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

LAKE_FORMAT = 1
MARKER, SPANS, PROBLEMS, CACHE, DRAFTS = "lake.json", "spans", "problems", "cache", ".drafts"

SECOND_NS = 10**9
WINDOW_NS = 300 * SECOND_NS
NEVER_NS = 2**63 - 1

_STAMP = "window=%Y%m%dT%H%MZ"
_WINDOW = r"window=\d{8}T\d{4}Z"
_PART = re.compile(rf"{SPANS}/({_WINDOW})/(run=[^/]*/instance=[^/]*)/(\d+)-(\d+)-(\d+)-[0-9a-f]+\.parquet")
_LONGEST_VALUE = 100


class Part(NamedTuple):
    """One file of spans. It never changes, but it may be merged into another."""

    path: str
    window_ns: int
    writer: str
    """The two folders that name its run and instance."""
    first_ns: int
    last_ns: int
    """No span of it starts before `first_ns`, or ends after this."""
    spans: int

    def overlaps(self, since_ns: int, until_ns: int) -> bool:
        return self.last_ns >= since_ns and self.first_ns < until_ns

    def spans_in(self, since_ns: int, until_ns: int) -> float:
        """If they start at an even rate."""
        end_ns = max(min(self.last_ns, self.window_ns + WINDOW_NS), self.first_ns + 1)
        return self.spans * max(min(end_ns, until_ns) - max(self.first_ns, since_ns), 0) / (end_ns - self.first_ns)


class Partition(NamedTuple):
    """The spans that one instance began in one window."""

    window_ns: int
    writer: str
    parts: tuple[Part, ...]

    @property
    def end_ns(self) -> int:
        return min(self.window_ns + WINDOW_NS, NEVER_NS)

    @property
    def folders(self) -> str:
        return f"{window_folder(self.window_ns)}/{self.writer}"

    @property
    def spans(self) -> int:
        """Until its parts are merged, a span may count twice."""
        return sum(part.spans for part in self.parts)

    @property
    def fingerprint(self) -> str:
        return short_hash(" ".join(part.path for part in self.parts))

    def cached(self, kind: str, ending: str) -> str:
        """The path of something derived from exactly these parts."""
        return f"{CACHE}/{kind}/{self.folders}/{self.fingerprint}.{ending}"

    def overlaps(self, since_ns: int, until_ns: int) -> bool:
        return any(part.overlaps(since_ns, until_ns) for part in self.parts)


def window_of(at_ns: int) -> int:
    return at_ns // WINDOW_NS * WINDOW_NS


def window_folder(window_ns: int) -> str:
    return time.strftime(_STAMP, time.gmtime(window_ns // SECOND_NS))


def parse_window(folder: str) -> int | None:
    return timegm(time.strptime(folder, _STAMP)) * SECOND_NS if re.fullmatch(_WINDOW, folder) else None


def writer_folders(run: str | None, instance: str) -> str:
    return f"run={_escaped(run or '')}/instance={_escaped(instance)}"


def part_path(window_ns: int, writer: str, first_ns: int, last_ns: int, spans: int, content_hash: int) -> str:
    """The same spans get the same name, so writing them again changes nothing."""
    name = f"{first_ns // SECOND_NS}-{-(-last_ns // SECOND_NS)}-{spans}-{content_hash:016x}.parquet"
    return f"{SPANS}/{window_folder(window_ns)}/{writer}/{name}"


def parse_part(path: str) -> Part | None:
    if not (found := _PART.fullmatch(path)) or (window_ns := parse_window(found[1])) is None:
        return None
    first_ns, last_ns = (min(int(found[group]) * SECOND_NS, NEVER_NS) for group in (3, 4))
    return Part(path, window_ns, found[2], first_ns, last_ns, int(found[5]))


def partitions_of(parts: Iterable[Part]) -> list[Partition]:
    """In order of time."""
    grouped = defaultdict(list)
    for part in sorted(parts):
        grouped[part.window_ns, part.writer].append(part)
    return [Partition(*place, tuple(own)) for place, own in grouped.items()]


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _escaped(value: str) -> str:
    """As Hive and DuckDB unescape it."""
    escaped = quote(value, safe="", errors="replace")
    return (
        escaped if len(escaped) <= _LONGEST_VALUE else f"{re.sub(r'[^A-Za-z0-9]', '', value)[:40]}~{short_hash(value)}"
    )
