"""What a replay takes from a trace: each engine's settings, step costs, pauses and requests."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from instrumented_engine.scheduling.limits import Limits
from tracekit.formats.workloads.request import Request
from tracekit.model.closed_loop import ClosedLoop
from tracekit.prediction.drafting import Drafts
from tracekit.prediction.settings import Changes
from tracekit.prediction.step_times import StepTimes


class Recorded(NamedTuple):
    request: Request
    frontend_ns: int
    delivery_ns: int
    outside_ns: int
    """How much later than the engine its client saw the first token."""
    cached_tokens: int
    own_part: str
    """The name that its answer has in a later prompt."""
    is_scored: bool
    """False for a request outside the selection, which is replayed only for the load that it adds."""
    remote_tokens: int = 0
    """What a KV connector supplied."""
    held_ns: int = 0
    """How long it waited for its grammar or its remote KV, which no setting changes."""
    drafts: Drafts = ()


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """One engine, or a prefill worker and its decode worker. Times count from the first arrival of the incident."""

    instance: str
    limits: list[Limits]
    facts: dict[str, Any]
    """The model and the device, as resource attributes."""
    step_times: StepTimes
    gap_ns: int
    pauses: list[tuple[int, int, Any]]
    link_gbit_per_s: float | None
    requests: list[Recorded]
    admits_by_chunk: bool
    """Whether it started a prompt that the free blocks could not have held."""
    plans_ahead: bool = False
    """Whether it scheduled each step while the one before ran."""
    closed_loop: ClosedLoop | None
    most_shared_tokens: int | None
    """The longest prefix that two of its requests share. None if the trace does not say who shares with whom."""

    @cached_property
    def speculates(self) -> bool:
        return any(one.drafts for one in self.requests)


@dataclass(frozen=True, kw_only=True)
class Incident:
    run: str
    origin_ns: int
    idle_ns: int
    """Left out of its rate, since no request was open."""
    deployments: list[Deployment]
    service_ns: float
    """How long a typical request took once it had started."""
    long_service_ns: float
    """The same for all but one in a hundred."""
    inferred: dict[str, Any]
    """The settings that the trace does not record, as they were inferred."""
    has_steps: bool
    warnings: list[str]

    @cached_property
    def requests(self) -> list[Request]:
        """Those that are scored."""
        found = (one.request for deployment in self.deployments for one in deployment.requests if one.is_scored)
        return sorted(found, key=lambda request: request.arrival_ns)

    @property
    def knows_sharing(self) -> bool:
        return any(deployment.most_shared_tokens is not None for deployment in self.deployments)

    @cached_property
    def period_ns(self) -> int:
        """From the first arrival to where the next would have come."""
        return self._arrivals_ns * len(self.requests) // max(len(self.requests) - 1, 1)

    @property
    def requests_per_s(self) -> float | None:
        """None if all came at once."""
        busy_ns = self._arrivals_ns - self.idle_ns
        return (len(self.requests) - 1) * 1e9 / busy_ns if busy_ns > 0 else None

    def with_hits_held(self) -> Self:
        return replace(self, deployments=[replace(one, most_shared_tokens=None) for one in self.deployments])

    def devices_under(self, changes: Changes) -> int:
        return changes.replicas * sum(len(changes.applied_to(deployment.limits)) for deployment in self.deployments)

    @property
    def _arrivals_ns(self) -> int:
        return self.requests[-1].arrival_ns - self.requests[0].arrival_ns
