"""The engines whose steps a view draws, each apart from the others."""

from typing import NamedTuple

from tracekit.diagnosis.facts import GET_SERVER_SPANS, GET_STEPS
from tracekit.model.abilities import Ability
from tracekit.model.instances import REQUEST_TRACES, all_can, kinds
from tracekit.present.sentences import word
from tracekit.present.views.page import Context
from tracekit.sources import engine_named
from tracekit.store.database import Connection, quote, rows, value

TIME_BINS = 360
_MOST_ENGINES = 4


class Engine(NamedTuple):
    instance: str
    name: str
    role: str | None
    token_budget: int | None
    num_blocks: int | None

    @property
    def title(self) -> str:
        return f"the {self.role} worker {self.name}" if self.role in ("prefill", "decode") else self.name

    @property
    def condition(self) -> str:
        return f"instance = {quote(self.instance)}"


def engines_shown(context: Context) -> list[Engine]:
    """Those with steps in the selection, the one that lost most first. A picked request is shown with its own."""
    picked = context.scope.selection.request_no
    own = (
        "" if picked is None else f"WHERE step_no IN (SELECT first_step_no FROM _stretches WHERE request_no = {picked})"
    )
    query = f"""
        SELECT instance, name, role, token_budget, num_blocks FROM _instances JOIN _instance_names USING (instance)
        WHERE instance IN (SELECT instance FROM chosen_steps {own}) ORDER BY list_position(?, instance), name
    """
    ranking = [one["instance"] for one in context.diagnosis.instances]
    found = [Engine(**one) for one in rows(context.db, context.scope.narrow(query.strip()), ranking)]
    if len(found) > _MOST_ENGINES:
        others = f"Of {len(found):,} engines, these {_MOST_ENGINES} lost most. For another, select its instance."
        context.page.say(others, css_class="tk-hint")
    return found[:_MOST_ENGINES]


def why_empty(context: Context, ability: Ability, what: str) -> str:
    """For a view of steps that found none, or none with `what`."""
    db, picked = context.db, context.scope.selection.request_no
    if not (all_can(db, ability) and value(db, "SELECT EXISTS (FROM steps)")):
        return f"These spans do not record {what}. {how_to_record(db, ability)}"
    if picked is not None and not value(db, "SELECT EXISTS (FROM _stretches WHERE request_no = ?)", picked):
        return "This request ran in no step that the trace holds. Pick another."
    if value(db, context.scope.narrow("SELECT EXISTS (FROM chosen_steps)")):
        return f"The steps in the selection do not record {what}."
    return "No engine step is in the selection: the engine was idle, or its step spans are missing. Widen it."


def how_to_record(db: Connection, ability: Ability) -> str:
    """What to do about the instances that lack it."""
    kind = min(kinds(db), key=lambda one: one.can(ability))
    engine = engine_named(kind.engine)
    if kind.engine is None:
        return word(GET_SERVER_SPANS)
    if kind.can(Ability.STEPS) or kind.source == REQUEST_TRACES:
        return word(GET_STEPS)
    if engine.has_plug_in or ability == Ability.TOKEN_TIMES:
        return engine.see_more
    if ability == Ability.KV_USE:
        return f"See {engine.kv_gauges}."
    return "For that, trace vLLM with our plug-in, or our own engine."
