"""Prometheus's text format: one page, several joined, or many samples that each have their time."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_SAMPLE = re.compile(
    r'\s*(?P<key>(?P<name>[a-zA-Z_:][\w:]*)(?:\s*\{(?:[^"}]++|"(?:[^"\\]++|\\.)*+")*+\})?)'
    r"\s+(?P<value>\S+)(?:\s+(?P<time>\d[\d.e+]*))?(?:\s+#.*)?\s*"
)
_NAME = re.compile(r"\s*([\w:]*)")
_TIME = re.compile(
    r"(?<![\d.])(?P<epoch>[12]\d{9}(?:\d{3}){0,3}(?:\.\d+)?)(?!\d)"
    r"|(?<!\d)(?P<day>20\d\d-?\d\d-?\d\d)[T _-]?(?P<h>\d\d)[-:_.]?(?P<m>\d\d)[-:_.]?(?P<s>\d\d(?:\.\d+)?)"
    r"(?P<zone>Z|[-+]\d\d:?\d\d)?"
)


@dataclass(frozen=True, eq=False)
class Metric:
    """There is one of each, so that it is quick to look up."""

    name: str
    """With underscores for colons, as some collectors rewrite them."""
    labels: tuple[tuple[str, str], ...]


class Sample(NamedTuple):
    metric: Metric
    value: float
    at_ns: int | None
    page: int
    """Within its file."""


def plain_name(name: str) -> str:
    return name.replace(":", "_")


def samples(
    lines: Iterable[str], is_wanted: Callable[[str], bool], note_fault: Callable[[int], None]
) -> Iterator[Sample]:
    """A new page starts where a metric comes again, or at a line that is only a time, which is then the page's."""
    page, page_at_ns, on_page = 0, None, set[Metric]()
    stamped: dict[str, Metric] = {}
    for number, line in enumerate(lines, 1):
        # Hours of a fleet are millions of lines, nearly all with a name and labels that have come before.
        key, *rest = line.rsplit(" ", 2)
        if key in stamped:
            with suppress(ValueError, IndexError, OverflowError):
                yield Sample(stamped[key], float(rest[0]), _in_ns(rest[1]), page)
                continue
        name = _NAME.match(line)
        if not (name and is_wanted(plain_name(name[1]))):
            if (stamp := _TIME.fullmatch(line.strip("# \t\n"))) and (at_ns := _epoch_ns(stamp)):
                page, page_at_ns, on_page = page + 1, at_ns, set()
            continue
        try:
            if not (parts := _SAMPLE.fullmatch(line)):
                raise ValueError(line)
            metric, value = _metric(parts["key"]), float(parts["value"])
            at_ns = _in_ns(parts["time"]) if parts["time"] else None
        except (ValueError, IndexError, OverflowError):
            note_fault(number)
            continue
        if at_ns is None:
            if metric in on_page:
                page, page_at_ns, on_page = page + 1, None, set()
            on_page.add(metric)
        else:
            stamped[parts["key"]] = metric
        yield Sample(metric, value, at_ns or page_at_ns, page)


def time_in_name(file_name: str) -> tuple[int | None, str]:
    """The time, if there is one, and the name without it. One with no zone is in the local one."""
    found = _TIME.search(file_name)
    return (_epoch_ns(found), file_name.replace(found[0], "")) if found else (None, file_name)


def sample_key(name: str, labels: dict[str, str]) -> str:
    """What stands before a sample's value."""
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    pairs = ",".join(f'{label}="{text.translate(escapes)}"' for label, text in labels.items())
    return f"{name}{{{pairs}}}"


def labels_of(line: str) -> tuple[str, dict[str, str], str] | None:
    """A sample's name, labels and value."""
    with suppress(ValueError, IndexError):
        if parts := _SAMPLE.fullmatch(line):
            return parts["name"], dict(_metric(parts["key"]).labels), parts["value"]
    return None


_the_metric = cache(Metric)


@lru_cache(maxsize=2**17)
def _metric(key: str) -> Metric:
    """The parser is slow, and each name with its labels comes once a scrape."""
    sample = next(iter(text_string_to_metric_families(f"{key} 0\n"))).samples[0]
    return _the_metric(plain_name(sample.name), tuple(sorted(sample.labels.items())))


@lru_cache(maxsize=2**16)
def _in_ns(text: str) -> int:
    """Prometheus writes milliseconds, OpenMetrics seconds, and `date` what it is asked for."""
    time = float(text)
    at_ns = round(next((time * unit for unit in (1e9, 1e6, 1e3) if time * unit < 2**62), time) / 1000) * 1000
    if not 0 < at_ns < 2**63:
        raise ValueError(time)
    return at_ns


def _epoch_ns(found: re.Match[str]) -> int | None:
    with suppress(ValueError):
        if found["epoch"]:
            return _in_ns(found["epoch"])
        text = f"{found['day'].replace('-', '')}T{found['h']}{found['m']}{found['s']}{found['zone'] or ''}"
        return _in_ns(str(datetime.fromisoformat(text).timestamp()))
    return None
