"""What each replica is sent in a replay: the recorded load at some rate, or that load kept up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from instrumented_engine.records import Pause
from tracekit.errors import TracekitError
from tracekit.formats.workloads.request import Part
from tracekit.prediction.incident import Deployment, Incident, Recorded
from tracekit.prediction.settings import Changes

_MAX_TOKENS = 2 * 10**8
# A short burst passes at rates that no engine could keep up, so a cycle lasts this many times a request's service.
_SERVICES_A_CYCLE, _LONG_SERVICES_A_CYCLE, _MIN_REQUESTS_A_CYCLE = 8, 4, 40
_MOST_REQUESTS_A_CYCLE = 4000
_MOST_REPLICAS_RUN = 4


@dataclass(frozen=True, kw_only=True)
class Load:
    """For one replica. Times count from the incident's origin."""

    deployment: Deployment
    requests: list[Recorded]
    pauses: list[Pause]
    clients: int | None
    """In a closed loop, only so many requests come at their times. Each of the others follows an end."""
    rate: float
    since_ns: int
    lap_ns: int
    laps: int
    may_share: bool = True
    """False if the requests are a sample, so that their cache hits cannot be worked out again."""
    cycle_ns: int | None = None
    """If the load is kept up, the second such stretch repeats the first."""

    def recorded_ns(self, elapsed_ns: int) -> float:
        """Where a moment lies in the recording."""
        at_ns = elapsed_ns * self.rate + self.since_ns
        return at_ns - min((at_ns - self.since_ns) // max(self.lap_ns, 1), self.laps - 1) * self.lap_ns


def as_asked(incident: Incident, changes: Changes) -> list[Load]:
    """Replicas take requests in turn. Requests outside the selection come along only if there is one lap."""
    tokens = sum((request.input_tokens or 0) + request.output_tokens for request in incident.requests)
    if tokens * changes.repeat > _MAX_TOKENS:
        raise TracekitError(f"a replay holds at most {_MAX_TOKENS:,} tokens; select a window with --since and --until")
    loads, laps = [], changes.repeat
    for deployment in incident.deployments:
        own = deployment.requests if laps == 1 else [one for one in deployment.requests if one.is_scored]
        since_ns = 0 if laps == 1 else incident.requests[0].arrival_ns
        blank = _blank(incident, deployment, changes, since_ns, laps)
        paced = [_paced(blank, one, lap) for lap in range(laps) for one in own]
        for turn in range(changes.replicas):
            loads.append(_filled(blank, changes, turn, paced[turn :: changes.replicas]))
    return loads


def kept_up(incident: Incident, changes: Changes, times_longer: int = 1) -> list[Load]:
    """Two cycles of the load, of which the middle is scored. A few replicas stand for all."""
    loads, least_ns = (
        [],
        max(_SERVICES_A_CYCLE * incident.service_ns, _LONG_SERVICES_A_CYCLE * incident.long_service_ns),
    )
    for deployment in incident.deployments:
        own, replicas = [one for one in deployment.requests if one.is_scored], changes.replicas
        # A turn is skipped at each lap's end if need be, so that in time every replica meets every request.
        turns = next(number for number in range(len(own), len(own) + replicas + 1) if math.gcd(number, replicas) == 1)
        lap_ns, each_lap = max(incident.period_ns / changes.rate, 1), len(own) / replicas
        laps = max(least_ns / lap_ns, _MIN_REQUESTS_A_CYCLE / each_lap)
        if loop := deployment.closed_loop:
            laps = _SERVICES_A_CYCLE * loop.clients * changes.rate / len(own)
        laps = math.ceil(min(times_longer * max(laps, 1), _MOST_REQUESTS_A_CYCLE / each_lap))
        blank = _blank(incident, deployment, changes, incident.requests[0].arrival_ns, 2 * laps)
        blank = replace(blank, may_share=replicas == 1, cycle_ns=round(laps * lap_ns))
        for turn in range(min(replicas, _MOST_REPLICAS_RUN, math.ceil(replicas / laps))):
            places = (divmod(number, turns) for number in range(turn, laps * turns, replicas))
            cycle = [(lap, own[index]) for lap, index in places if index < len(own)]
            both = [_paced(blank, one, lap + later) for later in (0, laps) for lap, one in cycle]
            middle = range(len(cycle) // 2, len(cycle) // 2 + len(cycle))
            scored = (one._replace(is_scored=number in middle) for number, one in enumerate(both))
            loads.append(_filled(blank, changes, turn, scored))
    return loads


def _blank(incident: Incident, deployment: Deployment, changes: Changes, since_ns: int, laps: int) -> Load:
    return Load(
        deployment=deployment,
        requests=[],
        pauses=[],
        clients=None,
        rate=changes.rate,
        since_ns=since_ns,
        lap_ns=incident.period_ns,
        laps=laps,
    )


def _filled(blank: Load, changes: Changes, turn: int, requests: Iterable[Recorded]) -> Load:
    # More replicas under more load each pause about as often as the one did.
    every = max(round(min(changes.rate, changes.replicas)), 1)
    recorded = [pause for pause in blank.deployment.pauses if pause[0] >= blank.since_ns]
    pauses = []
    for number in range(turn % every, blank.laps * len(recorded), every):
        lap, index = divmod(number, len(recorded))
        at_ns, length_ns, reason = recorded[index]
        pauses.append(Pause(start_ns := _moved_ns(blank, at_ns, lap), start_ns + length_ns, reason))
    clients = None
    if loop := blank.deployment.closed_loop:
        clients = max(len(range(turn, round(loop.clients * changes.rate), changes.replicas)), 1)
    return replace(blank, requests=list(requests), pauses=sorted(pauses), clients=clients)


def _paced(load: Load, recorded: Recorded, lap: int) -> Recorded:
    """No lap shares a prefix with another."""
    if load.rate == 1 and not lap and not load.since_ns:
        return recorded
    suffix = f"/{lap}" if lap else ""
    request = replace(
        recorded.request,
        request_id=f"{recorded.request.request_id}{suffix}",
        arrival_ns=_moved_ns(load, recorded.request.arrival_ns, lap),
        parts=tuple(Part(part.name + suffix, part.tokens) for part in recorded.request.parts),
    )
    return recorded._replace(request=request, own_part=recorded.own_part + suffix)


def _moved_ns(load: Load, at_ns: int, lap: int) -> int:
    return round((at_ns - load.since_ns + lap * load.lap_ns) / load.rate)
