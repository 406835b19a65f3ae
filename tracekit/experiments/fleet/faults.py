"""What can be planted in the fleet, what a diagnosis should then say, and the load that is sent."""

import random
from dataclasses import dataclass

from tracekit.experiments.tenants import with_tenants
from tracekit.formats.workloads.request import Request, Workload

REPLICAS = ("replica-1", "replica-2", "replica-3")
MAX_SEQS = 8
OPENING_TOKENS = 128

_NUM_TENANTS = 6
_NUM_CONVERSATIONS = 48
_NUM_TURNS = 4
_CONVERSATION_GAP_STEPS = 70
_TURN_GAP_STEPS = (200, 350)
_BURST_REQUESTS = 4 * MAX_SEQS * len(REPLICAS)


@dataclass(frozen=True, kw_only=True)
class Fault:
    name: str
    description: str
    cause: str | None
    """What the first finding should be."""
    slow_replica: str | None = None
    is_sticky: bool = True
    noisy_tenant: str | None = None


FAULTS = {
    fault.name: fault
    for fault in (
        Fault(
            name="slow_instance",
            description=f"every step on {REPLICAS[1]} takes twice as long",
            cause="slow_instance",
            slow_replica=REPLICAS[1],
        ),
        Fault(
            name="round_robin",
            description="the router scatters the turns of each conversation over the replicas",
            cause="prefix_cache_miss",
            is_sticky=False,
        ),
        Fault(
            name="noisy_tenant",
            description=f"halfway through, tenant-{_NUM_TENANTS + 1} sends {_BURST_REQUESTS} requests at once",
            cause="queueing",
            noisy_tenant=f"tenant-{_NUM_TENANTS + 1}",
        ),
        Fault(name="none", description="nothing", cause=None),
    )
}


def fleet_workload(fault: Fault, step_ns: float, seed: int) -> Workload:
    """The same conversations whatever the fault, at a pace that leaves a healthy replica idle half of the time."""
    rng = random.Random(seed)
    turns = [turn for index in range(_NUM_CONVERSATIONS) for turn in _conversation(index, step_ns, rng)]
    workload = with_tenants(turns, _NUM_TENANTS)
    if fault.noisy_tenant:
        workload += _burst(fault.noisy_tenant, max(turn.arrival_ns for turn in turns) // 2, rng)
    return sorted(workload, key=lambda request: request.arrival_ns)


def _conversation(index: int, step_ns: float, rng: random.Random) -> Workload:
    at_steps = (index + rng.random()) * _CONVERSATION_GAP_STEPS
    input_tokens = round(OPENING_TOKENS * rng.uniform(0.8, 1.2))
    turns = []
    for turn in range(_NUM_TURNS):
        request = Request(
            request_id=f"chat-{index + 1}-turn-{turn + 1}",
            conversation_id=f"chat-{index + 1}",
            arrival_ns=round(at_steps * step_ns),
            input_tokens=input_tokens,
            output_tokens=rng.randint(14, 26),
        )
        turns.append(request)
        at_steps += rng.uniform(*_TURN_GAP_STEPS)
        input_tokens += request.output_tokens + rng.randint(4, 12)
    return turns


def _burst(user: str, at_ns: int, rng: random.Random) -> Workload:
    """Short prompts and long answers, so that it is slots that run out."""
    return [
        Request(
            request_id=f"batch-{index + 1}",
            user=user,
            arrival_ns=at_ns,
            input_tokens=rng.randint(8, 16),
            output_tokens=rng.randint(50, 70),
        )
        for index in range(_BURST_REQUESTS)
    ]
