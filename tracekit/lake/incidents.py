"""A lake's incidents, put together from its rollups."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tracekit.analysis.incident_search import IncidentSearch
from tracekit.analysis.selecting import holds_no_request
from tracekit.diagnosis.facts import Period
from tracekit.diagnosis.incidents import worst_first
from tracekit.diagnosis.targets import Targets
from tracekit.lake.catalog import Catalog, Entry
from tracekit.lake.examining import Question, examine, service_of
from tracekit.lake.layout import NEVER_NS
from tracekit.lake.rollup import QUANTILES, Examined, Piece
from tracekit.ledger.scope import Scope
from tracekit.present.clock import clock_time
from tracekit.present.numbers import count

_MOST_WARNINGS = 8
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


def search_rollups(
    catalog: Catalog, entries: list[Entry], selected: list[Entry], scope: Scope, targets: Targets
) -> IncidentSearch:
    """Of `selected`, among their peers in `entries`. Spans are read only where the rollups cannot answer."""
    wanted = {entry.partition: entry for entry in selected}

    def is_needed(entry: Entry) -> bool:
        kept = entry.examined
        return entry.partition in wanted and (kept is None or bool(scope.labels) or _may_miss(kept, targets))

    results = {one: _within(entry.examined, targets) for one, entry in wanted.items() if entry.examined}
    for fresh in examine(catalog, entries, is_needed, Question(targets, scope.labels)):
        results |= {one: examined for one, examined in fresh.items() if one in wanted}
    if not any(examined.requests for examined in results.values()):
        raise holds_no_request(scope, "`requests --by LABEL` lists a label's values")

    since_ns, until_ns = scope.since_ns or 0, scope.until_ns or NEVER_NS
    pieces = [piece for examined in results.values() for piece in examined.pieces]
    pieces = [one for one in pieces if one.hurt_until_ns >= since_ns and one.first_arrival_ns < until_ns]
    everyone = (*(entry.examined for entry in entries if entry.examined), *results.values())
    names = _names({instance: place for one in everyone for instance, place in one.places.items()})
    surveys = [entry.survey for entry in selected if entry.survey.requests]
    first_ns, last_ns = min(one.first_ns or 0 for one in surveys), max(one.last_ns or 0 for one in surveys)
    warnings = _warnings((max(one.window_ns, first_ns), text) for one, own in results.items() for text in own.warnings)
    if len(set(map(service_of, selected))) > 1:
        warnings.append("Each run was examined by itself, so no instance was compared with those of another run.")
    # The last two windows may still be filling.
    if stale := sum(not entry.is_kept for entry in selected if entry.partition.window_ns not in catalog.windows[-2:]):
        command = shlex.join(["tracekit", "ingest", catalog.lake.name, "--lake", catalog.lake.name])
        warnings.append(f"{count(stale, 'rollup')} had to be worked out. To keep them for next time: {command}")
    return IncidentSearch(
        found=worst_first(_incident(own, names) for own in _joined(pieces)),
        period=Period(max(first_ns, since_ns), min(last_ns, until_ns)),
        num_instances=len({instance for examined in results.values() for instance in examined.places}),
        warnings=warnings,
    )


def _may_miss(examined: Examined, targets: Targets) -> bool:
    return any((examined.highs_ms.get(name) or 0) > target_ms for name, target_ms in targets.given.items())


def _within(examined: Examined, targets: Targets) -> Examined:
    """For a partition that met the targets. A loss within a target goes unnoticed."""
    counted = {"anyway", *["ttft"] * (not targets.ttft_ms), *["stream"] * (not targets.stream_ns)}
    kept = [piece for piece in examined.pieces if not targets.given or counted.intersection(piece.shows_in)]
    return replace(examined, pieces=kept)


def _joined(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """One cause at one time is one incident, across windows as across instances."""
    own: list[Piece] = []
    until_ns = 0
    for piece in sorted(pieces, key=lambda one: (one.cause, one.hurt_since_ns)):
        if own and (piece.cause != own[0].cause or piece.hurt_since_ns > until_ns):
            yield own
            own, until_ns = [], 0
        own.append(piece)
        until_ns = max(until_ns, piece.hurt_until_ns)
    if own:
        yield own


def _incident(pieces: list[Piece], names: dict[str, str]) -> dict[str, Any]:
    costs_ns: Counter[str] = Counter()
    for piece in pieces:
        costs_ns.update(piece.costs_ns)
    instances = sorted(+costs_ns or costs_ns, key=lambda instance: (-costs_ns[instance], instance))
    return {
        "start_ns": min(piece.start_ns for piece in pieces),
        "end_ns": max(piece.end_ns for piece in pieces),
        "cause": pieces[0].cause,
        "instances": instances,
        "instance_names": [names.get(instance, instance) for instance in instances],
        "cost_ns": costs_ns.total(),
        "requests": sum(piece.requests for piece in pieces),
        "first_arrival_ns": min(piece.first_arrival_ns for piece in pieces),
        "missed": sum(piece.missed for piece in pieces),
        "unanswered": sum(piece.unanswered for piece in pieces),
        "ttft_ms": _percentiles((piece.ttft_ms, piece.requests) for piece in pieces),
        "tpot_ms": _percentiles((piece.tpot_ms, piece.requests) for piece in pieces),
    }


def _percentiles(sketches: Iterable[tuple[list[float] | None, int]]) -> dict[str, float] | None:
    """Exact if one task saw the whole incident. Otherwise those of the mixture, by interpolation."""
    weights: Counter[tuple[float, ...]] = Counter()
    for sketch, requests in sketches:
        if sketch:
            weights[tuple(sketch)] += requests
    if len(weights) <= 1:
        return next(({name: one[QUANTILES.index(q)] for name, q in _PERCENTILES.items()} for one in weights), None)
    points_ms = np.unique(np.array(list(weights)))
    points_ms = points_ms[np.linspace(0, len(points_ms) - 1, min(len(points_ms), 2000)).astype(int)]
    shares = sum(n * np.interp(points_ms, one, QUANTILES) for one, n in weights.items()) / weights.total()
    return {name: float(np.interp(q, shares, points_ms)) for name, q in _PERCENTILES.items()}


def _names(places: dict[str, str | None]) -> dict[str, str]:
    """As in model/labels.sql, but unique in the whole lake."""
    sharing = Counter(places.values())
    return {
        instance: place if sharing[place] == 1 else f"{place}/{instance}" for instance, place in places.items() if place
    }


def _warnings(dated: Iterable[tuple[int, str]]) -> list[str]:
    """Each task had its own."""
    first_ns: dict[str, int] = {}
    for window_ns, text in sorted(dated):
        first_ns.setdefault(text, window_ns)
    shown = [f"Around {clock_time(at_ns)}: {text}" for text, at_ns in list(first_ns.items())[:_MOST_WARNINGS]]
    return shown + [f"And {len(first_ns) - len(shown):,} more, from later windows."] * (len(first_ns) > len(shown))
