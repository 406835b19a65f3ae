"""Goodput in DistServe's sense: the highest rate per device at which nine requests in ten meet every target."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tracekit.diagnosis.targets import Targets
from tracekit.prediction.incident import Incident
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.settings import Changes

ATTAINMENT = 0.9
_MOST_DOUBLINGS, _BISECTIONS = 6, 4
MOST_MULTIPLE = 2**_MOST_DOUBLINGS


class Goodput(NamedTuple):
    requests_per_s_per_device: float
    """0 if even a 64th of the recorded rate misses."""
    is_at_least: bool
    """Whether the search ended at a rate that passed, because it goes no higher."""


def sustains(outcome: Outcome, targets: Targets, share: float = ATTAINMENT) -> bool:
    """Of a load that is kept up."""
    return outcome.attainment(targets) >= share and outcome.keeps_up


def predicted_goodput(incident: Incident, settings: Mapping[str, Any], targets: Targets) -> Goodput | None:
    """None if all requests came at once, so that there is no rate to scale."""
    if incident.requests_per_s is None:
        return None

    def passes(rate: float) -> bool:
        return sustains(Outcome(incident, Changes({**settings, "rate": rate}), is_kept_up=True), targets)

    rate = highest_passing(passes)
    devices = incident.devices_under(Changes(settings))
    return Goodput(incident.requests_per_s * rate / devices, rate == MOST_MULTIPLE)


def highest_passing(passes: Callable[[float], bool]) -> float:
    """To within 5%, between a 64th and 64; or 0."""
    direction, edge = 1 if passes(1) else -1, 0
    while abs(edge) < _MOST_DOUBLINGS and passes(2.0 ** (edge + direction)) == (direction == 1):
        edge += direction
    if abs(edge) == _MOST_DOUBLINGS:
        return 2.0**edge if direction == 1 else 0.0
    passing = float(min(edge, edge + direction))
    for halving in range(1, _BISECTIONS + 1):
        passing += 2.0**-halving * passes(2 ** (passing + 2.0**-halving))
    return float(2**passing)
