"""One iteration of the engine: schedule, execute, update, record.

The executor and the clock are passed in, so the same loop runs a model or a cost function.
"""

from collections.abc import Callable

from instrumented_engine.clock import Clock
from instrumented_engine.records import Departure, Recorder, Status, Step
from instrumented_engine.scheduling.plan import Member
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence

Executor = Callable[[list[Member]], list[int]]
"""Computes the members' new tokens; returns a sampled token for each member that `samples`."""


class EngineLoop:
    def __init__(self, scheduler: Scheduler, execute: Executor, clock: Clock, record: Recorder) -> None:
        self.scheduler = scheduler
        self._execute = execute
        self._clock = clock
        self._record = record
        self._next_step_id = 0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Sequence]:
        """Run one step and return the sequences that gained a token. Pass finished ones to `retire`."""
        start_ns = self._clock()
        plan = self.scheduler.schedule()
        scheduled_ns = self._clock()
        members = plan.members
        advanced = self.scheduler.update(plan, self._execute(members))
        self._record(
            Step(
                step_id=self._next_step_id,
                start_ns=start_ns,
                end_ns=self._clock(),
                keys=[member.seq.key for member in members],
                kinds=[member.kind for member in members],
                new_tokens=[member.new_tokens for member in members],
                context_tokens=[member.context_tokens for member in members],
                output_tokens=[int(member.samples) for member in members],
                preemptions=plan.preemptions,
                num_waiting=len(self.scheduler.waiting),
                wait_reason=plan.wait_reason,
                kv_blocks_used=self.scheduler.kv.pool.num_used,
                schedule_ns=scheduled_ns - start_ns,
            )
        )
        self._next_step_id += 1
        return advanced

    def retire(self, seq: Sequence, status: Status = "ok", error: str | None = None) -> None:
        """Take a sequence out between steps, whether it finished or not, and free its blocks."""
        self.scheduler.remove(seq)
        self._record(Departure(seq.key, self._clock(), status, seq.finish_reason, seq.output, error))
