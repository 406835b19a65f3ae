"""The engine's real loop, scheduler and span writer, on a cost function and a virtual clock."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from instrumented_engine import EngineConfig, SamplingParams, TraceConfig
from instrumented_engine.config import Detail
from instrumented_engine.loop import EngineLoop, Execution
from instrumented_engine.records import Arrival, Departure, Pause, Record, Step
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Member, Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.span_file import write_records
from tracekit.experiments.calibration import Calibration
from tracekit.formats.workloads.request import Request, Workload, synthetic_prompt

EPOCH_NS = 1_790_000_000_000_000_000


def make_limits(**settings: Any) -> Limits:
    return Limits.resolve(EngineConfig(**settings), max_context_tokens=65_536, spare_kv_tokens=500_000)


@dataclass
class Costs:
    step_ns: float = 10e6
    tokens_per_step: float = 100
    """Prompt tokens that cost as much as a step."""
    noise: float = 0.02

    def decode_ns(self, members: list[Member]) -> float:
        decoding = [member for member in members if member.kind == "decode"]
        return self.step_ns * (1 + sum(0.02 + 1e-5 * member.context_tokens for member in decoding))

    def total_ns(self, members: list[Member]) -> float:
        prompts = [member for member in members if member.kind != "decode"]
        tokens = sum(m.new_tokens * (1 + (m.context_tokens + m.new_tokens / 2) / 30_000) for m in prompts)
        return self.decode_ns(members) + tokens * self.step_ns / self.tokens_per_step

    def calibration(self) -> Calibration:
        token_ns = self.step_ns / self.tokens_per_step
        return Calibration(
            step_ns=self.step_ns, prompt_token_ns=token_ns, max_prompt_tokens=16_384, kv_bytes_per_token=1024
        )


@dataclass
class Simulation:
    limits: Limits
    costs: Costs = field(default_factory=Costs)
    seed: int = 0
    abort_chance: float = 0.0
    pause_chance: float = 0.0
    pause_steps: float = 20
    tokenize_ns: int = 1000
    max_steps: int | None = None
    slow_steps: dict[int, float] = field(default_factory=dict)
    """Step id to how many times longer it takes, for no recorded reason."""
    after_step: Callable[["Simulation"], None] | None = None

    def run(self, workload: Workload) -> Self:
        self.rng = random.Random(self.seed)
        self.now_ns = EPOCH_NS
        self.records: list[Record] = []
        self.num_steps = 0
        self.scheduler = Scheduler(self.limits)
        loop = EngineLoop(self.scheduler, self._execute, lambda: self.now_ns, self.records.append)
        pending = deque(enumerate(workload))
        while (pending or loop.has_work) and self.num_steps != self.max_steps:
            if not loop.has_work:
                self.now_ns = max(self.now_ns, self._queued_ns(pending[0][1]))
            self.now_ns += round(self.costs.step_ns / 200)
            while pending and self._queued_ns(pending[0][1]) <= self.now_ns:
                self._arrive(*pending.popleft())
            if loop.has_work and self.rng.random() < self.abort_chance:
                loop.retire(self.rng.choice([*self.scheduler.running, *self.scheduler.waiting]), "aborted")
            if loop.has_work:
                self._step(loop)
        return self

    @property
    def steps(self) -> list[Step]:
        return [record for record in self.records if isinstance(record, Step)]

    def write(self, path: Path, detail: Detail = "steps", facts: dict[str, Any] | None = None) -> Path:
        trace = TraceConfig(path, detail=detail)
        write_records(self.records, trace, describe_run(trace, self.limits, facts or {}))
        return path

    def _queued_ns(self, request: Request) -> int:
        return EPOCH_NS + request.arrival_ns + self.tokenize_ns

    def _arrive(self, key: int, request: Request) -> None:
        prompt: Any = request.prompt or synthetic_prompt(request, key, 50_000)
        arrival_ns, queued_ns = EPOCH_NS + request.arrival_ns, self._queued_ns(request)
        request_id = request.request_id or f"req-{key}"
        self.records.append(Arrival(key, request_id, arrival_ns, arrival_ns, queued_ns, prompt, request.cache_salt))
        if self.limits.why_never_fits(len(prompt), request.output_tokens):
            self.records.append(Departure(key, queued_ns, "refused", None, []))
            return
        params = SamplingParams(max_tokens=request.output_tokens)
        self.scheduler.add(Sequence(key, prompt, params, cache_salt=request.cache_salt))

    def _step(self, loop: EngineLoop) -> None:
        advanced = loop.step()
        if self.after_step:
            self.after_step(self)
        self.num_steps += 1
        for seq in advanced:
            if seq.finish_reason:
                self.now_ns += 100
                loop.retire(seq)
        self._maybe_pause()

    def _execute(self, plan: Plan) -> Execution:
        members = self.members = plan.members
        slowdown = self.slow_steps.get(self.num_steps, 1) * self.rng.lognormvariate(0, self.costs.noise)
        self.now_ns += round(self.costs.total_ns(members) * slowdown)
        self._maybe_pause()
        return Execution([self.rng.randrange(50_000) for member in members if member.samples])

    def _maybe_pause(self) -> None:
        if self.rng.random() < self.pause_chance:
            start_ns = self.now_ns
            self.now_ns += round(self.pause_steps * self.costs.step_ns)
            self.records.append(Pause(start_ns, self.now_ns, "gc"))
