"""Speculative decoding in a replay. What is drafted and accepted rests on a request's text, so it stays as recorded."""

from collections import abc
from collections.abc import Callable, Iterator
from itertools import compress, cycle

from instrumented_engine.scheduling.kv_manager import KVManager
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from tracekit.store.database import Connection

Drafts = abc.Sequence[tuple[int, int, int]]
"""A request's decoding, in order: how many steps, and the tokens that each ran and gave. Empty if it never drafted."""

_DRAFTS = """
    SELECT
        request_no,
        list((last_step_no - first_step_no + 1, greatest(new_tokens, 1), output_tokens) ORDER BY first_step_no)
    FROM _stretches WHERE kind = 'decode' AND request_no IN (SELECT unnest(?::VARCHAR::BIGINT[]))
    GROUP BY request_no HAVING max(new_tokens) > 1 AND max(output_tokens) > 0
"""


def read_drafts(db: Connection, request_nos: list[int]) -> dict[int, Drafts]:
    return dict(db.execute(_DRAFTS, [str(request_nos)]).fetchall())


class DraftingScheduler(Scheduler):
    """While a step is planned, a stream's drafts count among its tokens, so that they take budget and blocks."""

    def __init__(
        self,
        limits: Limits,
        kv: KVManager,
        drafts_of: Callable[[int], Drafts],
        on_accepting: Callable[[Sequence, int], None],
    ) -> None:
        super().__init__(limits, kv)
        self._drafts_of, self._on_accepting = drafts_of, on_accepting
        self._scripts: dict[int, Iterator[tuple[int, int]]] = {}
        self._next: dict[int, tuple[int, int]] = {}
        """By key, the tokens that its next decode step runs and gives."""

    def schedule(self) -> Plan:
        lengths = {seq: len(seq.token_ids) for seq in self.running if seq.kind == "decode"}
        for seq, length in lengths.items():
            if seq.key not in self._next:
                self._scripts[seq.key] = _step_by_step(self._drafts_of(seq.key))
                self._next[seq.key] = next(self._scripts[seq.key])
            room = seq.num_prompt_tokens + seq.params.max_tokens - length - 1
            seq.token_ids += seq.token_ids[-1:] * min(self._next[seq.key][0] - 1, room)
        plan = super().schedule()
        for seq, length in lengths.items():
            del seq.token_ids[length:]
        plan.samples = [samples or kind == "decode" for samples, kind in zip(plan.samples, plan.kinds, strict=True)]
        return plan

    def update(self, plan: Plan, sampled: list[int]) -> list[Sequence]:
        made = list(map(int, plan.samples))
        token_ids = iter(sampled)
        for number, (seq, kind, new) in enumerate(zip(plan.seqs, plan.kinds, plan.new_tokens, strict=True)):
            token_id = next(token_ids) if plan.samples[number] else 0
            if kind == "decode" and seq.key in self._next:
                made[number] = min(self._next[seq.key][1], new)
                self._next[seq.key] = next(self._scripts[seq.key])
                self._on_accepting(seq, max(made[number] - 1, 0))
            else:
                seq.num_computed_tokens += new - made[number]
            for _ in range(made[number]):
                seq.num_computed_tokens += 1
                seq.append(token_id)
        plan.samples = made  # type: ignore[assignment]  # The step's record takes them as its output tokens.
        return list(compress(plan.seqs, made))

    def remove(self, seq: Sequence) -> None:
        self._scripts.pop(seq.key, None)
        self._next.pop(seq.key, None)
        super().remove(seq)


def _step_by_step(drafts: Drafts) -> Iterator[tuple[int, int]]:
    """It starts again if the budget has cut some drafts, so that the request needs more steps than it did."""
    return cycle([(new, made) for steps, new, made in drafts for _ in range(steps)] or [(1, 1)])
