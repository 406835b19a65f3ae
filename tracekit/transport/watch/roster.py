"""Which replica each resource belongs to, and which replicas are followed."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from tracekit.errors import TracekitError
from tracekit.sources import SOURCES
from tracekit.sources.runs import SeveralRuns
from tracekit.store.database import Connection, quote, rows
from tracekit.transport.watch.feeds import Complain
from tracekit.transport.watch.state import Replica, State, bare_id

_MOST_DEPARTED = 5000
_MOST_LISTED = 12

_FOREIGN = {source.name: source.request_span for source in SOURCES if source.request_span}
IS_REQUEST = " OR ".join(["name IN ('request', 'client_request')", *(f"({one.name})" for one in _FOREIGN.values())])
_SIGNS = {name: f"({one.name}) AND ({one.condition}) OR ({one.companions})" for name, one in _FOREIGN.items()}
_SOURCE_OF_SPAN = f"""
    CASE
        WHEN name IN ('request', 'request_arrived') AND attributes['tracekit.request.key'] IS NOT NULL
            OR name = 'engine_step' THEN 'tracekit'
        {" ".join(f"WHEN {sign} THEN {quote(name)}" for name, sign in _SIGNS.items())}
        WHEN name = 'client_request' AND _is_about_llm(attributes) THEN 'client'
    END
"""
# The runs and fleets are those of sources/recognition.sql, which can be run only on spans that are all there.
_NEWCOMERS = rf"""
    WITH
        signs AS (
            SELECT resource_id, arg_min(source, source = 'client') AS source
            FROM (SELECT resource_id, {_SOURCE_OF_SPAN} AS source FROM store.spans
                  WHERE NOT list_contains(?::UBIGINT[], resource_id))
            WHERE source IS NOT NULL GROUP BY ALL
        ),
        described AS (
            SELECT DISTINCT ON (resource_id)
                resource_id, source, given_id,
                coalesce(given_run, if(source IN ('tracekit', 'client'), 'unnamed', source)) AS run,
                _text(attributes, 'k8s.pod.name') AS pod,
                _text(attributes, 'host.name') AS host,
                _text(attributes, 'gen_ai.request.model') AS model,
                _text(attributes, 'tracekit.device.name') AS device,
                _text(attributes, 'tracekit.engine.role') AS role,
                source = 'sglang' OR role IN ('prefill', 'decode') IS TRUE AS is_part,
                source = 'tracekit' AND (_flag(attributes, 'tracekit.run.unnamed') OR run ~ '\d{{4}}-\d\d-\d\d-\d{{6}}')
                    IS TRUE AS is_unnamed
            FROM signs JOIN _writers USING (resource_id)
            WHERE _flag(attributes, 'tracekit.run.predicted') IS NOT TRUE AND run != 'aiperf-warmup'
        )
    SELECT
        resource_id, source, run, given_id AS id,
        to_json([source, run, if(is_part, model, given_id)])::VARCHAR AS key,
        if(is_part, run, coalesce(nullif(pod, ''), nullif(host, ''), given_id)) AS name,
        list_distinct([given_id, pod, host, coalesce(pod, host) || '/' || given_id]) AS places,
        if(is_unnamed, 'servers of ' || coalesce(model, ''), run) AS fleet,
        to_json([source, model, device])::VARCHAR AS kind
    FROM described ORDER BY key, resource_id
"""


@dataclass(frozen=True)
class Wanted:
    """The user's selection."""

    runs: tuple[str, ...] = ()
    all_runs: bool = False
    places: tuple[str, ...] = ()
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def flags(self) -> list[str]:
        """The same, however they were ordered."""
        pairs = (f"{name}={one}" for name, values in self.labels.items() for one in values)
        repeated = {"--run": self.runs, "--instance": self.places, "--where": pairs}
        return ["--all-runs"] * self.all_runs + [f"{flag} {x}" for flag, xs in repeated.items() for x in sorted(xs)]


