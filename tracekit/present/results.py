"""What a diagnosis returns. `tracekit diagnose --json` prints the same fields."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tracekit.diagnosis.facts import Group, Recommendation


@dataclass(frozen=True)
class Evidence:
    text: str
    span_ids: list[str] = field(default_factory=list)
    basis: Literal["measured", "estimated"] = "measured"


@dataclass(frozen=True, kw_only=True)
class Finding:
    cause: str
    summary: str
    cost_ns: int
    """Request time in excess of the baseline. No nanosecond counts toward two causes."""
    evidence: list[Evidence]
    culprits: list[str]
    """Request ids, worst first. Empty when no request is more at fault than another."""
    advice: str
    trade_off: str
    """What following the advice will make worse."""
    recommendation: Recommendation | None = None
    """The change that was replayed, and what it did."""
    settings: dict[str, Any] | None = None
    """The engine settings that the advice changes, as `whatif` takes them. Each has been replayed."""
    instances: list[str] = field(default_factory=list)
    """Where its cost fell, worst first."""
    start_ns: int | None = None
    """Since the epoch: the onset of the period that holds its cost."""
    end_ns: int | None = None
    culprit_groups: list[Group] = field(default_factory=list)
    """Labels that hold far more of the blame than of the usual traffic, strongest first."""
    victim_groups: list[Group] = field(default_factory=list)
    """Likewise, of the loss."""


@dataclass(frozen=True)
class Check:
    """One step of the diagnosis order, and what it found or ruled out."""

    name: str
    outcome: Literal["found", "clear", "cannot_tell"]
    summary: str


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    verdict: str
    findings: list[Finding]
    """Costliest first. A healthy run has none."""
    checks: list[Check]
    metrics: dict[str, Any]
    targets: dict[str, Any] | None
    """Attainment, if any target was given."""
    problems: list[str]
    """Damage to the trace."""
    cannot_tell: list[str]
    instances: list[dict[str, Any]] = field(default_factory=list)
    """A row for each, the one that lost most first."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
