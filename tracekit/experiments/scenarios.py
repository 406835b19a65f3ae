"""Named loads. Each provokes one cause by its real mechanism, or none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from instrumented_engine import Pools
from tracekit.errors import TracekitError
from tracekit.experiments.traffic import BLOCK_TOKENS, Traffic, blocks_for, merged
from tracekit.formats.workloads.request import Part, Workload


@dataclass(frozen=True)
class Scenario:
    workload: Workload
    settings: dict[str, Any]
    """For `EngineConfig`, unless the user gives their own."""
    targets_ms: dict[str, float] = field(default_factory=dict)
    """For `diagnose`, where the cause is only a finding against a target."""
    gc_pause_ns: float | None = None
    """If set, the process holds a heap that takes this long to collect, and collects it now and then."""
    pools: Pools | None = None


def balanced(traffic: Traffic) -> dict[str, Any]:
    """Settings that are nobody's problem: steps neither stall streams nor starve prompts."""
    return {"token_budget": traffic.budget(2.5), "block_size": BLOCK_TOKENS}


def chat(traffic: Traffic) -> Scenario:
    """Healthy: short prompts and streamed answers, lightly loaded."""
    return Scenario(merged(traffic.chats(traffic.arrivals(16, 10))), balanced(traffic))


def retrieval(traffic: Traffic) -> Scenario:
    """Healthy: shared instructions, then a retrieved passage."""
    instructions = Part("instructions", traffic.tokens(2, at_least=2 * BLOCK_TOKENS))
    return Scenario(merged(traffic.questions(traffic.arrivals(9, 22), [instructions], 5, (15, 25))), balanced(traffic))


def code(traffic: Traffic) -> Scenario:
    """Healthy: short completions in two open files."""
    files = [Part(f"file {index}", traffic.tokens(4, at_least=2 * BLOCK_TOKENS)) for index in range(2)]
    return Scenario(merged(traffic.questions(traffic.arrivals(14, 13), files, 0.7, (4, 12))), balanced(traffic))


def agent(traffic: Traffic) -> Scenario:
    """Healthy: three conversations whose prompts grow turn by turn."""
    system = Part("tools", traffic.tokens(3, at_least=2 * BLOCK_TOKENS))
    talks = (traffic.conversation(f"agent{n}", traffic.arrivals(4, 45, 15 * n), system, 1.5) for n in range(3))
    return Scenario(merged(*talks), balanced(traffic))


def prefill_interference(traffic: Traffic) -> Scenario:
    """Long prompts arrive among streaming chats, with chunking off."""
    chats = traffic.chats(traffic.arrivals(5, 2) + traffic.arrivals(4, 4, 125), (55, 75))
    documents = traffic.documents(traffic.arrivals(1, 4, 30), 25) + traffic.documents(traffic.arrivals(1, 4, 160), 15)
    workload = merged(chats, documents)
    return Scenario(workload, {"chunked_prefill": False, "token_budget": sum(r.input_tokens or 0 for r in workload)})


def queueing(traffic: Traffic) -> Scenario:
    """The chats of `chat`, three times as often, into four slots."""
    return Scenario(merged(traffic.chats(traffic.arrivals(16, 3.3))), {**balanced(traffic), "max_seqs": 4})


def kv_pressure(traffic: Traffic) -> Scenario:
    """Long answers in a KV pool that holds three of them."""
    workload = merged(traffic.chats(traffic.arrivals(10, 3), (50, 75)))
    return Scenario(workload, {**balanced(traffic), "num_blocks": 3 * max(map(blocks_for, workload))})


def small_token_budget(traffic: Traffic) -> Scenario:
    """Ordinary prompts under a token budget worth a quarter of a decode step."""
    workload = merged(traffic.documents(traffic.arrivals(8, 22), 4, (8, 16)))
    return Scenario(workload, {"token_budget": traffic.tokens(0.25, at_least=4)})


def prefix_cache_miss(traffic: Traffic) -> Scenario:
    """A timestamp at the head of a long shared prompt."""
    return Scenario(merged(traffic.timestamped(traffic.arrivals(9, 22), 8)), balanced(traffic))


def cache_eviction(traffic: Traffic) -> Scenario:
    """Three shared prompts take turns in a cache that holds fewer: `prefix_cache_miss` again."""
    prefixes = [Part(f"tenant {index}", traffic.tokens(7, at_least=4 * BLOCK_TOKENS)) for index in range(3)]
    workload = merged(traffic.questions(traffic.arrivals(9, 24), prefixes, 0.4, (4, 8)))
    return Scenario(workload, {**balanced(traffic), "num_blocks": 2 * max(map(blocks_for, workload))})


def long_prompts(traffic: Traffic) -> Scenario:
    """Prompts whose own prefill is past the TTFT target, one at a time."""
    workload = merged(traffic.documents(traffic.arrivals(6, 34), 14))
    longest = max(request.input_tokens or 0 for request in workload)
    target_steps = min(14, longest / traffic.calibration.tokens_worth(1)) / 3
    return Scenario(workload, {"token_budget": longest + 8}, {"slo_ttft_ms": traffic.ms(target_steps)})


def slow_decode(traffic: Traffic) -> Scenario:
    """A large batch, against a TPOT target that only the smallest could meet."""
    workload = merged(traffic.chats(traffic.arrivals(20, 3), (60, 80)))
    return Scenario(workload, balanced(traffic), {"slo_tpot_ms": traffic.ms(0.8)})


def host_stall(traffic: Traffic) -> Scenario:
    """Chats in a process with a large heap, whose garbage is collected while it serves."""
    workload = merged(traffic.chats(traffic.arrivals(14, 11)))
    return Scenario(workload, balanced(traffic), gc_pause_ns=15 * traffic.calibration.step_ns)


def frontend(traffic: Traffic) -> Scenario:
    """Huge pasted logs are tokenized only to be cut short, and chats wait behind them."""
    logs = traffic.pasted_logs(traffic.arrivals(4, 45), 15)
    return Scenario(merged(logs, traffic.chats(traffic.arrivals(12, 14, 3), (8, 20))), balanced(traffic))


def kv_transfer(traffic: Traffic) -> Scenario:
    """Separate pools, with a link so slow that moving a prompt's KV takes twice as long as computing it."""
    calibration = traffic.calibration
    if calibration.kv_bytes_per_token is None:
        raise TracekitError(
            "kv_transfer plants its cause between the engine's workers, so only `tracekit run` can run it"
        )
    gbit_per_s = float(f"{8 * calibration.kv_bytes_per_token / (2 * calibration.prompt_token_ns):.3g}")
    workload = merged(traffic.documents(traffic.arrivals(8, 30), 8, (10, 20)))
    return Scenario(workload, {"token_budget": traffic.budget(12)}, pools=Pools(link_gbit_per_s=gbit_per_s))


SCENARIOS: dict[str, Callable[[Traffic], Scenario]] = {
    build.__name__: build
    for build in (
        chat,
        retrieval,
        code,
        agent,
        prefill_interference,
        queueing,
        kv_pressure,
        small_token_budget,
        prefix_cache_miss,
        cache_eviction,
        long_prompts,
        slow_decode,
        host_stall,
        frontend,
        kv_transfer,
    )
}
