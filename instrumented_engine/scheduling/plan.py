"""The scheduler's decision for one step, with its reasons, as plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from instrumented_engine.records import Kind, Preemption, WaitReason
from instrumented_engine.scheduling.sequence import Sequence


class Member(NamedTuple):
    seq: Sequence
    kind: Kind
    context_tokens: int
    new_tokens: int
    samples: bool
    """Whether this step reaches the sequence's last known token, and so yields the next."""


@dataclass
class Plan:
    """Its members are kept as columns, which a step's record can share without copying."""

    budget_left: int
    seqs: list[Sequence] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    kinds: list[Kind] = field(default_factory=list)
    context_tokens: list[int] = field(default_factory=list)
    new_tokens: list[int] = field(default_factory=list)
    samples: list[bool] = field(default_factory=list)
    preemptions: list[Preemption] = field(default_factory=list)
    wait_reason: WaitReason = "none"

    @property
    def members(self) -> list[Member]:
        return list(map(Member, self.seqs, self.kinds, self.context_tokens, self.new_tokens, self.samples))

    def add(self, seq: Sequence, new_tokens: int) -> None:
        assert 0 < new_tokens <= self.budget_left
        self.budget_left -= new_tokens
        self.seqs.append(seq)
        self.keys.append(seq.key)
        self.kinds.append(seq.kind)
        self.context_tokens.append(seq.num_computed_tokens)
        self.new_tokens.append(new_tokens)
        self.samples.append(new_tokens == seq.num_pending_tokens)
