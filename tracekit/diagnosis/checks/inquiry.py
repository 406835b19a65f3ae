"""What a check is handed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from tracekit.diagnosis.contrast import Contrast
from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.diagnosis.targets import Targets
from tracekit.store.database import Connection

NEEDS_SERVER = Answer("cannot_tell", Fact("That needs the server's spans."))
UNSEEN_COMPANY = Answer("cannot_tell", Fact("What else ran in these requests' steps is not in the trace."))
# A wait of this many decode steps is one that a user would notice.
NOTABLE_STEPS = 5

_GRAVEST_FIRST = ("found", "cannot_tell", "clear")


@dataclass(frozen=True, kw_only=True)
class Inquiry:
    db: Connection
    targets: Targets
    causes: frozenset[str]
    """Those that were found."""
    problems: list[Fact]
    contrast: Contrast | None
    instances_by_method: dict[str, list[str]]
    """The selected ones, by how their ledger was booked: `steps`, `overlap` or `client`."""

    @property
    def is_client_only(self) -> bool:
        return "client" in self.instances_by_method

    def by_method(self, **checks: Callable[[Self], Answer]) -> Answer:
        """In a mixed fleet, each part is answered as well as it can be, and what is clear of one is not of all."""
        answers = {method: checks[method](self) for method in checks if method in self.instances_by_method}
        if len(answers) == 1:
            return next(iter(answers.values()))
        parts = (on_instances(self.instances_by_method[method], answer.summary) for method, answer in answers.items())
        return Answer(min((a.outcome for a in answers.values()), key=_GRAVEST_FIRST.index), paragraph(*parts))


def on_instances(instances: list[str], fact: Fact) -> Fact:
    return Fact("On {instances}: {fact}", instances=instances, fact=fact)
