"""Continuous batching: each step spends one token budget on the tokens that still lack KV."""

from collections import deque
from itertools import compress, islice

from instrumented_engine.records import Preemption, WaitReason
from instrumented_engine.scheduling.kv_manager import KVManager
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.sequence import Sequence


class Scheduler:
    """`running` is in admission order.

    A prompt that is cut short has used up the budget, so nothing is admitted behind it: only the
    last running sequence can be part-way through a prompt. Admission order thus puts decodes first,
    and the last sequence, which is the one to preempt, is never already in the plan.
    """

    def __init__(self, limits: Limits, kv: KVManager | None = None) -> None:
        self.limits = limits
        self.kv = kv or KVManager(limits)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.parked: set[Sequence] = set()
        """With separate pools: they hold blocks, and do not run, while their KV is on its way."""
        self.num_preemptions = 0
        self._static_batch: set[Sequence] = set()

    def add(self, seq: Sequence) -> None:
        assert self.limits.why_never_fits(seq.num_prompt_tokens, seq.params.max_tokens) is None
        self.waiting.append(seq)

    def remove(self, seq: Sequence) -> None:
        (self.parked if seq in self.parked else self.running if seq.block_table else self.waiting).remove(seq)
        self.kv.release(seq)
        assert self.running or self.parked or self.kv.pool.num_used == 0, "blocks leaked"

    def park(self, seq: Sequence) -> None:
        self.running.remove(seq)
        self.parked.add(seq)

    def try_reserve(self, seq: Sequence) -> WaitReason:
        """Parks a sequence that was prefilled elsewhere, with a slot and blocks to land in. Or says why not."""
        if len(self.running) + len(self.parked) >= self.limits.max_seqs:
            return "max_seqs"
        if self.waiting or not self.kv.has_room_for(seq, []):  # The preempted come back first.
            return "kv_blocks"
        self.kv.adopt(seq, [])
        self.kv.try_grow(seq, len(seq.token_ids))
        seq.num_computed_tokens = len(seq.token_ids) - 1
        self.parked.add(seq)
        return "none"

    def unpark(self, seq: Sequence) -> None:
        self.parked.remove(seq)
        self.running.insert(sum(other.kind == "decode" for other in self.running), seq)

    def schedule(self) -> Plan:
        plan = Plan(budget_left=self.limits.token_budget)
        if self.limits.policy == "decode_first":
            self._continue_running(plan, self.running)
            self._admit(plan)
        else:
            self._schedule_prompts_or_decodes(plan)
        if plan.preemptions:
            plan.wait_reason = "kv_blocks"
        assert plan.seqs or self.parked or not (self.running or self.waiting), "there is work, and the step is empty"
        return plan

    def update(self, plan: Plan, sampled: list[int]) -> list[Sequence]:
        """Apply an executed plan. Returns the sequences that gained a token, in the order of `sampled`."""
        for seq, new_tokens in zip(plan.seqs, plan.new_tokens, strict=True):
            seq.num_computed_tokens += new_tokens
        advanced = list(compress(plan.seqs, plan.samples))
        for seq, token_id in zip(advanced, sampled, strict=True):
            seq.append(token_id)
        return advanced

    def _schedule_prompts_or_decodes(self, plan: Plan) -> None:
        """`prefill_first` and `static`: streams only advance when there is no prompt to run."""
        if self.limits.policy == "static" and not self.running:
            self._static_batch = set(islice(self.waiting, self.limits.max_seqs))
        self._continue_running(plan, [seq for seq in self.running if seq.kind != "decode"])
        self._admit(plan)
        if not plan.seqs:
            self._static_batch.clear()
            self._continue_running(plan, self.running)

    def _continue_running(self, plan: Plan, seqs: list[Sequence]) -> None:
        for seq in list(seqs):
            was_preempted = not seq.block_table
            if was_preempted or plan.budget_left == 0:
                return
            new_tokens = min(seq.num_pending_tokens, plan.budget_left)
            while not self.kv.try_grow(seq, new_tokens):
                if self._preempt_youngest(plan, by=seq) is seq:
                    return
            plan.add(seq, new_tokens)

    def _preempt_youngest(self, plan: Plan, by: Sequence) -> Sequence:
        victim = self.running.pop()
        self.num_preemptions += 1
        plan.preemptions.append(Preemption(victim.key, by.key, victim.num_computed_tokens))
        self.kv.release(victim)
        victim.num_tokens_before_preemption = max(victim.num_tokens_before_preemption, victim.num_computed_tokens)
        victim.num_computed_tokens = 0
        self.waiting.appendleft(victim)
        return victim

    def _admit(self, plan: Plan) -> None:
        """First come, first served: the first request that cannot start holds up the rest."""
        while self.waiting and not plan.preemptions and plan.wait_reason == "none":
            plan.wait_reason = self._try_admit(plan, self.waiting[0])

    def _try_admit(self, plan: Plan, seq: Sequence) -> WaitReason:
        # The obstacles are in order of how long they last, so the reason given is the binding one.
        if len(self.running) + len(self.parked) * (self.limits.role == "decode") >= self.limits.max_seqs:
            return "max_seqs"
        if self.limits.policy == "static" and seq not in self._static_batch:
            return "policy"
        cached = self.kv.cached_prefix(seq)
        if not self.kv.has_room_for(seq, cached):
            return "kv_blocks"
        pending = len(seq.token_ids) - len(cached) * self.limits.block_size
        # A recomputation can outgrow the whole budget; it is split even with chunking off.
        may_split = self.limits.chunked_prefill or pending > self.limits.token_budget
        if plan.budget_left < (1 if may_split else pending):
            return "token_budget"

        self.running.append(self.waiting.popleft())
        self.kv.adopt(seq, cached)
        if seq.num_tokens_before_preemption == 0:
            seq.num_cached_tokens = seq.num_computed_tokens
        new_tokens = min(pending, plan.budget_left)
        grew = self.kv.try_grow(seq, new_tokens)
        assert grew
        plan.add(seq, new_tokens)
        return "none"
