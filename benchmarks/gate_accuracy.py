"""How often `compare --fail-if-worse` fails two healthy runs, and how often it catches a regression.

The generator's latencies go straight to the gate's statistics, since writing and opening each trace would take hours.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import permutations, product

import numpy as np

from benchmarks.reference import generator, require_shared
from benchmarks.reporting import markdown_table
from tracekit.analysis.differences import MIN_CHANGE
from tracekit.analysis.gate import Counts, judge
from tracekit.analysis.noise import PERCENTILES, Latencies, shifts

Run = list[np.ndarray]
"""Each request's tokens, in ms from its arrival."""
Pair = tuple[Run, Run]

# The gate's constants were chosen on machines 1 to 3.
_MACHINES = range(11, 16)
_DRAWS = range(3)
_HEALTHY = ("healthy_30", "poisson_30", "healthy_60", "poisson_60", "healthy_80", "poisson_80", "healthy_fleet")
_SLOWED = ("healthy_30", "healthy_60", "healthy_fleet")
_FAULTS = "slow_replica slow_replica_mild uneven_routing noisy_tenant gc unchunked preemption leak graph_cliff"
_OUTCOMES = ("pass", "worse", "cannot_tell")


def main() -> None:
    require_shared()
    body = []
    for title, pairs, is_paired in _trials():
        outcomes = Counter(_outcome(*pair, is_paired) for pair in pairs)
        body.append([title, len(pairs), *(f"{outcomes[name] / len(pairs):.1%}" for name in _OUTCOMES)])
    print(markdown_table(["Before and after", "Pairs", *_OUTCOMES], body))


def _trials() -> Iterator[tuple[str, list[Pair], bool]]:
    systems = list(product(_HEALTHY, _MACHINES))
    draws = [(_run(*system, a), _run(*system, b)) for system in systems for a, b in permutations(_DRAWS, 2)]
    yield "Healthy, other traffic", draws, False
    for number in (100, 50, 20):
        yield f"Healthy, other traffic, {number} requests", [(a[:number], b[:number]) for a, b in draws], False
    runs = [_run(*system, draw) for system in systems for draw in _DRAWS]
    yield "Healthy, two halves of one run", [(run[: len(run) // 2], run[len(run) // 2 :]) for run in runs], False
    yield "Healthy, the same traffic", [(_run(*one, 0), _run(*one, 0, noise=1)) for one in systems], True
    slowed = list(product(_SLOWED, _MACHINES))
    for factor in (1.1, 1.2, 1.5):
        pairs = [(_run(*system, draw), _run(*system, 0, factor=factor)) for system in slowed for draw in _DRAWS[1:]]
        yield f"Steps {factor} times slower, other traffic", pairs, False
    yield "Steps 1.5 times slower, other traffic, 50 requests", [(a[:50], b[:50]) for a, b in pairs], False
    replays = [(_run(*system, 0, noise=1), _run(*system, 0, factor=1.1)) for system in slowed]
    yield "Steps 1.1 times slower, the same traffic", replays, True
    for name in _FAULTS.split():
        pairs = [(_run(name, one, draw), _run(name, one, 0, is_bad=True)) for one in _MACHINES for draw in _DRAWS[1:]]
        yield f"`{name}`, other traffic", pairs, False


@lru_cache(maxsize=200)
def _run(case: str, machine: int, draw: int, *, is_bad: bool = False, factor: float = 1, noise: int = 0) -> Run:
    build, megabytes, _ = generator().CASES[case]
    site = generator().Site(machine, megabytes * 1e6)
    site.rng.seed(f"traffic/{machine}/{draw}")
    site.noise.seed(f"noise/{machine}/{draw}/{noise}")
    build(site, is_bad)
    if factor != 1:
        site.step_ns = lambda _engine, _batch, work_ns: factor * work_ns
    site.run()
    served = sorted((request for request in site.requests if len(request.tokens) > 1), key=lambda one: one.sent)
    return [(np.array(request.tokens) - request.sent) / 1e6 for request in served]


def _latencies(run: Run) -> dict[str, Latencies]:
    gaps, owners = [np.diff(tokens) for tokens in run], np.arange(len(run))
    return {
        "ttft": Latencies(np.array([tokens[0] for tokens in run]), owners),
        "itl": Latencies(np.concatenate(gaps), np.repeat(owners, [len(own) for own in gaps])),
        "tpot": Latencies(np.array([own.mean() for own in gaps]), owners),
        "worst_gap": Latencies(np.array([own.max() for own in gaps]), owners),
        "e2e": Latencies(np.array([tokens[-1] for tokens in run]), owners),
    }


def _outcome(before: Run, after: Run, is_paired: bool) -> str:
    old, new = _latencies(before), _latencies(after)
    shifts_of = partial(shifts, is_paired=is_paired, num_metrics=len(old) * len(PERCENTILES))
    moves = {
        f"{name}_p{p}_ms": shift
        for name in old
        for p, shift in zip(PERCENTILES, shifts_of(old[name], new[name]), strict=True)
    }
    counts = Counts(len(before), 0), Counts(len(after), 0)
    return str(judge(moves, {name: name for name in moves}, *counts, MIN_CHANGE)["outcome"])


if __name__ == "__main__":
    main()