class Roster:
    def __init__(self, state: State, wanted: Wanted, trace_name: str, complain: Complain) -> None:
        self._state, self._wanted, self._trace_name, self._complain = state, wanted, trace_name, complain
        self.owners = {one: key for key, replica in state.replicas.items() for one in replica.resource_ids}
        """Each resource's replica."""

    def enrol(self, db: Connection) -> None:
        """Those of the spans in `store` that are new."""
        for found in rows(db, _NEWCOMERS, list(self.owners)):
            if (key := found["key"]) not in self._state.replicas:
                self._state.replicas[key] = Replica(**found, judged_ns=self._state.departed.pop(key, 0))
            replica = self._state.replicas[key]
            replica.resource_ids.append(found["resource_id"])
            replica.places = sorted({*replica.places, *found["places"]})
            self.owners[found["resource_id"]] = key

    def dismiss(self, key: str) -> None:
        replica = self._state.replicas.pop(key)
        for resource_id in replica.resource_ids:
            del self.owners[resource_id]
        if replica.judged_ns:
            self._state.departed[key] = replica.judged_ns
        if len(self._state.departed) > _MOST_DEPARTED:
            oldest = next(iter(self._state.departed))
            self._state.since_ns = max(self._state.since_ns or 0, self._state.departed.pop(oldest))

    def clients(self) -> list[Replica]:
        return [one for one in self._state.replicas.values() if one.source == "client"]

    def followed(self) -> dict[str, Replica]:
        """Those of the chosen runs. Clients count only where no engine is recorded."""
        replicas, wanted = self._state.replicas, self._wanted
        chosen = {key: one for key, one in replicas.items() if not wanted.runs or one.run in wanted.runs}
        chosen = {key: one for key, one in chosen.items() if one.source != "client"} or chosen
        if wanted.runs or wanted.all_runs or not chosen:
            return chosen
        if all(one.source == "client" for one in chosen.values()) and self._state.fleet is None:
            return chosen  # Their engines' spans may be yet to come, so this settles nothing.
        if self._state.fleet is None:
            if len(fleets := {one.fleet for one in chosen.values()}) > 1:
                raise SeveralRuns(self._trace_name, sorted({one.run for one in chosen.values()}))
            self._state.fleet = fleets.pop()
        for run in {one.run for one in chosen.values() if one.fleet != self._state.fleet and one.source != "client"}:
            self._complain(f"the run {run!r} has appeared, and is not watched: give --all-runs to watch every run")
        return {key: one for key, one in chosen.items() if one.fleet == self._state.fleet}

    def is_selected(self, replica: Replica) -> bool:
        """The others that are followed serve as peers. SGLang's schedulers are not known until they are diagnosed."""
        places = set(map(bare_id, self._wanted.places))
        return not places or replica.source == "sglang" or not places.isdisjoint(replica.places)

    def peers(self, subjects: list[str], since_ns: int, number: int) -> list[str]:
        """Chosen blindly: the calmest ones would make any busy replica look unfairly treated."""
        followed = self.followed()
        kinds = {followed[key].kind for key in subjects}
        others = [
            key
            for key, one in followed.items()
            if key not in subjects and one.kind in kinds and one.requested_ns > since_ns and one.source != "client"
        ]
        return sorted(others, key=lambda key: (followed[key].quiet_ticks > 1, zlib.crc32(key.encode())))[:number]

    def unmet_selection(self) -> TracekitError | None:
        """What was asked for and has not been seen, as after a slip in a name."""
        name, state, followed = self._trace_name, self._state, self.followed().values()
        if state.departed:  # It may have been one of those.
            return None
        if not (state.replicas or state.since_ns):
            return TracekitError(f"{name} holds no LLM requests")
        runs = {one.run for one in state.replicas.values()}
        if runs and (unknown := [run for run in self._wanted.runs if run not in runs]):
            return TracekitError(f"{name} has no run named {unknown[0]!r}; it has {_listing(runs)}")
        if state.since_ns and not state.judged_ns:
            return TracekitError(f"{name} holds no LLM requests from --since on")
        places = {place for one in followed for place in one.places}
        unknown = [place for place in self._wanted.places if bare_id(place) not in places]
        if unknown and not any(one.source == "sglang" for one in followed):
            names = _listing({one.name for one in followed})
            return TracekitError(f"{name} has no instance, pod or host {unknown[0]!r}; it has {names}")
        return None


def _listing(names: set[str]) -> str:
    return ", ".join(map(repr, sorted(names)[:_MOST_LISTED])) + ", and more" * (len(names) > _MOST_LISTED)
