"""The real diagnosis, of a few replicas' last minutes, as of one moment."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from tracekit.diagnosis.causes import CAUSES, cause_named
from tracekit.diagnosis.facts import Fact, paragraph
from tracekit.diagnosis.findings import finding
from tracekit.diagnosis.incidents import incidents
from tracekit.diagnosis.significance import significant_costs
from tracekit.diagnosis.targets import Targets
from tracekit.ledger.scope import Scope
from tracekit.present.sentences import word
from tracekit.sources.reading import read_run
from tracekit.sources.runs import RunChoice
from tracekit.store import digest
from tracekit.store.database import Connection, connect, explaining_shortage, value
from tracekit.store.files import attach_empty_store, drop_repeats
from tracekit.transport.watch.hangs import hangs
from tracekit.transport.watch.roster import Wanted
from tracekit.transport.watch.spool import Spool
from tracekit.transport.watch.state import SECOND_NS, Replica, Trouble, bare_id
from tracekit.transport.watch.weighing import Toll, allowing_for_the_queue, toll_of, weight

LEAST_WINDOW_NS, MOST_WINDOW_NS = 90 * SECOND_NS, 600 * SECOND_NS
# Steps of detail `changes` can be read only from a full list on, and a request may wait out a step that began earlier.
LEAD_IN_NS = 5 * SECOND_NS

_WINDOW_REQUESTS, _WINDOW_LIFETIMES = 150, 3
_MANY_UNSEEN = 10

_LOAD = """
    INSERT INTO store.spans BY NAME SELECT * EXCLUDE resource FROM ({spans});
    INSERT INTO store.resources
    SELECT resource_id, any_value(resource)::JSON::MAP(VARCHAR, JSON) FROM ({spans}) GROUP BY resource_id;
"""
# SGLang's instances have no resource of their own.
_INSTANCES = """
    SELECT instance, min(resource_id), [instance, name, pod, host]
    FROM (
        SELECT instance, resource_id FROM _run_resources
        UNION SELECT instance, resource_id FROM _request_spans JOIN _all_requests USING (trace_id, span_id)
    )
    JOIN _instance_names USING (instance) GROUP BY ALL
"""


class Outcome(NamedTuple):
    troubles: list[Trouble]
    """Worst first."""
    with_requests: set[str]
    """The subjects that had a selected request to judge by."""
    lacks_spans: bool = False


def window_ns(replicas: Sequence[Replica]) -> int:
    """Long enough to hold many whole requests of each."""

    def needed_ns(replica: Replica) -> float:
        ended = sum(vitals["requests"] for vitals in replica.vitals)
        lifetime_ns = fmean([vitals["request_ns"] for vitals in replica.vitals[-6:] if "request_ns" in vitals] or [0])
        kept_ns = replica.judged_ns - replica.vitals[0]["tick_ns"] if replica.vitals else 0
        return max(_WINDOW_REQUESTS * kept_ns / max(ended, 1), _WINDOW_LIFETIMES * lifetime_ns)

    return round(min(max(LEAST_WINDOW_NS, *map(needed_ns, replicas)), MOST_WINDOW_NS))


@dataclass
class Examiner:
    spool: Spool
    wanted: Wanted
    targets: Targets

    @explaining_shortage()
    def examine(
        self, subjects: dict[str, Replica], peers: list[Replica], clients: list[Replica], since_ns: int, as_of_ns: int
    ) -> Outcome:
        """Of the subjects' requests that arrived from `since_ns`, by the spans that had ended at `as_of_ns`."""
        replicas = [*subjects.values(), *peers]
        runs = tuple(dict.fromkeys(one.run for one in replicas if one.requested_ns > since_ns))
        resource_ids = [resource_id for one in (*replicas, *clients) for resource_id in one.resource_ids]
        if not (runs and (recent := self.spool.spans(resource_ids, since_ns - LEAD_IN_NS, as_of_ns))):
            return Outcome([], set())
        references = (self.spool.reference(name) for one in subjects.values() for name in one.references.values())
        with closing(attach_empty_store(connect())) as db:
            db.execute(_LOAD.format(spans=" UNION ALL ".join([recent, *references])))
            drop_repeats(db)
            digest.update(db)
            digest.expose(db, "the trace")
            read_run(db, "the trace", RunChoice(runs))
            if not (owners := dict(self._selected_instances(db, subjects))):
                return Outcome([], set())
            Scope(places=tuple(owners), since_ns=since_ns, labels=self.wanted.labels).apply(db)
            if not (served := value(db, "SELECT list(DISTINCT instance) FROM _picked")):
                return Outcome([], set())
            stalled = list(hangs(db, owners))
            found = [allowing_for_the_queue(db, one, as_of_ns) for one in incidents(db, self.targets)]
            hung = {instance for one in stalled for instance in one.instances}
            found = [one for one in found if one["cause"] != "unknown" or bare_id(one["instances"][0]) not in hung]
            tolls = [toll_of(db, one, as_of_ns) for one in found]
            troubles = [self._trouble(db, *pair, owners) for pair in zip(found, tolls, strict=True)]
            return Outcome(
                [one for one in (*stalled, *troubles) if one.replicas],
                {owners[instance] for instance in served if instance in owners},
                any(toll.unseen >= _MANY_UNSEEN for toll in tolls),
            )

    def _selected_instances(self, db: Connection, subjects: dict[str, Replica]) -> Iterator[tuple[str, str]]:
        """Each with its replica. `--instance` has already chosen among replicas, and here chooses within SGLang's."""
        keys = {resource_id: key for key, one in subjects.items() for resource_id in one.resource_ids}
        for instance, resource_id, names in db.execute(_INSTANCES).fetchall():
            if key := keys.get(resource_id):
                is_named = not {*self.wanted.places}.isdisjoint([*names, *subjects[key].places])
                if subjects[key].source != "sglang" or is_named or not self.wanted.places:
                    yield instance, key

    def _trouble(self, db: Connection, found: dict[str, Any], toll: Toll, owners: dict[str, str]) -> Trouble:
        names = {
            bare_id(one): bare_id(name) for one, name in zip(found["instances"], found["instance_names"], strict=True)
        }
        places: dict[str, Any] = {"instances": list(names), "instance_names": list(names.values())}
        trouble = Trouble(
            **found | places,
            replicas=list(dict.fromkeys(owners[one] for one in found["instances"] if one in owners)),
            weight=weight(found, toll),
        )
        if trouble.weight >= 1:
            trouble.summary, trouble.advice = map(word, self._explain(db, trouble))
        return trouble

    def _explain(self, db: Connection, trouble: Trouble) -> tuple[Fact, Fact]:
        if not trouble.cost_ns or (2 * trouble.unanswered > trouble.requests and trouble.cause == "unknown"):
            summary = "{unanswered:request} failed, were refused or were given up, and {missed:,} missed a target."
            advice = "See the engine's log, and the status messages of those requests' spans."
            return Fact(summary, unanswered=trouble.unanswered, missed=trouble.missed), Fact(advice)
        cause, all_causes = cause_named(trouble.cause), frozenset([trouble.cause, *significant_costs(db, CAUSES)])
        found = finding(db, self.targets, cause, trouble.cost_ns, all_causes, is_placed=False)
        return found.explanation.summary, paragraph(found.explanation.advice.move, found.other_move)
