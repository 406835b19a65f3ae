"""A search returns only so many traces, and does not say that there were more. So it is split until it is whole."""

import math
from collections.abc import Callable, Iterator, Mapping
from statistics import median_low
from typing import Generic, NamedTuple, TypeVar

from tracekit.transport.pull.window import Window

T = TypeVar("T")

# Nobody caps a search lower than this.
_FEWEST_CAPPED = 3
# Where time cannot be split any further, the limit is raised this many times over.
_LAST_RESORT = 50
# The share of the cap that the next part should hold, and the most by which it may be longer than the last.
_FILL, _MOST_GROWTH = 0.7, 4


class Found(NamedTuple, Generic[T]):
    traces: Mapping[str, T]
    """By id."""
    starts_ns: list[int]
    """Of the spans that matched, as far as they are known."""
    is_cut: bool = False
    """Whether the backend admits to having stopped early."""
    is_counted: bool = False
    """Whether it always does."""


class Searcher:
    """A server may have its own cap, below the limit asked for. So only a result smaller than another is whole."""

    def __init__(self, limit: int, resolution_ns: int) -> None:
        self.cut: list[Window] = []
        """Where there may be more than was found."""
        self._limit = limit
        self._resolution_ns = resolution_ns
        self._most = 0
        self._has_hidden_some = False
        """Whether a search that gave `_most` traces has turned out to leave one out."""

    def all_in(self, window: Window, search: Callable[[Window, int], Found[T]]) -> Iterator[tuple[str, T]]:
        """In parts, from its end backwards. A trace may come more than once."""
        unit_ns = self._resolution_ns
        since_ns, until_ns = window.since_ns // unit_ns * unit_ns, -(-window.until_ns // unit_ns) * unit_ns
        length_ns: float = until_ns - since_ns
        suspects: list[tuple[Window, set[str]]] = []
        while until_ns > since_ns:
            part = Window(max(until_ns - max(math.ceil(length_ns / unit_ns), 1) * unit_ns, since_ns), until_ns)
            length_ns = until_ns - part.since_ns
            suspects = [(wider, ids) for wider, ids in suspects if wider.since_ns < until_ns]
            found = search(part, self._limit)
            yield from found.traces.items()
            self._learn(found, [ids for wider, ids in suspects if wider.since_ns <= part.since_ns])
            if self._may_be_cut(found):
                suspects.append((part, set(found.traces)))
                if length_ns > unit_ns:
                    length_ns = _shorter_ns(part, found.starts_ns, unit_ns)
                    continue
                yield from self._insist(part, search, set(found.traces)).items()
            until_ns = part.since_ns
            length_ns *= min(_FILL * max(self._most, _FEWEST_CAPPED) / max(len(found.traces), 0.1), _MOST_GROWTH)

    def _may_be_cut(self, found: Found[T]) -> bool:
        return found.is_cut or (not found.is_counted and len(found.traces) >= max(self._most, _FEWEST_CAPPED))

    def _insist(self, part: Window, search: Callable[[Window, int], Found[T]], first_ids: set[str]) -> Mapping[str, T]:
        found = search(part, self._limit * _LAST_RESORT)
        self._learn(found, [first_ids])
        is_at_cap = self._has_hidden_some and len(found.traces) == self._most
        if found.is_cut or is_at_cap or len(found.traces) in (self._limit, self._limit * _LAST_RESORT):
            self.cut.append(part)
        return found.traces

    def _learn(self, found: Found[T], wider_results: list[set[str]]) -> None:
        if len(found.traces) > self._most:
            self._most, self._has_hidden_some = len(found.traces), False
        elif any(len(ids) == self._most and not ids.issuperset(found.traces) for ids in wider_results):
            self._has_hidden_some = True


def _shorter_ns(part: Window, starts_ns: list[int], unit_ns: int) -> float:
    """The length of its end that is worth trying next. A window may be mostly empty, so this goes by what was found."""
    length_ns = part.until_ns - part.since_ns
    ages_ns = [part.until_ns - at_ns for at_ns in starts_ns if part.since_ns <= at_ns <= part.until_ns]
    if not ages_ns:
        return length_ns / 2
    if min(ages_ns) > _MOST_GROWTH * (max(ages_ns) - min(ages_ns)):
        return min(ages_ns) - unit_ns
    return min(length_ns / 2, median_low(ages_ns))
