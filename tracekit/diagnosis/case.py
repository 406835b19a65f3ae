"""What a cause's module is handed, and the questions that several of them ask."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracekit import database
from tracekit.database import Connection
from tracekit.diagnosis.engines import engine_of
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.diagnosis.targets import Targets
from tracekit.wording import duration

MAX_CULPRITS = 5
OVERLOAD_SHARE = 0.85
REPLICA_COST = "Another replica costs a device; a rate limit turns waiting into refusals."
# A handful of prompts close together is a burst, and says nothing of a rate.
_MIN_PROMPTS_FOR_LOAD = 20


@dataclass(frozen=True)
class Case:
    """One cause in one run. `db` holds the tables of sql/charges.sql."""

    db: Connection
    targets: Targets
    cause: str
    cost_ns: int
    all_causes: frozenset[str]
    """Every cause found, so that two findings do not pull one setting both ways."""

    def row(self, query: str, *parameters: object) -> dict[str, Any]:
        return database.row(self.db, query, *parameters)

    def rows(self, query: str, *parameters: object) -> list[dict[str, Any]]:
        return database.rows(self.db, query, *parameters)

    @cached_property
    def details(self) -> dict[str, int]:
        """The cost by the way it arose, largest first."""
        query = "SELECT detail, sum(ns)::BIGINT AS ns FROM _charges WHERE cause = ? GROUP BY ALL ORDER BY 2 DESC"
        return {found["detail"]: found["ns"] for found in self.rows(query, self.cause)}

    @property
    def main_detail(self) -> str:
        return next(iter(self.details))

    @cached_property
    def engine(self) -> dict[str, Any]:
        """The settings and cost model of the instance that lost most time to this cause."""
        return self.row(
            """
            FROM _instances LEFT JOIN _yardsticks USING (instance) LEFT JOIN cost_models USING (instance)
            WHERE instance = (
                SELECT if(stage = 'ttft', instance, coalesce(last_instance, instance)) AS host
                FROM _charges JOIN _requests USING (request_no) LEFT JOIN (
                    SELECT request_no, arg_max(instance, since_ns) AS last_instance FROM _stays GROUP BY request_no
                ) USING (request_no)
                WHERE cause = ? GROUP BY host ORDER BY sum(ns) DESC, host LIMIT 1
            )
            """,
            self.cause,
        )

    @cached_property
    def victims(self) -> list[dict[str, Any]]:
        """The requests that lost most to this cause, each with `lost_ns` and `num_victims`."""
        return self.rows(
            """
            SELECT request.*, lost_ns, count(*) OVER () AS num_victims
            FROM _requests AS request
            JOIN (SELECT request_no, sum(ns) AS lost_ns FROM _charges WHERE cause = ? GROUP BY ALL) USING (request_no)
            ORDER BY lost_ns DESC, request_no LIMIT ?
            """,
            self.cause,
            MAX_CULPRITS,
        )

    @cached_property
    def prompt_load(self) -> float:
        """The estimated share of the engine's time that prompts needed, over the time in which they arrived."""
        load = self.row(
            """
            SELECT sum(fresh_ns + avoidable_ns) / (
                SELECT nullif(max(start_ns) - min(start_ns) - _idle_ns($1), 0) FROM requests WHERE instance = $1
            ) AS share, count(DISTINCT request_no) AS prompts
            FROM _prompt_costs SEMI JOIN (FROM requests WHERE instance = $1) AS own USING (request_no)
            """,
            self.engine["instance"],
        )
        return float(load["share"] or 0) if load["prompts"] >= _MIN_PROMPTS_FOR_LOAD else 0.0

    def flag(self, name: str) -> str:
        """This engine's own flag for one of our settings."""
        return engine_of(self.db).flags.get(name, name)

    def setting(self, name: str) -> str:
        """A flag, with its present value if the trace records it."""
        unit = " blocks" if name == "num_blocks" else ""
        where = f" on the {self.engine['role']} worker" if self.engine["role"] in ("prefill", "decode") else ""
        return self.flag(name) + where + ("" if self.engine[name] is None else f" (now {self.engine[name]}{unit})")

    def finding(
        self, summary: str, evidence: list[Evidence], culprits: list[dict[str, Any]], advice: str, trade_off: str
    ) -> Finding:
        worst = self.victims[0]
        worst_hit = Evidence(
            f"Worst hit: {worst['request_id']} lost {duration(worst['lost_ns'])} to this.",
            [worst["span_id"]],
            "estimated",
        )
        return Finding(
            cause=self.cause,
            summary=summary,
            cost_ns=self.cost_ns,
            evidence=[*evidence, worst_hit],
            culprits=[culprit["request_id"] for culprit in culprits],
            advice=advice,
            trade_off=trade_off,
        )


def span_ids(found: list[dict[str, Any]]) -> list[str]:
    return [item["span_id"] for item in found if item["span_id"]]
