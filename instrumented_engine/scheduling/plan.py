"""The scheduler's decision for one step, with its reasons, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from instrumented_engine.records import Kind, Preemption, WaitReason
from instrumented_engine.scheduling.sequence import Sequence


class Member(NamedTuple):
    seq: Sequence
    key: int
    kind: Kind
    context_tokens: int
    new_tokens: int
    samples: bool
    """Whether this step reaches the sequence's last known token, and so yields the next."""


@dataclass
class Plan:
    budget_left: int
    members: list[Member] = field(default_factory=list)
    preemptions: list[Preemption] = field(default_factory=list)
    wait_reason: WaitReason = "none"

    def add(self, seq: Sequence, new_tokens: int) -> None:
        assert 0 < new_tokens <= self.budget_left
        self.budget_left -= new_tokens
        samples = new_tokens == seq.num_pending_tokens
        self.members.append(Member(seq, seq.key, seq.kind, seq.num_computed_tokens, new_tokens, samples))
