"""Goodput in DistServe's sense: the highest rate per device at which nine requests in ten meet every target."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tracekit.diagnosis.targets import Targets
from tracekit.prediction.whatif import Predictor, figure

ATTAINMENT = 0.9
# A short burst passes at rates that no engine could keep up, so the load is repeated to last this many lifetimes.
_LIFETIMES, _MIN_REQUESTS, _MAX_REQUESTS = 8, 40, 2000
_MOST_DOUBLINGS, _BISECTIONS = 6, 4


class Goodput(NamedTuple):
    requests_per_s_per_device: float
    """0 if even a 64th of the recorded rate misses."""
    is_at_least: bool
    """Whether 64 times the recorded rate still passed."""


def predicted_goodput(predictor: Predictor, settings: Mapping[str, Any], targets: Targets) -> Goodput | None:
    """None if all requests came at once, so that there is no rate to scale."""
    if (recorded_rate := predictor.incident.requests_per_s) is None:
        return None
    lifetime_s = max(figure(predictor.unchanged.metrics, "e2e_p50_ms") or 0, targets.ttft_ms or 0) / 1e3
    devices = 1

    def passes(doublings: float) -> bool:
        nonlocal devices
        num_requests = min(max(_LIFETIMES * lifetime_s * recorded_rate * 2**doublings, _MIN_REQUESTS), _MAX_REQUESTS)
        repeat = math.ceil(num_requests / len(predictor.incident.requests))
        outcome = predictor.replay({"repeat": repeat, **settings, "rate": 2.0**doublings})
        devices = outcome.devices
        return outcome.attainment(targets) >= ATTAINMENT

    direction, edge = 1 if passes(0) else -1, 0
    while passes(edge + direction) == (direction == 1):
        edge += direction
        if abs(edge) == _MOST_DOUBLINGS:
            return Goodput(recorded_rate * 2**edge / devices, True) if edge > 0 else Goodput(0.0, False)
    passing = float(min(edge, edge + direction))
    for halving in range(1, _BISECTIONS + 1):
        passing += 2.0**-halving * passes(passing + 2.0**-halving)
    return Goodput(recorded_rate * 2**passing / devices, False)
