"""Reads an incident from a trace: all of a selection, or a window of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from instrumented_engine.config import Role
from instrumented_engine.scheduling.limits import Limits
from tracekit.errors import TracekitError
from tracekit.model.abilities import Ability
from tracekit.model.closed_loop import find_closed_loop
from tracekit.model.instances import REQUEST_TRACES
from tracekit.model.step_fits import fitted_steps
from tracekit.prediction.caveats import caveats_of
from tracekit.prediction.drafting import read_drafts
from tracekit.prediction.incident import Deployment, Incident
from tracekit.prediction.inferred import infer
from tracekit.prediction.prefixes import rebuild
from tracekit.prediction.settings import spelled
from tracekit.prediction.step_times import RecordedTimes, StepTimes
from tracekit.sources import engine_named
from tracekit.store.database import Connection, row, rows, value

Row = dict[str, Any]

_SETTINGS = ("token_budget", "max_seqs", "block_size", "num_blocks", "chunked_prefill", "prefix_caching")
_ANY_CONTEXT_TOKENS = 2**31

# Prefixes are rebuilt in the order of admission, since that is the order in which they were compared.
_REQUESTS = """
    WITH
        served AS (FROM _requests WHERE input_tokens > 0 AND status != 'refused'),
        scored AS (
            FROM served SEMI JOIN _picked USING (request_no)
            WHERE start_ns BETWEEN $1 AND $2 AND coalesce(list_contains($3::VARCHAR[], instance), true)
        ),
        extents AS (SELECT instance, min(start_ns) AS from_ns, max(end_ns) AS to_ns FROM scored GROUP BY ALL),
        -- Those that were open at its start had themselves been held up by earlier ones.
        reach AS (
            SELECT instance, min(start_ns) AS reach_ns FROM served JOIN extents USING (instance)
            WHERE end_ns >= from_ns GROUP BY ALL
        ),
        company AS (
            SELECT served.*, request_no IN (SELECT request_no FROM scored) AS is_scored,
                start_ns < from_ns AS is_earlier
            FROM served JOIN extents USING (instance) JOIN reach USING (instance)
            WHERE end_ns > reach_ns AND start_ns < to_ns OR is_scored
            QUALIFY is_scored OR row_number() OVER (
                PARTITION BY is_scored, is_earlier ORDER BY abs(start_ns - from_ns)
            ) <= $4
        )
    SELECT
        company.*, greatest(coalesce(client.ttft_ns - company.ttft_ns, 0), 0) AS outside_ns,
        coalesce(held.ns, 0)::BIGINT AS held_ns
    FROM company LEFT JOIN _clients AS client USING (request_no) LEFT JOIN (
        SELECT request_no, sum(ns) AS ns FROM _queue_reasons WHERE reason IN ('grammar', 'remote_kv') GROUP BY ALL
    ) AS held USING (request_no)
    ORDER BY first_step_ns NULLS LAST, request_no
"""

_OVERCOMMITTED = """
    SELECT count(*)
    FROM _prompt_shares JOIN _steps AS step USING (step_no) JOIN _instances USING (instance)
    JOIN (SELECT request_no, input_tokens, first_step_ns FROM _requests) USING (request_no)
    WHERE instance = ? AND step.start_ns = first_step_ns AND block_size > 0
        AND kv_blocks_used + (input_tokens - context_tokens - new_tokens) / block_size > num_blocks + 1
