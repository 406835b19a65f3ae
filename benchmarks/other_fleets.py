"""Faults and healthy fleets of other shapes than the incident generator's own, built with its hooks."""

from collections.abc import Callable
from typing import Any

Site = Any
Truth = dict[str, Any] | None
SECOND_NS = 10**9

OTHER_CASES: dict[str, tuple[Callable[[Site, bool], Truth], tuple[str, ...]]] = {}


def _case(*causes: str) -> Callable[[Callable[[Site, bool], Truth]], None]:
    return lambda build: OTHER_CASES.update({build.__name__: (build, causes)})


def _slow(site: Site, times: Callable[[str, float], float]) -> None:
    site.step_ns = lambda engine, batch, work: work * times(engine.name, site.now / SECOND_NS)


def _fleet(site: Site, replicas: int, load: float, steps: int = 1200) -> list[Any]:
    site.replicas(replicas)
    site.seconds = steps * 1.5 * site.base / SECOND_NS
    requests: list[Any] = site.traffic(load)
    return requests


@_case()
def random_routing(site: Site, bad: bool) -> None:
    _fleet(site, 6, 0.45)
    site.route = lambda _: site.noise.choice(site.engines)


@_case()
def least_loaded_routing(site: Site, bad: bool) -> None:
    _fleet(site, 3, 0.6)
    site.route = lambda _: min(site.engines, key=lambda engine: engine.live)


@_case()
def heavier_work_on_one(site: Site, bad: bool) -> None:
    requests = _fleet(site, 4, 0.2, 2000)
    for request in requests[::4]:
        request.prompt, request.output = request.prompt + 600, 2 * request.output


@_case()
def another_device(site: Site, bad: bool) -> None:
    _fleet(site, 4, 0.25)
    site.labels = {f"r{i}": {"tracekit.device.name": "H100" if i else "A100"} for i in range(4)}
    _slow(site, lambda name, _: 1.8 if name == "r0" else 1)


@_case()
def good_speculation(site: Site, bad: bool) -> None:
    _fleet(site, 1, 0.3, 2500)
    site.draft_tokens, site.acceptance = 3, 0.75
    site.step_ns = lambda engine, batch, work: work + 0.5 * site.base


@_case()
def shared_prompt_everywhere(site: Site, bad: bool) -> None:
    site.replicas(4)
    site.prompt, site.seconds = (200, 0.6), 2000 * site.base / SECOND_NS
    site.traffic(0.3, shared=2000)


@_case("slow_instance")
def one_slow_of_twelve(site: Site, bad: bool) -> Truth:
    _fleet(site, 12, 0.3, 700)
    _slow(site, lambda name, _: 1.4 if bad and name == "r7" else 1)
    return {"instance": "r7"}


@_case("slow_instance")
def slow_behind_least_loaded(site: Site, bad: bool) -> Truth:
    _fleet(site, 2, 0.4, 2000)
    site.route = lambda _: min(site.engines, key=lambda engine: engine.live)
    _slow(site, lambda name, _: 3 if bad and name == "r1" else 1)
    return {"instance": "r1"}


@_case("slow_instance")
def slow_version_on_most(site: Site, bad: bool) -> None:
    _fleet(site, 5, 0.3)
    site.labels = {f"r{i}": {"service.version": "2" if i else "1"} for i in range(5)}
    _slow(site, lambda name, _: 1.5 if bad and name != "r0" else 1)


@_case("slow_period")
def one_throttled_for_a_while(site: Site, bad: bool) -> Truth:
    _fleet(site, 3, 0.35, 2500)
    since_s, until_s = 0.5 * site.seconds, 0.7 * site.seconds
    _slow(site, lambda name, at_s: 1.6 if bad and name == "r2" and since_s <= at_s < until_s else 1)
    return {"instance": "r2", "window_s": [since_s, until_s]}


@_case("batch_size_cliff")
def small_cliff_in_a_fleet(site: Site, bad: bool) -> None:
    _fleet(site, 2, 0.3, 2000)
    site.step_ns = lambda engine, batch, work: work + site.base * (bad and len(batch) > 8)


@_case("uneven_routing")
def one_of_two_favoured(site: Site, bad: bool) -> Truth:
    _fleet(site, 2, 0.6, 2500)
    if bad:
        site.route = lambda _: site.engines[site.noise.random() < 0.9]
    return {"instance": "r1"}


@_case("queueing")
def whole_fleet_overloaded(site: Site, bad: bool) -> None:
    site.max_seqs = 64
    _fleet(site, 3, 1.3 if bad else 0.5)
    site.route = lambda _: site.noise.choice(site.engines)


@_case("queueing", "prefill_interference")
def known_tenant_turns_noisy(site: Site, bad: bool) -> Truth:
    site.max_seqs = 64
    for request in _fleet(site, 2, 0.4, 3000):
        request.user = f"tenant-{site.rng.randrange(4)}"
    since_s, until_s = 0.6 * site.seconds, 0.72 * site.seconds
    if bad:
        site.traffic(1.5, since=since_s, until=until_s, user="tenant-2")
    return {"window_s": [since_s, until_s], "user": "tenant-2"}
