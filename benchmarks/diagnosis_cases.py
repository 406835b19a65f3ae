"""The cases that the diagnosis is scored on, and the causes planted in each."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tracekit.experiments import scenarios
from tracekit.experiments.scenarios import SCENARIOS, Scenario
from tracekit.experiments.traffic import Traffic, blocks_for, merged

# The rules were developed on seeds 0 to 3. Whoever changes a rule after seeing these picks new ones.
SEEDS = (101, 102, 103, 104, 105)


class Case(NamedTuple):
    name: str
    build: Callable[[Traffic], Scenario]
    planted: tuple[str, ...]


def stalls_and_garbage(traffic: Traffic) -> Scenario:
    return replace(scenarios.prefill_interference(traffic), gc_pause_ns=15 * traffic.calibration.step_ns)


def stalls_and_few_slots(traffic: Traffic) -> Scenario:
    workload = merged(traffic.chats(traffic.arrivals(14, 4)), traffic.documents(traffic.arrivals(2, 30, 12), 25))
    budget = sum(request.input_tokens or 0 for request in workload)
    return Scenario(workload, {"chunked_prefill": False, "token_budget": budget, "max_seqs": 4})


def small_pool_and_pasted_logs(traffic: Traffic) -> Scenario:
    chats = traffic.chats(traffic.arrivals(10, 3), (50, 75))
    workload = merged(traffic.pasted_logs(traffic.arrivals(2, 15, 4), 15), chats)
    return Scenario(workload, {**scenarios.balanced(traffic), "num_blocks": 3 * max(map(blocks_for, chats))})


def misses_and_one_slot(traffic: Traffic) -> Scenario:
    workload = merged(traffic.timestamped(traffic.arrivals(9, 4), 8))
    return Scenario(workload, {**scenarios.balanced(traffic), "max_seqs": 1})


_PLANTED = {
    "chat": (),
    "retrieval": (),
    "code": (),
    "agent": (),
    "cache_eviction": ("prefix_cache_miss",),
}

CASES = [
    *(Case(name, build, _PLANTED.get(name, (name,))) for name, build in SCENARIOS.items()),
    Case("stalls_and_garbage", stalls_and_garbage, ("prefill_interference", "host_stall")),
    Case("stalls_and_few_slots", stalls_and_few_slots, ("prefill_interference", "queueing")),
    Case("small_pool_and_pasted_logs", small_pool_and_pasted_logs, ("kv_pressure", "frontend")),
    Case("misses_and_one_slot", misses_and_one_slot, ("prefix_cache_miss", "queueing")),
]