"""
_PLANS_AHEAD = "SELECT avg((span_start_ns < start_ns)::INT) > 0.5 FROM _steps WHERE instance = ?"


class Window(NamedTuple):
    """Of arrivals, ends included."""

    since_ns: int = 0
    until_ns: int = 2**63 - 1
    instances: list[str] | None = None
    most_others: int = 2**31
    """Of the requests outside it that shared its time, how many of the earlier and of the later are replayed."""


class CannotReplay(TracekitError):
    def __init__(self, why: str, remedy: str = "") -> None:
        self.why = why
        super().__init__(f"{why}. {remedy}" if remedy else why)


def read_incident(
    db: Connection, window: Window | None = None, recorded: Mapping[str, Any] | None = None, *, is_pooled: bool = False
) -> Incident:
    """`recorded` is the user's word for the engine's settings. Raises `TracekitError` if there can be no replay.

    If `is_pooled`, the instance of middling speed gets the requests of all.
    """
    found = rows(db, _REQUESTS, *(window or Window()))
    if not found:
        raise CannotReplay("a what-if needs requests that were served and whose prompt lengths are known")
    origin_ns = min(request["start_ns"] for request in found)
    instances = sorted({request["instance"] for request in found})
    groups = {name: [request for request in found if request["instance"] == name] for name in instances}
    if is_pooled:
        groups = {_middling(db, instances): found}
    read = [
        _deployment(db, name, requests, origin_ns, _told(db, name) | dict(recorded or {}))
        for name, requests in groups.items()
    ]
    deployments = [deployment for deployment, _ in read]
    inferred = next((settings for _, settings in read if settings is not None), None)
    services_ns = [r["end_ns"] - (r["first_step_ns"] or r["scheduled_ns"] or r["start_ns"]) for r in found]
    return Incident(
        run=value(db, "SELECT min(run) FROM instances"),
        origin_ns=origin_ns,
        idle_ns=0 if window else value(db, "SELECT idle_ns FROM _period"),
        deployments=deployments,
        service_ns=max(float(np.median(services_ns)), 1),
        long_service_ns=float(np.quantile(services_ns, 0.99)),
        inferred=inferred or {},
        has_steps=inferred is None,
        warnings=caveats_of(db, found, deployments, inferred),
    )


def _told(db: Connection, instance: str) -> dict[str, int]:
    """The settings in metrics or a log beside its spans."""
    query = """
        SELECT setting, min(value) FROM _told_settings WHERE coalesce(instance = ?, true)
        GROUP BY setting HAVING min(value) = max(value)
    """
    return dict(db.execute(query, [instance]).fetchall())


def _middling(db: Connection, instances: list[str]) -> str:
    kinds = "SELECT count(DISTINCT (model, device)) FROM _instances WHERE list_contains(?, instance)"
    if value(db, kinds, instances) > 1:
        raise CannotReplay("these instances differ in model or device", "Choose one with --instance.")
    # Of those about as fast as the median, the busiest has seen the largest batches. One without steps comes last.
    query = """
        WITH speeds AS (
            SELECT instance, count(*) AS requests, any_value(nullif(step_ns + 16 * decode_seq_ns, 0)) AS ns
            FROM _requests LEFT JOIN _step_fits USING (instance) WHERE list_contains(?, instance) GROUP BY instance
        )
        SELECT instance FROM speeds
        ORDER BY floor(10 * abs(ln(ns / (SELECT quantile_disc(ns, 0.5) FROM speeds)))), requests DESC, instance
    """
    return str(value(db, query, instances))


def _deployment(
    db: Connection, instance: str, requests: list[Row], origin_ns: int, recorded: Mapping[str, Any]
) -> tuple[Deployment, dict[str, Any] | None]:
    """With the settings that were inferred, or None if it has steps."""
    described, facts = row(db, "FROM _instances WHERE instance = ?", instance), _facts(db, instance)
    link, own = _link(db, instance), [request for request in requests if request["instance"] == instance]
    instances, inferred = [instance, *(link["sinks"] or ())], None
    step_times: StepTimes
    if Ability.STEPS in described["abilities"]:
        if len(instances) > 2:
            raise CannotReplay("a what-if can replay a prefill worker with one decode worker, and this one has several")
        roles: list[Role] = ["prefill", "decode"] if len(instances) > 1 else ["colocated"]
        step_times = _recorded_times(db, instances, origin_ns)
        drafts = read_drafts(db, [request["request_no"] for request in requests])
        requests = [request | {"drafts": drafts.get(request["request_no"], ())} for request in requests]
        if clashes := [name for name, given in recorded.items() if described[name] not in (None, given)]:
            raise TracekitError(
                f"the trace records {spelled({clashes[0]: described[clashes[0]]})}; to change it, use --set"
            )
        workers = [row(db, "FROM _instances WHERE instance = ?", name) | dict(recorded) for name in instances]
        limits = [_limits(worker, facts, role) for worker, role in zip(workers, roles, strict=True)]
    elif described["source"] == REQUEST_TRACES:
        raise CannotReplay("a what-if needs the whole load, and these traces may be a sample: pull the steps too")
    elif Ability.STAGES not in described["abilities"]:
        raise CannotReplay("a what-if needs the server's spans, and these are a client's")
    elif any(request["stream_instance"] != instance for request in own) or link["transfers"]:
        raise CannotReplay("a what-if of separate pools needs steps, and this trace has none")
    elif (guess := infer(own, recorded)) is None:
        why = "a what-if needs steps, or more requests with their times to be scheduled and to a first token"
        raise CannotReplay(why, engine_named(described["engine"]).see_more)
    else:
        step_times, inferred = guess.step_times, guess.inferred
        limits = [_limits(guess.settings, facts, "colocated")]
        requests = [request | guess.requests.get(request["request_no"], {}) for request in requests]
    gaps = """
        SELECT median(length_ns) FROM _timeline WHERE piece = 'gap' AND instance = ?
            AND step_no + 1 IN (SELECT step_no FROM _steps WHERE decode_seqs > 0)
    """
    pauses = """
        SELECT start_ns - $1, end_ns - start_ns, if(reason IN ('gc', 'compile'), reason, 'other')
        FROM _pauses WHERE instance = $2 AND start_ns BETWEEN $1 AND $3 ORDER BY 1
    """
    shared = [request["shared_tokens"] for request in requests if request["shared_tokens"] is not None]
    if any(request["remote_tokens"] for request in requests):  # Our cache cannot stand in for a connector's.
        shared = []
    return Deployment(
        instance=instance,
        limits=limits,
        facts=facts,
        step_times=step_times,
        gap_ns=round(value(db, gaps, instances[-1]) or 0),
        pauses=db.execute(pauses, [origin_ns, instances[-1], max(r["end_ns"] for r in requests)]).fetchall(),
        link_gbit_per_s=link["gbit_per_s"],
        requests=sorted(rebuild(requests, origin_ns), key=lambda one: one.request.arrival_ns),
        admits_by_chunk=bool(value(db, _OVERCOMMITTED, instance)),
        plans_ahead=bool(value(db, _PLANS_AHEAD, instance)),
        closed_loop=find_closed_loop([r["start_ns"] for r in requests], [r["end_ns"] for r in requests]),
        most_shared_tokens=max(shared, default=None),
    ), inferred


def _recorded_times(db: Connection, instances: list[str], origin_ns: int) -> RecordedTimes:
    if (steps := fitted_steps(db, instances, origin_ns)) is None:
        raise CannotReplay(f"a what-if needs the engine's steps, and {instances[0]} has none")
    if steps.pipeline_stages > 1:
        raise CannotReplay(
            f"a replay runs one step at a time, and this engine has {steps.pipeline_stages} pipeline stages"
        )
    return RecordedTimes(steps)


def _link(db: Connection, instance: str) -> Row:
    return row(
        db,
        """
        SELECT
            count(*) FILTER (state = 'kv_transfer' AND end_ns > start_ns) AS transfers,
            list(DISTINCT to_instance) FILTER (to_instance IN (SELECT instance FROM _instances)) AS sinks,
            quantile_cont(8 * transfer_bytes / nullif(end_ns - start_ns - coalesce(transfer_wait_ns, 0), 0), 0.75)
                FILTER (transfer_bytes > 0) AS gbit_per_s
        FROM _waits SEMI JOIN (FROM _requests WHERE instance = ?) AS own USING (request_no)
        """,
        instance,
    )


def _facts(db: Connection, instance: str) -> dict[str, Any]:
    query = """
        SELECT name, attributes[name] ->> '$' AS text, json_type(attributes[name]) AS type
        FROM (SELECT attributes, unnest(map_keys(attributes)) AS name FROM _run_resources WHERE instance = ?)
        WHERE name ~ 'tracekit\\.(model|device)\\..*|gen_ai.request.model|tracekit.engine.(name|max_context_tokens)'
    """
    casts: dict[str, Any] = {"BIGINT": int, "UBIGINT": int, "DOUBLE": float}
    return {fact["name"]: casts.get(fact["type"], str)(fact["text"]) for fact in rows(db, query, instance)}


def _limits(found: Mapping[str, Any], facts: dict[str, Any], role: Role) -> Limits:
    if missing := [name for name in _SETTINGS if found[name] is None or (found[name] is not False and found[name] < 1)]:
        why = f"a what-if needs the engine's settings, and this trace has no valid {missing[0]}"
        raise CannotReplay(why, f"Give it as --recorded {missing[0]}=VALUE.")
    return Limits(
        policy=found["policy"] if found["policy"] in ("prefill_first", "static") else "decode_first",
        max_context_tokens=facts.get("tracekit.engine.max_context_tokens", _ANY_CONTEXT_TOKENS),
        role=role,
        **{name: found[name] for name in _SETTINGS},
    )
