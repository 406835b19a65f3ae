"""One engine on a virtual clock: its real loop and scheduler, with step times in place of a model."""

import heapq
import math
from array import array
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from instrumented_engine.loop import EngineLoop, Execution
from instrumented_engine.records import Pause, Recorder
from instrumented_engine.scheduling.kv_manager import KVManager
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from tracekit.model.step_cost import Shape
from tracekit.prediction.cruising import CruisingScheduler
from tracekit.prediction.drafting import DraftingScheduler
from tracekit.prediction.incident import Recorded
from tracekit.prediction.kv import RoomyPool
from tracekit.prediction.step_times import draws

Timer = Callable[[Shape, int, float], int]
"""A step's length, from its work, its start, and a draw for its noise."""


@dataclass
class Replayed:
    """One request in a replay. It has no tokens if it was refused."""

    recorded: Recorded
    arrival_ns: int
    own_token: int
    """What it generates, so that a later turn of its conversation finds the answer cached."""
    cached_tokens: int = 0
    token_times_ns: "array[int]" = field(default_factory=lambda: array("q"))

    @property
    def end_ns(self) -> int:
        return self.token_times_ns[-1] + self.recorded.delivery_ns if self.token_times_ns else self.arrival_ns


class Worker:
    """Like the engine's thread, it reads its inbox only between steps. A request's key is its place in `requests`."""

    def __init__(
        self,
        limits: Limits,
        kv: KVManager,
        requests: list[Replayed],
        timer: Timer,
        seed: int,
        record: Recorder | None,
        *,
        plans_ahead: bool = False,
    ) -> None:
        self.now_ns = 0
        self.pauses: deque[Pause] = deque()
        self.limited_ns = Counter[str]()
        """Time in steps, by the limit that kept work out of them."""
        self._requests, self._timer, self._record = requests, timer, record
        self._cruiser = None
        scheduler: Scheduler
        if any(one.recorded.drafts for one in requests):
            scheduler = DraftingScheduler(limits, kv, lambda key: requests[key].recorded.drafts, self._accept)
        elif record:  # A record lists every member.
            scheduler = Scheduler(limits, kv)
        else:
            needs_blocks = not isinstance(kv, RoomyPool)
            scheduler = self._cruiser = CruisingScheduler(
                limits, kv, needs_blocks=needs_blocks, on_waking=self._catch_up
            )
        self.loop = EngineLoop(scheduler, self._execute, lambda: self.now_ns, record)
        self._round_ends_ns = array("q", [0])
        self._inbox: list[tuple[int, int, Callable[[], None]]] = []
        self._order, self._draws = count(), {False: draws(seed), True: draws(seed)}
        self._limit = "none"
        self._plans_ahead, self._last_start_ns = plans_ahead, 0

    @property
    def next_ns(self) -> float:
        return self.now_ns if self.loop.has_work else max(self.now_ns, self._inbox[0][0]) if self._inbox else math.inf

    def post(self, at_ns: int, errand: Callable[[], None]) -> None:
        heapq.heappush(self._inbox, (at_ns, next(self._order), errand))

    def take_turn(self) -> list[Sequence]:
        """Returns those that were seen to gain a token."""
        self.now_ns = int(self.next_ns)
        while self.pauses and self.pauses[0].end_ns <= self.now_ns:  # It was idle meanwhile.
            self.pauses.popleft()
        read_ns = self._last_start_ns if self._plans_ahead and self.loop.has_work else self.now_ns
        self._last_start_ns = self.now_ns
        while self._inbox and self._inbox[0][0] <= read_ns:
            self.loop.end_blockage()
            heapq.heappop(self._inbox)[2]()
        advanced, cruiser = [], self._cruiser
        if cruiser and cruiser.try_coast():
            self._spend(Shape(*cruiser.sleepers, 0, 0, 0))
        elif self.loop.has_work:
            advanced = self.loop.step()
        if cruiser and cruiser.num_rounds == len(self._round_ends_ns):
            self._round_ends_ns.append(self.now_ns)
        return advanced

    def _catch_up(self, seq: Sequence, rounds: range) -> None:
        self._requests[seq.key].token_times_ns += self._round_ends_ns[rounds.start : rounds.stop]

    def _accept(self, seq: Sequence, num_drafts: int) -> None:
        self._requests[seq.key].token_times_ns.extend([self.now_ns] * num_drafts)

    def _execute(self, plan: Plan) -> Execution:
        decodes, context_tokens = self._cruiser.sleepers if self._cruiser else (0, 0)
        prompts = tokens = pairs = drafts = 0
        for kind, new, context in zip(plan.kinds, plan.new_tokens, plan.context_tokens, strict=True):
            if kind == "decode":
                decodes, context_tokens, drafts = decodes + 1, context_tokens + context, drafts + new - 1
            else:
                prompts, tokens, pairs = prompts + 1, tokens + new, pairs + new * (2 * context + new) // 2
        self._limit = "token_budget" if plan.wait_reason == "none" and not plan.budget_left else plan.wait_reason
        self._spend(Shape(decodes, context_tokens, prompts, tokens, pairs, drafts))
        sampled = (key for key, samples in zip(plan.keys, plan.samples, strict=True) if samples)
        return Execution([self._requests[key].own_token for key in sampled])

    def _spend(self, shape: Shape) -> None:
        step_ns = self._timer(shape, self.now_ns, next(self._draws[shape.prompt_seqs > 0]))
        self.limited_ns[self._limit if shape.prompt_seqs or self.loop.scheduler.waiting else "none"] += step_ns
        began_ns, self.now_ns = self.now_ns, self.now_ns + step_ns
        while self.pauses and self.pauses[0].start_ns < self.now_ns:
            start_ns, end_ns, reason = self.pauses.popleft()
            began_ns = max(start_ns, began_ns)
            self.now_ns += max(end_ns - began_ns, 0)
            if self._record:
                self._record(Pause(began_ns, end_ns, reason))
