"""Runs each plan in the incident generator, on new traffic at the sustained rate, and finds the least that would do."""

import os
import random
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Annotated, Any

import typer

import tracekit
from benchmarks.advice_safety import within_target
from benchmarks.reference import generator, require_shared, targets_of
from benchmarks.reporting import OUT, markdown_table
from tracekit.prediction.goodput import ATTAINMENT
from tracekit.prediction.settings import spelled

_LOADS = (("healthy_60", 1.6, 3), ("poisson_30", 1, 10), ("poisson_80", 1, 6), ("healthy_fleet", 1.6, 2))
"""The case, its burstiness, and the multiple of its load."""
_SECONDS = 120


def main(seeds: Annotated[list[int], typer.Option("--seed")] = [21, 22]) -> None:  # noqa: B006
    require_shared()
    os.environ |= {"TRACEKIT_PROGRESS": "0", "TRACEKIT_MEMORY_GB": "0.44"}
    with ProcessPoolExecutor(2) as pool:
        body = list(pool.map(_check, *zip(*product(_LOADS, seeds), strict=True)))
    headers = ["load", "times", "replicas", "settings", "within target: predicted", "simulated", "least that would do"]
    print(markdown_table(headers, body))


def _check(load: tuple[str, float, float], seed: int) -> list[Any]:
    case, burstiness, rate = load
    OUT.mkdir(exist_ok=True)
    targets = targets_of(generator().generate(case, seed, path := OUT / f"plan-{case}-{seed}.jsonl")["args"])
    plan = tracekit.open(path).plan(rate=rate, **targets)  # type: ignore[arg-type]
    path.unlink()
    assert plan.replicas

    def simulated(replicas: int, settings: dict[str, Any]) -> float:
        site = generator().Site(seed, 0)  # The same hardware, and then other requests.
        site.rng, site.seconds, site.burstiness = random.Random(f"later/{seed}"), _SECONDS, burstiness
        site.replicas(replicas)
        vars(site).update(settings)
        for sent_ns in site.arrivals(plan.requests_per_s):
            site.add(sent_ns, site.length(*site.prompt), site.length(*site.output))
        site.run()
        return within_target(generator().latencies_ms(site), targets)

    def would_do(replicas: int) -> bool:
        return any(simulated(replicas, one) >= ATTAINMENT for one in ({}, plan.settings)[: 1 + bool(plan.settings)])

    share = simulated(plan.replicas, plan.settings)
    least = plan.replicas + (share < ATTAINMENT)
    while not would_do(least):
        least += 1
    while least > 1 and would_do(least - 1):
        least -= 1
    shares = (f"{one:.0%}" for one in (plan.within_target, share))
    return [f"{case} {seed}", rate, plan.replicas, spelled(plan.settings) or "as recorded", *shares, least]


if __name__ == "__main__":
    typer.run(main)
