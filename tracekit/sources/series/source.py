"""What an engine declares of its /metrics and its log."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import nan

from tracekit.formats.log_lines import LogLine
from tracekit.model.series import Count, Gauge, Spread
from tracekit.sources.source import Engine

Labels = Mapping[str, str]
Values = dict[Gauge | Count, float]


@dataclass(frozen=True)
class Pick:
    """The sum of a metric over its labels."""

    name: str
    where: Labels = field(default_factory=dict)
    value: Callable[[Labels], float] | None = None
    """For a setting, which is in the labels."""
    plus: tuple[str, ...] = ()
    """Other metrics to add, if the page has them."""


@dataclass
class Reading:
    """What a log says at one moment. Its counts are those since the reading before."""

    at_s: float | None
    values: Values
    observed: dict[Spread, tuple[float, float]] = field(default_factory=dict)
    """One request's times: the least and the most that each can be."""
    length_s: float | None = None
    """The time that its counts cover, if that may be less."""
    part: str = ""
    """Which of a server's engines, if it has several. Settings hold for all."""


@dataclass(frozen=True, kw_only=True)
class LogFormat:
    sign: re.Pattern[str]
    """Found in every line that is worth reading."""
    read: Callable[[list[LogLine]], list[Reading]]
    """From one server's lines. Times before 2001 are taken to count from its start."""
    estimated: frozenset[Gauge | Count] = frozenset()
    least_period_s: float = 0
    """If readings usually come more often than this, they are several servers'."""


@dataclass(frozen=True, kw_only=True)
class SeriesSource:
    engine: Engine
    prefix: str
    """Of its metrics' names, by which a page is known to be this engine's."""
    metrics: Mapping[Gauge | Count, tuple[Pick, ...]]
    """The first that a page has is used. Names have underscores for colons."""
    histograms: Mapping[Spread, tuple[str, ...]] = field(default_factory=dict)
    rank_labels: tuple[str, ...] = ()
    """Samples that differ only in these are copies."""
    breakdown_label: str | None = None
    """A gauge with a value for it is part of one without."""
    part_label: str | None = None
    """Tells the engines of one server apart."""
    lists_zeros: bool = True
    """Otherwise a counter appears only once it has counted something."""
    counts_tokens_live: bool = False
    """Otherwise a request's tokens are counted when it ends."""
    waits_only_for_slots: bool = False
    log: LogFormat | None = None
    get_metrics: str = ""
    get_spans: str
    """These two say how to record more."""


def picks(*names: str) -> tuple[Pick, ...]:
    return tuple(map(Pick, names))


def number(text: str | None) -> float:
    """A setting as it is printed. NaN for `None` and the like."""
    text = (text or "").replace(",", "").lower()
    text = {"true": "1", "false": "0"}.get(text, text)
    return float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else nan


def find(pattern: str, text: str, otherwise: float = nan) -> float:
    found = re.search(pattern, text)
    return number(found[1]) if found else otherwise
