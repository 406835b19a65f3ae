"""What a source declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tracekit.model.abilities import Ability

Phases = Mapping[str, tuple[str, ...]]
"""The phases of the ledger that can be seen, each with the unseen phases that may be hidden inside it."""


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    """As in the view `instances`."""
    title: str
    flags: Mapping[str, str] = field(default_factory=dict)
    """By our name for the setting, such as `token_budget`. For a switch, the words that turn it on."""
    kv_gauges: str = "the engine's own metrics"
    """Where else it shows KV use and preemptions."""
    see_more: str = ""
    """How to record the steps and token times that its own spans leave out."""
    has_plug_in: bool = False
    """Whether `see_more` gets all that our own spans hold."""
    budget_covers_slots: bool = False
    """Whether it refuses to start with a token budget below its limit on sequences."""

    def flag(self, setting: str) -> str:
        return self.flags.get(setting, setting)


@dataclass(frozen=True, kw_only=True)
class RequestSpan:
    """How to find the span that stands for a whole request. Each field is SQL over the columns of `spans`."""

    name: str
    """A condition on `name` alone, so that a store without such spans is not searched further."""
    condition: str = "true"
    request_id: str = "_text(attributes, 'gen_ai.request.id')"
    """The id that its client knows it by."""
    companions: str = "false"
    """Holds for other spans of the same engine, if some of its processes emit no request span."""


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str
    """Also the name of a run that was given none."""
    engine: Engine | None
    """None for a client."""
    request_span: RequestSpan | None
    """None for our own two kinds of request span, which catalog.sql finds."""
    sql: str
    """Fills the tables of model/schema.sql. `_own_requests` has its request spans, and `_spans` all of the run's."""
    abilities: frozenset[Ability]
    """At most. An instance loses those for which its spans hold nothing."""
    phases: Phases
    other_phases: Mapping[str, Phases] = field(default_factory=dict)
    """In place of `phases`, for an instance that has a request for which the SQL condition holds."""
    omits: str = "those aborted, refused or still open"
    """The requests that leave no span."""
