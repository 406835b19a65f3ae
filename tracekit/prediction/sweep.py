"""Many settings of one load: each one's latencies, those on the frontier, the best within targets, and goodput."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.prediction.goodput import ATTAINMENT, predicted_goodput, sustains
from tracekit.prediction.headlines import figure
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.settings import Changes, spelled
from tracekit.prediction.whatif import Predictor
from tracekit.store.progress import working

_MAX_POINTS = 400


@dataclass(frozen=True, kw_only=True)
class Point:
    settings: dict[str, Any]
    metrics: dict[str, Any]
    devices: int
    requests_per_s: float | None
    """On offer."""
    attainment: float | None
    """The share of requests within every target, if any was given."""
    is_sustained: bool | None = None
    """Whether 90% would stay within them if the load went on. None without targets, or for a real run."""
    is_on_frontier: bool = False
    """Whether it refused nothing, and no other point at its rate has both a lower p99 TTFT and a lower p99 ITL."""


@dataclass(frozen=True, kw_only=True)
class Sweep:
    predicted: bool
    points: list[Point]
    targets_ms: dict[str, float]
    best: dict[str, Any] | None
    """The settings that sustain the targets and serve most per device, and of those, have the lowest p99 TTFT."""
    goodput: list[dict[str, Any]]
    """For each choice of settings but the rate: `settings`, `requests_per_s_per_device` and `is_at_least`."""
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def grid(vary: Mapping[str, Iterable[Any]], fixed: Mapping[str, Any]) -> list[dict[str, Any]]:
    choices = {name: list(values) for name, values in vary.items()}
    if not choices or not all(choices.values()):
        raise TracekitError("a sweep needs at least one setting to vary, with at least one value")
    if both := choices.keys() & fixed.keys():
        raise TracekitError(f"{min(both)} is both varied and set")
    if (number := math.prod(map(len, choices.values()))) > _MAX_POINTS:
        raise TracekitError(f"that is {number:,} combinations, and a sweep takes at most {_MAX_POINTS}")
    combinations = [
        {**fixed, **dict(zip(choices, values, strict=True))} for values in itertools.product(*choices.values())
    ]
    return [dict(Changes(settings).given) for settings in combinations]


@working("Searching for the highest rate within target")
def predicted_sweep(predictor: Predictor, combinations: Sequence[dict[str, Any]], targets: Targets) -> Sweep:
    points, warnings, recorded_rate = [], list(predictor.doubts), predictor.incident.requests_per_s
    warned: defaultdict[str, list[str]] = defaultdict(list)
    for number, settings in enumerate(combinations, 1):
        with working(f"Replaying setting {number} of {len(combinations)}"):
            outcome, is_sustained = predictor.replay(settings), None
            if targets.given and recorded_rate:
                is_sustained = sustains(Outcome(predictor.incident, Changes(settings), is_kept_up=True), targets)
        for warning in outcome.warnings:
            warned[warning].append(spelled(settings))
        points.append(
            Point(
                settings=settings,
                metrics=outcome.metrics,
                devices=outcome.devices,
                requests_per_s=recorded_rate and recorded_rate * Changes(settings).rate,
                attainment=outcome.attainment(targets) if targets.given else None,
                is_sustained=is_sustained,
            )
        )
    warnings += [text if len(at) == len(points) else f"With {'; '.join(at)}: {text}" for text, at in warned.items()]
    goodput = [
        {"settings": settings, **found._asdict()}
        for settings, _ in _by_configuration(points)
        if targets.given and (found := predicted_goodput(predictor.incident, settings, targets))
    ]
    return replace(sweep_of(points, targets, list(dict.fromkeys(warnings))), goodput=goodput)


def sweep_of(points: list[Point], targets: Targets, warnings: list[str]) -> Sweep:
    """Goodput is read off the rates that were run."""
    points = [replace(point, is_on_frontier=_is_on_frontier(point, points)) for point in points]
    within = [point for point in points if (point.attainment or 0) >= ATTAINMENT and point.is_sustained is not False]
    best = min(within, key=lambda p: (-round(_per_device(p), 2), p.devices, _tails(p)), default=None)
    goodput = []
    for settings, own in _by_configuration(points):
        by_rate = sorted(own, key=_per_device)
        passing = list(itertools.takewhile(lambda point: point in within, by_rate))
        if targets.given and len(own) > 1:
            rate = _per_device(passing[-1]) if passing else 0.0
            goodput.append({"settings": settings, "requests_per_s_per_device": rate, "is_at_least": passing == by_rate})
    is_predicted = any(point.metrics["predicted"] for point in points)
    if goodput and not is_predicted:
        warnings = [*warnings, "Goodput is the highest rate that passed, and may lie anywhere up to the next."]
    return Sweep(
        predicted=is_predicted,
        points=points,
        targets_ms=targets.given,
        best=best.settings if best else None,
        goodput=goodput,
        warnings=warnings,
    )


def verdict(sweep: Sweep) -> str:
    basis = "Predicted, not measured." if sweep.predicted else "Measured."
    if not sweep.targets_ms:
        return f"{basis} To pick among these, give targets."
    if sweep.best is None and any((point.attainment or 0) >= ATTAINMENT for point in sweep.points):
        return (
            f"{basis} Some of these meet the targets for as long as the recording, but none would if the load went on."
        )
    if sweep.best is None:
        return f"{basis} With none of these do {ATTAINMENT:.0%} of requests meet the targets."
    return f"{basis} The best that keeps {ATTAINMENT:.0%} of requests within target: {spelled(sweep.best) or 'this'}."


def goodput_rows(sweep: Sweep) -> list[tuple[str, str]]:
    return [
        (
            spelled(g["settings"]) or "as recorded",
            f"{'at least ' * g['is_at_least']}{g['requests_per_s_per_device']:.3g}",
        )
        for g in sweep.goodput
    ]


def configuration(point: Point) -> dict[str, Any]:
    return {name: setting for name, setting in point.settings.items() if name not in ("rate", "requests_per_s")}


def _by_configuration(points: list[Point]) -> list[tuple[dict[str, Any], list[Point]]]:
    groups: dict[str, list[Point]] = {}
    for point in points:
        groups.setdefault(spelled(configuration(point)), []).append(point)
    return [(configuration(own[0]), own) for own in groups.values()]


def _per_device(point: Point) -> float:
    return (point.requests_per_s or 0) / point.devices


def _tails(point: Point) -> tuple[float, float]:
    return figure(point.metrics, "ttft_p99_ms") or math.inf, figure(point.metrics, "itl_p99_ms") or 0


def _is_on_frontier(point: Point, points: list[Point]) -> bool:
    def beats(other: Point) -> bool:
        is_alike = math.isclose(_per_device(other), _per_device(point), rel_tol=0.02)
        is_no_worse = all(theirs <= ours for theirs, ours in zip(_tails(other), _tails(point), strict=True))
        return is_alike and is_no_worse and _tails(other) != _tails(point) and not refused(other)

    return not refused(point) and not any(map(beats, points))


def refused(point: Point) -> int:
    return int(point.metrics["statuses"].get("refused", 0))
