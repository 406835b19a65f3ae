"""Goodput in DistServe's sense: the highest rate per device at which nine requests in ten meet every target."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tracekit.diagnosis.targets import Targets
from tracekit.prediction.headlines import figure
from tracekit.prediction.whatif import Predictor

ATTAINMENT = 0.9
# A short burst passes at rates that no engine could keep up, so the load is repeated to last this many lifetimes.
_LIFETIMES, _MIN_REQUESTS = 8, 40
_MOST_DOUBLINGS, _BISECTIONS = 6, 4


class Goodput(NamedTuple):
    requests_per_s_per_device: float
    """0 if even a 64th of the recorded rate misses."""
    is_at_least: bool
    """Whether the search ended at a rate that passed, because a higher one would take too long to replay."""


def predicted_goodput(
    predictor: Predictor, settings: Mapping[str, Any], targets: Targets, max_output_tokens: int = 1_000_000
) -> Goodput | None:
    """None if all requests came at once, so that there is no rate to scale."""
    requests, recorded_rate = predictor.incident.requests, predictor.incident.requests_per_s
    if recorded_rate is None:
        return None
    lifetime_s = max(figure(predictor.unchanged.metrics, "e2e_p50_ms") or 0, targets.ttft_ms or 0) / 1e3
    most_laps = max(max_output_tokens // sum(request.output_tokens for request in requests), 1)
    devices = 1

    def laps(doublings: float) -> int:
        needed = max(_LIFETIMES * lifetime_s * recorded_rate * 2**doublings, _MIN_REQUESTS)
        return int(settings.get("repeat", math.ceil(needed / len(requests))))

    def passes(doublings: float) -> bool:
        nonlocal devices
        outcome = predictor.replay_once({**settings, "repeat": min(laps(doublings), most_laps), "rate": 2.0**doublings})
        devices = outcome.devices
        return outcome.attainment(targets) >= ATTAINMENT

    direction, edge = 1 if passes(0) else -1, 0
    while passes(edge + direction) == (direction == 1):
        if direction == 1 and (edge == _MOST_DOUBLINGS or laps(edge + 1) > most_laps):
            return Goodput(recorded_rate * 2**edge / devices, True)
        if (edge := edge + direction) == -_MOST_DOUBLINGS:
            return Goodput(0.0, False)
    passing = float(min(edge, edge + direction))
    for halving in range(1, _BISECTIONS + 1):
        passing += 2.0**-halving * passes(passing + 2.0**-halving)
    return Goodput(recorded_rate * 2**passing / devices, False)
