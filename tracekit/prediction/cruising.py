"""The engine's scheduler, spared the streams that have nothing to decide. Its decisions are the same."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count

from instrumented_engine.scheduling.kv_manager import KVManager
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence


class CruisingScheduler(Scheduler):
    """A stream sleeps through the rounds of decoding in which it neither needs a block nor ends.

    Sleepers are in no plan: they are only counted. Those that sleep or have just woken are the head of `running`.
    Whenever the budget or the pool might not reach to all, all are woken, and the scheduler works as usual.
    """

    def __init__(
        self, limits: Limits, kv: KVManager, *, needs_blocks: bool, on_waking: Callable[[Sequence, range], None]
    ) -> None:
        super().__init__(limits, kv)
        self.num_rounds = 0
        self._needs_blocks, self._on_waking = needs_blocks, on_waking
        self._naps: dict[Sequence, int] = {}
        """The last round that each sleeper was awake for."""
        self._alarms: defaultdict[int, list[Sequence]] = defaultdict(list)
        self._places: dict[Sequence, int] = {}
        self._next_place = count()
        self._context_lead = 0
        self._is_round = self._is_queue_stuck = False

    @property
    def sleepers(self) -> tuple[int, int]:
        """How many decode unseen in the step just planned, and their context."""
        if not self._is_round:
            return 0, 0
        return len(self._naps), self._context_lead + len(self._naps) * self.num_rounds

    def try_coast(self) -> bool:
        """Takes a round in which nobody wakes and nobody can start, if the next is one. It needs no plan."""
        if not 0 < len(self._naps) == len(self.running) or self.num_rounds + 1 in self._alarms:
            return False
        if len(self.running) > self.limits.token_budget or (self.waiting and not self._is_queue_stuck):
            return False
        self.num_rounds += 1
        self._is_round = True
        return True

    def schedule(self) -> Plan:
        self._is_round = False
        plan = super().schedule()
        self._is_queue_stuck = plan.wait_reason in ("max_seqs", "kv_blocks", "policy") and not plan.preemptions
        return plan

    def update(self, plan: Plan, sampled: list[int]) -> list[Sequence]:
        advanced = super().update(plan, sampled)
        for seq in advanced if self.limits.role != "prefill" else ():
            if self._join_head(seq) and not seq.finish_reason:
                self._put_to_sleep(seq)
        return advanced

    def remove(self, seq: Sequence) -> None:
        self._places.pop(seq, None)
        self._is_queue_stuck = False
        super().remove(seq)

    def _continue_running(self, plan: Plan, seqs: list[Sequence]) -> None:
        if seqs is not self.running:
            return super()._continue_running(plan, seqs)
        self.num_rounds += 1
        self._is_round = True
        due = {seq for seq in self._alarms.pop(self.num_rounds, ()) if seq in self._naps}
        others = self.running[len(self._places) :]
        if not due and not others:
            due = set(self.running[:1])  # A plan may not be empty.
        for seq in due:
            self._wake(seq)
        awake = sorted(due, key=self._places.__getitem__) + others
        if len(self.running) > plan.budget_left or self._could_run_out(awake):
            for seq in list(self._naps):
                self._wake(seq)
            self._alarms.clear()
            self._places.clear()
            awake = self.running
        plan.budget_left -= len(self._naps)
        return super()._continue_running(plan, awake)

    def _could_run_out(self, awake: list[Sequence]) -> bool:
        if not self._needs_blocks:
            return False
        needed = sum(self.limits.blocks_for(len(seq.token_ids)) - len(seq.block_table) for seq in awake)
        return needed > self.kv.pool.num_free

    def _join_head(self, seq: Sequence) -> bool:
        if seq not in self._places and self.running[len(self._places)] is seq:
            self._places[seq] = next(self._next_place)
        return seq in self._places

    def _put_to_sleep(self, seq: Sequence) -> None:
        rounds = seq.params.max_tokens - (len(seq.token_ids) - seq.num_prompt_tokens)
        if self._needs_blocks:  # It is wanted when it starts a block, and when it fills one that may be reused.
            size, computed = self.limits.block_size, seq.num_computed_tokens
            rounds = min(
                rounds, -computed % size + 1, (-computed - 1) % size + 1 if self.limits.prefix_caching else size
            )
        self._naps[seq] = self.num_rounds
        self._context_lead += seq.num_computed_tokens - self.num_rounds - 1
        self._alarms[self.num_rounds + rounds].append(seq)

    def _wake(self, seq: Sequence) -> None:
        slept = range(self._naps.pop(seq) + 1, self.num_rounds)
        self._context_lead -= seq.num_computed_tokens - slept.start
        seq.token_ids += seq.token_ids[-1:] * len(slept)
        seq.num_computed_tokens += len(slept)
        self._on_waking(seq, slept)
