"""The error of the estimated split of mixed steps, against timing the same decodes without the prompt."""

import statistics
from functools import partial
from pathlib import Path

import numpy as np
import typer

import instrumented_engine as ie
import tracekit
from benchmarks.reporting import OUT, describe_machine, markdown_table
from benchmarks.stepped_run import SteppedRun, StoppableClock, run_in_turns
from instrumented_engine.clock import now_ns
from instrumented_engine.config import DEFAULT_MODEL
from instrumented_engine.loop import Execution, Executor
from instrumented_engine.model.loading import Model
from instrumented_engine.scheduling.plan import Plan
from tracekit.cli.engine_setup import calibrate_aloud, load_quietly
from tracekit.experiments.scenarios import SCENARIOS, Scenario
from tracekit.experiments.traffic import Traffic

_SCENARIOS = ("chat", "prefill_interference", "kv_pressure", "small_token_budget", "slow_decode")
_REPEATS = 3
_CONTROL_EVERY = 10


class ShadowExecutor:
    """After a step, stops the engine's clock and runs that step's decodes again on their own."""

    def __init__(self, alone_ns: dict[int, float], execute: Executor, clock: StoppableClock) -> None:
        self._alone_ns, self._execute, self._clock = alone_ns, execute, clock
        self._step_id = 0

    def __call__(self, plan: Plan) -> Execution:
        sampled = self._execute(plan)
        with self._clock.stopped():
            decodes = Plan(budget_left=len(plan.seqs))
            for member in plan.members:
                if member.kind == "decode":
                    decodes.add(member.seq, 1)
            if decodes.seqs and (len(decodes.seqs) < len(plan.seqs) or self._step_id % _CONTROL_EVERY == 0):
                self._alone_ns[self._step_id] = statistics.median(self._time(decodes) for _ in range(_REPEATS))
            self._step_id += 1
        return sampled

    def _time(self, decodes: Plan) -> int:
        start_ns = now_ns()
        self._execute(decodes)
        return now_ns() - start_ns


def main(model: str = DEFAULT_MODEL, seed: int = 101) -> None:
    loaded = load_quietly(model)
    calibration = calibrate_aloud(loaded)
    body = []
    for name in _SCENARIOS:
        path = OUT / "split" / f"{name}.jsonl"
        alone_ns = _run(loaded, SCENARIOS[name](Traffic(calibration, seed)), path)
        steps = tracekit.open(path).sql("FROM steps")
        steps = steps.assign(alone_ns=steps.step_id.map(alone_ns)).dropna(subset="alone_ns")
        steps = steps.assign(error=steps.decode_ns / steps.alone_ns - 1)
        mixed, control = steps[steps.prompt_seqs > 0], steps[steps.prompt_seqs == 0]
        lost_estimate_ns = (mixed.prompt_ns * mixed.decode_seqs).sum()
        lost_measured_ns = ((mixed.busy_ns - mixed.alone_ns) * mixed.decode_seqs).sum()
        body.append(
            (
                f"`{name}`",
                len(mixed),
                f"{mixed.error.median():+.1%}",
                *(f"{error:.1%}" for error in np.percentile(mixed.error.abs(), [50, 90])),
                f"{lost_estimate_ns / lost_measured_ns - 1:+.1%}",
                f"{control.error.abs().median():.1%}",
            )
        )
    headers = ["scenario", "mixed steps", "bias", "median error", "p90 error", "error in interference", "timing noise"]
    print(f"{model} on {describe_machine()}; seed {seed}\n\n{markdown_table(headers, body)}")


def _run(model: Model, scenario: Scenario, path: Path) -> dict[int, float]:
    limits = model.limits(ie.EngineConfig(**scenario.settings))
    alone_ns: dict[int, float] = {}
    run_in_turns({path: SteppedRun(model, limits, scenario.workload, partial(ShadowExecutor, alone_ns))})
    return alone_ns


if __name__ == "__main__":
    typer.run(main)
