"""How far off a prediction may be, and whether it is clear which way a figure moves."""

from collections.abc import Mapping, Sequence
from typing import Any

from tracekit.prediction.headlines import HEADLINES, figure

Metrics = Mapping[str, Any]

# A tail rests on a few requests, so two real runs with the same settings differ by about this much.
_TAIL_LUCK, _LEAST_LUCK = 0.05, 0.01


def likely_ranges(
    measured: Metrics, unchanged: Metrics, predicted: Metrics, leaning: Sequence[Metrics]
) -> dict[str, dict[str, Any]]:
    """`leaning` has the replays with faster and slower steps. The unchanged replay's miss may recur, or may not."""
    ranges = {}
    for name in HEADLINES:
        if not (figures := [found for metrics in (predicted, *leaning) if (found := figure(metrics, name))]):
            continue
        before, replayed = figure(measured, name), figure(unchanged, name)
        correction, luck = (
            before / replayed if before and replayed else 1,
            1 + (_TAIL_LUCK if "p99" in name else _LEAST_LUCK),
        )
        low, high = min(figures) * min(correction, 1) / luck, max(figures) * max(correction, 1) * luck
        ranges[name] = {"low": low, "high": high, "direction": direction(name, before or replayed, low, high)}
    return ranges


def direction(name: str, before: float | None, low: float, high: float) -> str:
    if before is None or low <= before <= high:
        return "unclear"
    return "worse" if (low > before) == name.endswith("_ms") else "better"
