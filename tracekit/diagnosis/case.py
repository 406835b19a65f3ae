"""What a cause is handed when it is asked to explain itself, and the questions that several of them ask."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracekit.diagnosis.facts import GET_STEPS, Advice, Blame, Fact, Observation, first_few
from tracekit.diagnosis.scene import Scene
from tracekit.diagnosis.targets import Targets
from tracekit.model.abilities import Ability
from tracekit.model.instances import REQUEST_TRACES
from tracekit.sources import engine_named
from tracekit.sources.source import Engine
from tracekit.store import database
from tracekit.store.database import Connection

Row = dict[str, Any]

MAX_CULPRITS = 5
# A prompt that cost others this much less than the worst did is a bystander.
CULPRIT_SHARE = 0.1
REPLICA_COST = Fact("Another replica costs a device; a rate limit turns waiting into refusals.")
FETCH_STEPS = Advice(GET_STEPS, Fact("A fuller trace is larger."), is_setting=False)
WORSE_ANSWERS = Fact("Shorter prompts and smaller models can give worse answers; a faster device costs more.")

PROMPT_TOKENS = Blame(
    "SELECT request_no, input_tokens - coalesce(cached_tokens, 0) - coalesce(remote_tokens, 0) AS weight "
    "FROM _suspects",
    "{who} sent {share} of the prompt tokens",
    is_load=True,
)
SLOT_TIME = Blame(
    "SELECT request_no, end_ns - admitted_ns AS weight FROM _suspects JOIN _admissions USING (request_no)",
    "{who} held {share} of the slots",
    is_load=True,
)

_OVERLOAD_SHARE = 0.85
# A handful of prompts close together is a burst, and says nothing of a rate.
_MIN_PROMPTS_FOR_LOAD = 20
# So are any number that arrive within less than this many times what one takes to serve.
BURST_SERVICES = 3


@dataclass(frozen=True)
class Case:
    """One cause in one selection. Its queries may use the public views, `_met_steps`, the tables of charges.sql,
    and the views of case.sql, which hold only the place and time of the case that was made last."""

    db: Connection
    targets: Targets
    cause: str
    cost_ns: int
    all_causes: frozenset[str]
    """Every cause found, so that two findings do not pull one setting both ways."""
    scene: Scene

    def __post_init__(self) -> None:
        self.db.execute("SET VARIABLE case_cause = ?", [self.cause])
        self.db.execute("SET VARIABLE case_instances = ?", [self.scene.instances])
        self.db.execute("SET VARIABLE case_episodes = ?", [[[one.start_ns, one.end_ns] for one in self.scene.episodes]])

    def row(self, query: str, *parameters: object) -> Row:
        return database.row(self.db, query, *parameters)

    def rows(self, query: str, *parameters: object) -> list[Row]:
        return database.rows(self.db, query, *parameters)

    def value(self, query: str, *parameters: object) -> Any:
        return database.value(self.db, query, *parameters)

    @cached_property
    def details(self) -> dict[str, int]:
        """The cost by delay, or for the queue by its reason if that is known. Largest first."""
        query = """
            SELECT coalesce(reason, delay), sum(ns)::BIGINT FROM _charges WHERE cause = ?
            GROUP BY ALL ORDER BY 2 DESC, 1
        """
        return dict(self.db.execute(query, [self.cause]).fetchall())

    @property
    def main_detail(self) -> str:
        return next(iter(self.details))

    @cached_property
    def instance(self) -> Row:
        """The one that lost most time to this cause: its columns in the views `instances` and `cost_models`."""
        query = """
            FROM _instances JOIN _instance_names USING (instance) LEFT JOIN _typical_steps USING (instance)
            LEFT JOIN cost_models USING (instance) WHERE instance = ?
        """
        return self.row(query, self.scene.instances[0])

    def names(self, instances: list[str]) -> list[str | Fact]:
        """What an operator calls them, or the first few of many."""
        query = """
            SELECT list(name ORDER BY list_position($1, instance)) FROM _instance_names
            WHERE list_contains($1, instance)
        """
        return first_few(self.value(query, instances))

    def can(self, ability: Ability) -> bool:
        """Of that instance."""
        return ability in self.instance["abilities"]

    @property
    def has_unseen_company(self) -> bool:
        """Whether requests that are not in the trace may have shared that instance's steps."""
        return bool(self.instance["source"] == REQUEST_TRACES)

    @property
    def engine(self) -> Engine:
        return engine_named(self.instance["engine"])

    def flag(self, name: str) -> str:
        """That engine's own flag for one of our settings."""
        return self.engine.flag(name)

    def setting(self, name: str) -> Fact:
        """A flag, with its present value if the trace records it."""
        role, now = self.instance["role"], self.instance[name]
        where = " on the {role} worker" if role in ("prefill", "decode") else ""
        present = "" if now is None else " (now {now} blocks)" if name == "num_blocks" else " (now {now})"
        return Fact("{flag}" + where + present, flag=self.flag(name), role=role, now=now)

    @cached_property
    def victims(self) -> list[Row]:
        """The requests that lost most to this cause, each with `lost_ns`."""
        return self.rows(
            """
            SELECT request.*, lost_ns
            FROM _requests AS request
            JOIN (SELECT request_no, sum(ns) AS lost_ns FROM _case_charges GROUP BY ALL) USING (request_no)
            ORDER BY lost_ns DESC, request_no LIMIT ?
            """,
            MAX_CULPRITS,
        )

    @property
    def num_victims(self) -> int:
        return int(self.value("SELECT count(DISTINCT request_no) FROM _charges WHERE cause = ?", self.cause))

    @property
    def victims_as_evidence(self) -> Observation:
        """For when the trace shows no more than who bore the cost."""
        return Observation(Fact("These requests lost most."), span_ids(self.victims), "estimated")

    def losses(self, wording: dict[Any, str]) -> list[Fact]:
        """Each detail's share of the cost, followed by its words."""
        return [Fact("{share} " + wording[detail], share=ns / self.cost_ns) for detail, ns in self.details.items()]

    @cached_property
    def overload_share(self) -> float | None:
        """The estimated share of the instance's time that prompts needed while they arrived, if that is too much."""
        load = self.row(
            """
            WITH own AS (
                FROM _requests WHERE instance = $1
                    AND request_no IN (SELECT request_no FROM _selected UNION ALL FROM _bystanders)
            )
            SELECT sum(fresh_ns + avoidable_ns) / (
                SELECT nullif(max(start_ns) - min(start_ns) - _idle_ns($1), 0) FROM own
            ) AS share, count(DISTINCT request_no) AS prompts, (
                SELECT (max(start_ns) - min(start_ns)) / median(end_ns - first_step_ns) FROM own
            ) AS services
            FROM _prompt_costs SEMI JOIN own USING (request_no)
            """,
            self.instance["instance"],
        )
        has_rate = load["prompts"] >= _MIN_PROMPTS_FOR_LOAD and (load["services"] or 0) >= BURST_SERVICES
        return float(load["share"]) if has_rate and (load["share"] or 0) >= _OVERLOAD_SHARE else None

    def outsized_culprits(self, cost: str) -> list[Row]:
        """Without steps: of the outsized prompts, those that cost the selection most, by the SQL expression `cost`."""
        return self.rows(
            f"""
            FROM _overlap_harm('_selected', 0, 9223372036854775807) JOIN _requests USING (request_no)
            JOIN (SELECT request_no, ns AS prefill_ns FROM _ledger WHERE phase = 'prefill') USING (request_no)
            SEMI JOIN _suspects USING (request_no)
            WHERE request_no IN (SELECT request_no FROM _piece_shares WHERE sort = 'outsized')
            QUALIFY {cost} >= ? * max({cost}) OVER () ORDER BY {cost} DESC, request_no LIMIT ?
            """,
            CULPRIT_SHARE,
            MAX_CULPRITS,
        )


def add_replica(why: Fact) -> Advice:
    return Advice(why, REPLICA_COST, needs_replica=True)


def span_ids(found: list[Row]) -> list[str]:
    return [item["span_id"] for item in found if item["span_id"]]


def request_ids(found: list[Row]) -> list[str]:
    return [item["request_id"] for item in found]


def with_length(request: Row) -> Fact:
    length = "" if request["input_tokens"] is None else " ({input_tokens:prompt token})"
    return Fact("{request_id}" + length, **request)
