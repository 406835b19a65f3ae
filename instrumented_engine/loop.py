"""One iteration of the engine: schedule, execute, update, record.

The executor and the clock are passed in, so the same loop runs a model or a cost function.
"""

from collections.abc import Callable
from typing import NamedTuple

from instrumented_engine.clock import Clock
from instrumented_engine.records import Departure, Recorder, Status, Step, StepTimes
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence


class Execution(NamedTuple):
    token_ids: list[int]
    """One for each member that `samples`."""
    times: StepTimes = StepTimes()


Executor = Callable[[Plan], Execution]


class EngineLoop:
    def __init__(self, scheduler: Scheduler, execute: Executor, clock: Clock, record: Recorder | None) -> None:
        self.scheduler = scheduler
        self._execute = execute
        self._clock = clock
        self._record = record
        self._next_step_id = 0
        self.is_blocked = False
        """Whether nothing could run last time, for the blocks that parked sequences hold. Only news changes that."""
        self._blocked_step: Step | None = None
        self.stepped_ns = 0

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting) and not self.is_blocked

    def step(self) -> list[Sequence]:
        """Run one step and return the sequences that gained a token. Pass finished ones to `retire`."""
        start_ns = self._clock()
        plan = self.scheduler.schedule()
        scheduled_ns = self._clock()
        token_ids, times = self._execute(plan) if plan.seqs else Execution([])
        advanced = self.scheduler.update(plan, token_ids)
        self.stepped_ns = self._clock()
        self.is_blocked = not plan.seqs and not plan.preemptions
        if self._record and self.is_blocked:
            self._blocked_step = self._describe(plan, start_ns, scheduled_ns, times)
        elif self._record:
            self._record(self._describe(plan, start_ns, scheduled_ns, times))
        self._next_step_id += 1
        return advanced

    def end_blockage(self) -> None:
        """Call on any news. A blockage is recorded as an empty step, which gives those who waited their reason."""
        step, self._blocked_step, self.is_blocked = self._blocked_step, None, False
        if step and self._record:
            self._record(step._replace(end_ns=self._clock()))

    def retire(self, seq: Sequence, status: Status = "ok", error: str | None = None) -> None:
        """Take a sequence out between steps, whether it finished or not, and free its blocks."""
        self.scheduler.remove(seq)
        if self._record:
            self._record(Departure(seq.key, self._clock(), status, seq.finish_reason, seq.output, error))

    def _describe(self, plan: Plan, start_ns: int, scheduled_ns: int, times: StepTimes) -> Step:
        return Step(
            step_id=self._next_step_id,
            start_ns=start_ns,
            end_ns=self.stepped_ns,
            keys=plan.keys,
            kinds=plan.kinds,
            new_tokens=plan.new_tokens,
            context_tokens=plan.context_tokens,
            output_tokens=plan.samples,
            preemptions=plan.preemptions,
            num_waiting=len(self.scheduler.waiting),
            wait_reason=plan.wait_reason,
            kv_blocks_used=self.scheduler.kv.pool.num_used,
            schedule_ns=scheduled_ns - start_ns,
            times=times,
        )
