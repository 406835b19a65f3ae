"""The real model, loop and scheduler, a step at a time, on a clock that stands still between those steps."""

import gc
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import instrumented_engine as ie
from instrumented_engine.clock import now_ns
from instrumented_engine.loop import EngineLoop, Executor
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.model.loading import Model
from instrumented_engine.records import Arrival, Record
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.span_file import write_records
from tracekit.formats.workloads.request import Workload, synthetic_prompt


class StoppableClock:
    def __init__(self) -> None:
        self._offset_ns = 0

    def __call__(self) -> int:
        return now_ns() + self._offset_ns

    def set(self, time_ns: int) -> None:
        self._offset_ns = time_ns - now_ns()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        time_ns = self()
        yield
        self.set(time_ns)


class SteppedRun:
    def __init__(
        self,
        model: Model,
        limits: Limits,
        workload: Workload,
        wrap: Callable[[Executor, StoppableClock], Executor] = lambda execute, clock: execute,
    ) -> None:
        self.elapsed_ns = 0
        self._model, self._limits, self._clock = model, limits, StoppableClock()
        self._records: list[Record] = []
        execute = wrap(ModelExecutor(model, limits), self._clock)
        self._loop = EngineLoop(Scheduler(limits), execute, self._clock, self._records.append)
        self._origin_ns = now_ns()
        self._pending, self._last_arrival_ns = deque(enumerate(workload)), workload[-1].arrival_ns

    @property
    def is_done(self) -> bool:
        return not self._pending and not self._loop.has_work

    @property
    def next_step_ns(self) -> int:
        return self.elapsed_ns if self._loop.has_work else max(self.elapsed_ns, self._pending[0][1].arrival_ns)

    @property
    def progress(self) -> float:
        """How far through its arrivals the next step is."""
        return self.next_step_ns / max(self._last_arrival_ns, 1)

    def step(self) -> None:
        self.elapsed_ns = self.next_step_ns
        while self._pending and self._pending[0][1].arrival_ns <= self.elapsed_ns:
            key, request = self._pending.popleft()
            due_ns = self._origin_ns + request.arrival_ns
            prompt = synthetic_prompt(request, key, self._model.vocab_size)
            self._records.append(Arrival(key, f"req-{key}", due_ns, due_ns, due_ns, prompt))
            self._loop.scheduler.add(Sequence(key, prompt, ie.SamplingParams(max_tokens=request.output_tokens)))
        self._clock.set(self._origin_ns + self.elapsed_ns)
        for seq in self._loop.step():
            if seq.finish_reason:
                self._loop.retire(seq)
        self.elapsed_ns = self._clock() - self._origin_ns

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        trace = ie.TraceConfig(path, detail="steps")
        write_records(self._records, trace, describe_run(trace, self._limits, self._model.describe()))


def run_in_turns(runs: dict[Path, SteppedRun], before_step: Callable[[], None] = lambda: None) -> None:
    """Whichever is furthest behind takes the next step, so that a slow spell of the machine falls on all alike."""
    gc.disable()  # Or one run would pause for the garbage of all.
    try:
        while unfinished := [run for run in runs.values() if not run.is_done]:
            before_step()
            min(unfinished, key=lambda run: run.progress).step()
    finally:
        gc.enable()
    for path, run in runs.items():
        run.write(path)
