"""What tracing costs the engine: at a GPU's pace on a stand-in executor, and with the real model."""

import gc
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import typer

import instrumented_engine as ie
from benchmarks.models import model_or_its_shape
from benchmarks.reporting import OUT, describe_machine, markdown_table
from benchmarks.simulation import make_limits
from instrumented_engine.clock import now_ns
from instrumented_engine.config import DEFAULT_MODEL, Detail
from instrumented_engine.loop import EngineLoop, Execution, Executor
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.records import Arrival, Record, Step, StepTimes
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.tracer import Tracer

_GPU_SEQS, _GPU_STEP_NS = 256, 5_000_000
_TARGET = 0.01
_DETAILS: tuple[Detail, ...] = ("full", "steps")
_MODES = ("off", "on", "off again")


class Run(NamedTuple):
    steps_per_s: float
    p99_step_ns: float
    tracing_ns: list[int]
    """Each step's time in tracing, on the engine thread."""
    spans_per_s: float
    missing_spans: int


class TimedLoop(EngineLoop):
    began_ns = 0

    def _describe(self, *arguments: Any) -> Step:
        self.began_ns = now_ns()
        return super()._describe(*arguments)


def main(model: str = DEFAULT_MODEL, rounds: int = 9) -> None:
    gpu_limits = make_limits(max_seqs=_GPU_SEQS, token_budget=2048)
    device_ns = _device_time_for_pace(gpu_limits)
    rows = [
        compare(f"Stand-in, detail `{detail}`", gpu_limits, _stand_in(device_ns), 600, rounds, detail)
        for detail in _DETAILS
    ]
    loaded = ie.load_model(model_or_its_shape(model))
    limits = loaded.limits(ie.EngineConfig(max_seqs=4, num_blocks=256))
    rows.append(compare("Real model, 4 sequences", limits, ModelExecutor(loaded, limits), 120, rounds, "full"))
    print(f"{describe_machine()}; {rounds} rounds; changes are means with 95% intervals\n")
    print(as_table(rows))


def as_table(rows: list[dict[str, str]]) -> str:
    names = list(rows[0])
    return markdown_table(names[:1] + [row[""] for row in rows], ([n, *(row[n] for row in rows)] for n in names[1:]))


def _stand_in(device_ns: int) -> Executor:
    def execute(plan: Plan) -> Execution:
        time.sleep(device_ns / 1e9)  # Without the GIL, as when waiting for a GPU.
        return Execution([1] * sum(plan.samples), StepTimes(device_ns, 30_000, 200_000))

    return execute


def _device_time_for_pace(limits: Limits) -> int:
    """So that a whole step, scheduling included, takes 5 ms."""
    trial_ns = _GPU_STEP_NS // 2
    return round(trial_ns + _GPU_STEP_NS - 1e9 / _run(limits, _stand_in(trial_ns), 300, None).steps_per_s)


def compare(
    name: str, limits: Limits, execute: Executor, num_steps: int, rounds: int, detail: Detail
) -> dict[str, str]:
    OUT.mkdir(exist_ok=True)
    runs: dict[str, list[Run]] = {mode: [] for mode in _MODES}
    for turn in range(rounds):
        for mode in _MODES[turn % 3 :] + _MODES[: turn % 3]:
            runs[mode].append(
                _run(
                    limits,
                    execute,
                    num_steps,
                    ie.TraceConfig(OUT / "tracing.jsonl", detail=detail) if mode == "on" else None,
                )
            )
    tracing_us = np.concatenate([run.tracing_ns for run in runs["on"]]) / 1e3
    row = {
        "": name,
        "Step, tracing off": f"{1e3 / statistics.median(run.steps_per_s for run in runs['off']):.2f} ms",
        "Spans a second": f"{statistics.median(run.spans_per_s for run in runs['on']):,.0f}",
        "Spans lost": str(sum(run.missing_spans for run in runs["on"])),
        "On the engine thread, a step: median, p99": "{:.0f} µs, {:.0f} µs".format(
            *np.percentile(tracing_us, [50, 99])
        ),
    }
    for label, field, worse in (("Throughput", "steps_per_s", -1), ("p99 step", "p99_step_ns", 1)):
        (change, margin), (drift, drift_margin) = (_change(runs["off"], runs[mode], field) for mode in _MODES[1:])
        verdict = "inconclusive"
        if worse * change - margin > max(_TARGET, abs(drift)):
            verdict = "missed"
        elif max(worse * change + margin, abs(drift)) <= _TARGET:
            verdict = "met"
        row[f"{label}, on against off"] = f"{change:+.2%} ± {margin:.2%}"
        row[f"{label}, off against off"] = f"{drift:+.2%} ± {drift_margin:.2%}"
        row[f"{label} within 1%"] = verdict
    return row


def _change(before: list[Run], after: list[Run], field: str) -> tuple[float, float]:
    from scipy import stats

    changes = [getattr(b, field) / getattr(a, field) - 1 for a, b in zip(before, after, strict=True)]
    return statistics.mean(changes), float(stats.t.ppf(0.975, len(changes) - 1) * stats.sem(changes))


def _run(limits: Limits, execute: Executor, num_steps: int, trace: ie.TraceConfig | None) -> Run:
    tracer = Tracer(trace, describe_run(trace, limits, {})) if trace else None
    tracing_ns = []

    def record(record: Record) -> None:
        assert tracer
        tracer.record(record)
        if type(record) is Step:
            tracing_ns.append(now_ns() - loop.began_ns)

    loop = TimedLoop(Scheduler(limits), execute, now_ns, record if tracer else None)
    for key in range(limits.max_seqs):
        if tracer:
            tracer.record(Arrival(key, f"req-{key}", now_ns(), now_ns(), now_ns(), [key]))
        loop.scheduler.add(Sequence(key, [key], ie.SamplingParams(max_tokens=num_steps)))
    gc.collect()
    gc.freeze()
    times_ns = [now_ns()]
    for _ in range(num_steps):
        loop.step()
        times_ns.append(now_ns())
    gc.unfreeze()
    for seq in list(loop.scheduler.running):
        loop.retire(seq)
    seconds, names = (times_ns[-1] - times_ns[0]) / 1e9, Counter[str]()
    expected = 0
    if tracer and trace and trace.path:
        expected = num_steps + limits.max_seqs * (num_steps - 1) * (trace.detail == "full")
        tracer.close()
        text = Path(trace.path).read_bytes()
        names.update({name: text.count(f'"name":"{name}"'.encode()) for name in ("decode_step", "engine_step")})
    p99_ns = float(np.percentile(np.diff(times_ns), 99))
    return Run(num_steps / seconds, p99_ns, tracing_ns, names.total() / seconds, expected - names.total())


if __name__ == "__main__":
    typer.run(main)
