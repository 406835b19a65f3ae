"""What a diagnosis finds, as values. Nothing here is text yet: present/sentences.py words it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

Settings = dict[str, Any]
"""As `whatif` takes them."""
Outcome = Literal["found", "clear", "cannot_tell"]


class Fact:
    """Values, and the sentence that they go into. A value's name says what kind it is.

        Fact("{streams:stream} lost {lost_ns}, {lost_share} of their time.", streams=3, lost_ns=1.5e9, lost_share=0.2)

    reads "3 streams lost 1.50 s, 20% of their time." A name may also end in `_bytes`, or in `_at_ns` for a time since
    the epoch. A list reads "a, b and c", and a value may be another fact or a `Period`. Text from a trace is only ever
    a value, never part of the template.
    """

    def __init__(self, template: str, /, **values: Any) -> None:
        self.template = template
        self.values = values

    def __repr__(self) -> str:
        return f"Fact({self.template!r}, **{self.values!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fact) and (self.template, self.values) == (other.template, other.values)

    def __hash__(self) -> int:
        return hash(self.template)


@dataclass(frozen=True)
class Period:
    """Since the epoch. It reads "14:02:10 to 14:02:41 UTC"."""

    start_ns: int
    end_ns: int


def first_few(names: list[str], most: int = 3) -> list[str | Fact]:
    """Reads "a, b, c and 12 more"."""
    return [*names] if len(names) <= most + 1 else [*names[:most], Fact("{number:,} more", number=len(names) - most)]


def paragraph(*facts: Fact | None) -> Fact:
    """One after another, less those that are None."""
    return Fact("{facts}", facts=tuple(filter(None, facts)))


@dataclass(frozen=True)
class Observation:
    fact: Fact
    span_ids: list[str] = field(default_factory=list)
    basis: Literal["measured", "estimated"] = "measured"


@dataclass(frozen=True)
class Advice:
    move: Fact
    price: Fact
    """What following it will make worse."""
    needs_replica: bool = False
    """By estimate, any setting would only move the wait."""
    is_setting: bool = True
    """For a cause with `moves`: whether this is about an engine setting, and so stands or falls by a replay."""
    otherwise: "Advice | None" = None
    """What to do if no setting helps, where that is not to add replicas."""


@dataclass(frozen=True)
class Blame:
    """How a cause's blame is shared among requests, so that their labels can be weighed."""

    weights: str
    """SQL that gives `request_no` and `weight`. `_suspects` has the requests of the finding's place and time."""
    deed: str
    """What a label did with its share of that weight, such as "{who} sent {share} of the prompt tokens"."""
    is_load: bool = False
    """Whether it would help to limit whoever has most of it."""
    is_of_instances: bool = False
    """Whether the labels to weigh are those of the requests' instances, such as a version."""


@dataclass(frozen=True)
class Group:
    """The requests that have one value of a label."""

    attribute: str
    value: str | None
    """None stands for those that lack the label."""
    share: float
    """Of the finding's blame, or of its loss."""
    usual_share: float
    """Of the requests at other times, or if there are too few of those, of all."""


@dataclass(frozen=True)
class Explanation:
    """What a cause has to say for itself."""

    summary: Fact
    evidence: list[Observation]
    culprits: list[str]
    """Request ids, worst first. Empty when no request is more at fault than another."""
    advice: Advice
    blame: Blame | None = None


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    """A change that was tried by replaying the trace. Each `before` is measured, and the rest is predicted."""

    settings: Settings
    """As `whatif` takes them."""
    flags: str
    """As the engine takes them."""
    effects: dict[str, dict[str, float]]
    """By metric, `before` and `after`, which may lie from `low` to `high`."""
    better: list[str]
    worse: list[str]
    """The metrics that move by a tenth or more, and whose range leaves no doubt which way."""
    within_target: dict[str, float] | None
    """The share of requests, `before` and `after`, if any target was given."""
    warnings: list[str]


@dataclass(frozen=True)
class FoundCause:
    cause: str
    cost_ns: int
    explanation: Explanation
    instances: list[str]
    """Worst first."""
    period: Period | None
    """None for series that have no clock."""
    culprit_groups: list[Group] = field(default_factory=list)
    victim_groups: list[Group] = field(default_factory=list)
    other_move: Fact | None = None
    """What can be done about a culprit group, whatever the advice."""
    recommendation: Recommendation | None = None


class CheckId(Enum):
    """In the order in which they are asked."""

    WHOLE_TRACE = auto()
    INSIDE_ENGINE = auto()
    DEVICE = auto()
    ONE_REQUEST = auto()
    COHORTS = auto()
    LOAD = auto()
    STREAMS = auto()
    KV = auto()
    POOLS = auto()


@dataclass(frozen=True)
class Answer:
    """What a check found or ruled out."""

    outcome: Outcome
    summary: Fact


@dataclass(frozen=True, kw_only=True)
class Report:
    verdict: Fact
    causes: list[FoundCause]
    """Costliest first."""
    checks: dict[CheckId, Answer]
    metrics: dict[str, Any]
    instances: list[dict[str, Any]]
    attainment: dict[str, Any] | None
    problems: list[Fact]
    cannot_tell: list[Fact]


PREDICTED = Fact("Predicted by a what-if, not measured.")
GET_STEPS = Fact(
    "Fetch the engine's steps too, which are in traces of their own: tracekit pull URL --trace-id ID, or --since T. "
    "If a sampler dropped them, read the engine's own span file."
)
GET_SERVER_SPANS = Fact(
    "Record the server's spans too (tracekit serve --out, or tracekit collect), and diagnose a folder that holds both."
)
