"""Feeds generated incidents and healthy loads to the watcher as they would arrive, and scores its alerts."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from benchmarks.arrivals import Arrivals, append, watcher_of
from benchmarks.reference import generator, require_shared, targets_of
from benchmarks.reporting import markdown_table
from tracekit.diagnosis.targets import Targets
from tracekit.transport.watch.state import SECOND_NS, Event

_INCIDENTS = ("incident_throttle", "incident_burst")
_BUSY = {"bursty_50": 0.5, "bursty_70": 0.7}
_OTHERS = ("slow_replica", "uneven_routing", "noisy_tenant", "deploy", "deploy_in_place", "lora_limit", "retry_storm")
_SEEDS = range(601, 604)
# The pieces' size changes only how soon a tick is seen to be complete, so they are small only where that is measured.
_FINE_NS, _COARSE_NS, _MEASURED_NS = SECOND_NS, 120 * SECOND_NS, 45 * SECOND_NS


class Run(NamedTuple):
    case: str
    has_targets: bool
    truth: dict[str, Any]
    events: list[Event]
    told_ns: list[int]
    """For each event, the time up to which spans had been written."""

    @property
    def alerts(self) -> list[Event]:
        return [event for event in self.events if event["event"] == "opened"]

    @property
    def delay_s(self) -> float | None:
        onset_ns = (self.truth.get("window_ns") or [None])[0]
        return (self.told_ns[0] - onset_ns) / 1e9 if self.events and onset_ns else None


def main(
    seeds: Annotated[list[int] | None, typer.Option("--seed")] = None,
    cases: Annotated[list[str] | None, typer.Option("--case")] = None,
) -> None:
    require_shared()
    os.environ |= {"TRACEKIT_PROGRESS": "0", "TRACEKIT_MEMORY_GB": "0.44"}
    for name, load in _BUSY.items():
        generator().CASES[name] = (_busy(load), 14, {"causes": [], "story": name})
    drawn = seeds or list(_SEEDS)
    # The two incidents have the same twin.
    chosen = cases or [*_INCIDENTS, "twin", *_BUSY, *_OTHERS]
    body = []
    for case in chosen:
        runs = [run for seed in (drawn[:1] if case in _OTHERS else drawn) for run in _watch(case, seed)]
        body += [_scores([run for run in runs if run.has_targets == given]) for given in (False, True)]
    headers = [
        "case",
        "targets",
        "runs",
        "no alert",
        "one",
        "more",
        "cause right",
        "closed",
        "delay, s",
        "onset off, s",
    ]
    print(markdown_table(headers, body))


def _busy(load: float) -> Callable[[Any, bool], None]:
    """Ten minutes of a healthy replica, like the incidents' but with more traffic."""

    def build(site: Any, _: bool) -> None:
        site.set_speed(site.rng.uniform(30e6, 36e6))
        site.seconds, site.max_seqs, site.output, site.burstiness = 600, 64, (70, 0.7), 1.6
        site.traffic(load)

    return build


def _watch(case: str, seed: int) -> list[Run]:
    with tempfile.TemporaryDirectory() as name:
        folder, is_twin = Path(name), case == "twin"
        truth = generator().generate(_INCIDENTS[0] if is_twin else case, seed, folder / "whole", twin=is_twin)
        arrivals, runs = Arrivals(folder / "whole"), [Run(case, given, truth, [], []) for given in (False, True)]
        for run in runs:
            (spans := folder / f"spans-{run.has_targets}").mkdir()
            _feed(arrivals, spans, run)
            told = [(event["event"], event["cause"], event["instances"]) for event in run.events]
            typer.echo(f"{case} {seed} {run.has_targets=} {run.delay_s=} {told}", err=True)
    return runs


def _feed(arrivals: Arrivals, spans: Path, run: Run) -> None:
    given = targets_of(run.truth["args"]) if run.has_targets else {}
    targets = Targets(**{name.removeprefix("slo_"): ms for name, ms in given.items()})
    onset_ns, now_ns = (run.truth.get("window_ns") or [0])[0], arrivals.first_ns
    arrivals.rewind()
    with watcher_of(spans, spans / "state", run.events, targets=targets) as watcher:
        while now_ns < arrivals.last_ns:
            is_measuring = onset_ns <= now_ns < onset_ns + _MEASURED_NS and not run.events
            until_ns = now_ns + (_FINE_NS if is_measuring else _COARSE_NS)
            now_ns = min(until_ns, onset_ns if now_ns < onset_ns else arrivals.last_ns)
            for writer in range(len(arrivals.writers)):
                append(spans / f"{writer}.jsonl", arrivals.take(now_ns, writer))
            watcher.catch_up(is_final=now_ns == arrivals.last_ns)
            run.told_ns.extend([now_ns] * (len(run.events) - len(run.told_ns)))


def _scores(runs: list[Run]) -> list[object]:
    def extremes(numbers: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{round(pick(numbers))}" for pick in (min, max))) if numbers else ""

    counts, alerted = [len(run.alerts) for run in runs], [run for run in runs if run.alerts]
    timed = [run for run in alerted if run.delay_s is not None]
    return [
        runs[0].case,
        "yes" if runs[0].has_targets else "no",
        len(runs),
        counts.count(0),
        counts.count(1),
        sum(count > 1 for count in counts),
        sum(run.alerts[0]["cause"] in run.truth["causes"] for run in alerted),
        sum(len(run.events) == 2 * len(run.alerts) for run in alerted),
        extremes([run.delay_s or 0 for run in timed]),
        extremes([(run.alerts[0]["start_ns"] - run.truth["window_ns"][0]) / 1e9 for run in timed]),
    ]


if __name__ == "__main__":
    typer.run(main)
