"""The error of the estimated split of mixed steps, against timing the same decodes without the prompt."""

import statistics
from collections import deque
from pathlib import Path

import numpy as np
import typer

import instrumented_engine as ie
import tracekit
from benchmarks.reporting import OUT, describe_machine, markdown_table
from instrumented_engine.clock import now_ns
from instrumented_engine.config import DEFAULT_MODEL
from instrumented_engine.loop import EngineLoop, Execution
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.model.loading import Model
from instrumented_engine.records import Arrival, Record
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.span_file import write_records
from tracekit.cli.engine_setup import calibrate_aloud, load_quietly
from tracekit.experiments.scenarios import SCENARIOS, Scenario
from tracekit.experiments.traffic import Traffic
from tracekit.workloads.request import synthetic_prompt

_SCENARIOS = ("chat", "prefill_interference", "kv_pressure", "small_token_budget", "slow_decode")
_REPEATS = 3
_CONTROL_EVERY = 10


class ShadowExecutor:
    """After a step, stops the engine's clock and runs that step's decodes again on their own."""

    def __init__(self, execute: ModelExecutor) -> None:
        self.alone_ns: dict[int, float] = {}
        self.offset_ns = 0
        self._execute = execute
        self._step_id = 0

    def clock(self) -> int:
        return now_ns() + self.offset_ns

    def __call__(self, plan: Plan) -> Execution:
        sampled = self._execute(plan)
        stopped_ns = now_ns()
        decodes = Plan(budget_left=len(plan.seqs))
        for member in plan.members:
            if member.kind == "decode":
                decodes.add(member.seq, 1)
        if decodes.seqs and (len(decodes.seqs) < len(plan.seqs) or self._step_id % _CONTROL_EVERY == 0):
            self.alone_ns[self._step_id] = statistics.median(self._time(decodes) for _ in range(_REPEATS))
        self._step_id += 1
        self.offset_ns -= now_ns() - stopped_ns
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
    executor = ShadowExecutor(ModelExecutor(model, limits))
    records: list[Record] = []
    loop = EngineLoop(Scheduler(limits), executor, executor.clock, records.append)
    origin_ns = executor.clock()
    pending = deque((origin_ns + request.arrival_ns, key, request) for key, request in enumerate(scenario.workload))
    while pending or loop.has_work:
        if not loop.has_work:
            executor.offset_ns += max(0, pending[0][0] - executor.clock())
        while pending and pending[0][0] <= executor.clock():
            due_ns, key, request = pending.popleft()
            prompt = synthetic_prompt(request, key, model.vocab_size)
            records.append(Arrival(key, f"req-{key}", due_ns, due_ns, due_ns, prompt))
            loop.scheduler.add(Sequence(key, prompt, ie.SamplingParams(max_tokens=request.output_tokens)))
        for seq in loop.step():
            if seq.finish_reason:
                loop.retire(seq)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    trace = ie.TraceConfig(path, detail="steps")
    write_records(records, trace, describe_run(trace, limits, model.describe()))
    return executor.alone_ns


if __name__ == "__main__":
    typer.run(main)
