"""What a replay takes from a trace: each engine's settings, step costs, pauses and requests."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from instrumented_engine.config import Role
from instrumented_engine.scheduling.limits import Limits
from tracekit.errors import TracekitError
from tracekit.formats.workloads.request import Part, Request
from tracekit.model.abilities import Ability
from tracekit.model.instances import kinds
from tracekit.prediction.step_times import StepTimes
from tracekit.present.numbers import count
from tracekit.sources import engine_named
from tracekit.store.database import Connection, row, rows, value

_SETTINGS = ("token_budget", "max_seqs", "block_size", "num_blocks", "chunked_prefill", "prefix_caching")
_ANY_CONTEXT_TOKENS = 2**31


class NoSteps(TracekitError):
    def __init__(self, lacking: str, how_to_record: str) -> None:
        self.why = f"a what-if needs steps with their token counts, and {lacking}"
        super().__init__(f"{self.why}. {how_to_record}")


class Recorded(NamedTuple):
    request: Request
    frontend_ns: int
    delivery_ns: int
    cached_tokens: int
    own_part: str
    """The name that its answer has in a later prompt."""


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """One engine, or a prefill worker and its decode worker. Times count from the first arrival of the incident."""

    limits: list[Limits]
    facts: dict[str, Any]
    """The model and the device, as resource attributes."""
    step_times: StepTimes
    gap_ns: int
    pauses: list[tuple[int, int, Any]]
    link_gbit_per_s: float | None
    requests: list[Recorded]


@dataclass(frozen=True, kw_only=True)
class Incident:
    run: str
    origin_ns: int
    idle_ns: int
    """Left out of its rate, since no request was open."""
    deployments: list[Deployment]
    knows_sharing: bool
    """Whether the trace says who shares a prefix with whom, and not only how much was cached."""
    warnings: list[str]

    @cached_property
    def requests(self) -> list[Request]:
        found = (recorded.request for deployment in self.deployments for recorded in deployment.requests)
        return sorted(found, key=lambda request: request.arrival_ns)

    @cached_property
    def period_ns(self) -> int:
        """From the first arrival to where the next would have come."""
        return self.requests[-1].arrival_ns * len(self.requests) // max(len(self.requests) - 1, 1)

    @property
    def requests_per_s(self) -> float | None:
        """None if all came at once."""
        arrivals_ns = self.requests[-1].arrival_ns - self.idle_ns
        return (len(self.requests) - 1) * 1e9 / arrivals_ns if arrivals_ns > 0 else None

    def recorded_ns(self, time_ns: int, rate: float, repeat: int) -> float:
        """Where in the recording a moment of a `paced` load lies."""
        elapsed_ns = (time_ns - self.origin_ns) * rate
        return elapsed_ns - min(elapsed_ns // max(self.period_ns, 1), repeat - 1) * self.period_ns

    def paced(self, requests: list[Recorded], rate: float, repeat: int) -> Iterator[Recorded]:
        """At `rate` times their pace, `repeat` times over. No lap shares a prefix with another."""
        for lap in range(repeat):
            suffix = f"/{lap}" if lap else ""
            for recorded in requests:
                request = replace(
                    recorded.request,
                    request_id=f"{recorded.request.request_id}{suffix}",
                    arrival_ns=round((recorded.request.arrival_ns + lap * self.period_ns) / rate),
                    parts=tuple(Part(part.name + suffix, part.tokens) for part in recorded.request.parts),
                )
                yield recorded._replace(request=request, own_part=recorded.own_part + suffix)


def read_incident(db: Connection) -> Incident:
    """Raises `TracekitError` if the trace cannot be replayed."""
    _require_steps(db)
    origin_ns = value(db, "SELECT min(start_ns) FROM requests")
    # Prefixes are rebuilt in the order of admission, since that is the order in which they were compared.
    found = rows(
        db,
        """
        FROM _selected WHERE input_tokens > 0 AND status != 'refused' ORDER BY first_step_ns NULLS LAST, request_no
        """,
    )
    if not found:
        raise TracekitError("a what-if needs requests that were served and whose prompt lengths are known")
    knows_sharing = any(request["shared_tokens"] is not None for request in found)
    deployments = [
        _deployment(db, instance, [request for request in found if request["instance"] == instance], origin_ns)
        for instance in sorted({request["instance"] for request in found})
    ]
    return Incident(
        run=value(db, "SELECT min(run) FROM instances"),
        origin_ns=origin_ns,
        idle_ns=value(db, "SELECT idle_ns FROM _period"),
        deployments=deployments,
        knows_sharing=knows_sharing,
        warnings=_warnings(db, knows_sharing),
    )


def _require_steps(db: Connection) -> None:
    recorded = kinds(db)
    without = [kind for kind in recorded if not kind.can(Ability.STEPS)]
    if without and without != recorded:
        raise NoSteps(f"{without[0].instances[0]} has none", "Choose an instance that has them with --instance.")
    if without or not value(db, "SELECT count(*) FROM steps"):
        is_vllm = without and without[0].engine == "vllm"
        how = engine_named("vllm").see_more if is_vllm else "Our engine and our vLLM plug-in record them."
        raise NoSteps("this trace has none", how)


def _deployment(db: Connection, instance: str, requests: list[dict[str, Any]], origin_ns: int) -> Deployment:
    link = row(
        db,
        """
        SELECT
            list(DISTINCT to_instance) FILTER (to_instance IN (SELECT instance FROM _instances)) AS sinks,
            quantile_cont(8 * transfer_bytes / nullif(end_ns - start_ns - coalesce(transfer_wait_ns, 0), 0), 0.75)
                FILTER (transfer_bytes > 0) AS gbit_per_s
        FROM _waits SEMI JOIN (FROM _requests WHERE instance = ?) AS own USING (request_no)
        """,
        instance,
    )
    instances = [instance, *(link["sinks"] or ())]
    if len(instances) > 2:
        raise TracekitError("a what-if can replay a prefill worker with one decode worker, and this one has several")
    query = """
        SELECT name, attributes[name] ->> '$' AS text, json_type(attributes[name]) AS type
        FROM (SELECT attributes, unnest(map_keys(attributes)) AS name FROM _run_resources WHERE instance = ?)
        WHERE name ~ 'tracekit\\.(model|device)\\..*|gen_ai.request.model|tracekit.engine.(name|max_context_tokens)'
    """
    casts: dict[str, Any] = {"BIGINT": int, "UBIGINT": int, "DOUBLE": float}
    facts = {fact["name"]: casts.get(fact["type"], str)(fact["text"]) for fact in rows(db, query, instance)}
    gaps = """
        SELECT median(length_ns) FROM _timeline WHERE piece = 'gap' AND instance = ?
            AND step_no + 1 IN (SELECT step_no FROM _steps WHERE decode_seqs > 0)
    """
    pauses = """
        SELECT start_ns - ?, end_ns - start_ns, if(reason IN ('gc', 'compile'), reason, 'other')
        FROM _pauses WHERE instance = ? AND start_ns >= ? ORDER BY 1
    """
    roles: list[Role] = ["prefill", "decode"] if len(instances) > 1 else ["colocated"]
    return Deployment(
        limits=[_limits(db, name, facts, role) for name, role in zip(instances, roles, strict=True)],
        facts=facts,
        step_times=StepTimes(db, instances, origin_ns),
        gap_ns=round(value(db, gaps, instances[-1]) or 0),
        pauses=db.execute(pauses, [origin_ns, instances[-1], origin_ns]).fetchall(),
        link_gbit_per_s=link["gbit_per_s"],
        requests=sorted(_rebuild(requests, origin_ns), key=lambda recorded: recorded.request.arrival_ns),
    )


def _limits(db: Connection, instance: str, facts: dict[str, Any], role: Role) -> Limits:
    found = row(db, "FROM _instances WHERE instance = ?", instance)
    if missing := [name for name in _SETTINGS if found[name] is None or (found[name] is not False and found[name] < 1)]:
        raise TracekitError(f"a what-if needs the engine's settings, and this trace has no valid {missing[0]}")
    return Limits(
        policy=found["policy"] if found["policy"] in ("prefill_first", "static") else "decode_first",
        max_context_tokens=facts.get("tracekit.engine.max_context_tokens", _ANY_CONTEXT_TOKENS),
        role=role,
        **{name: found[name] for name in _SETTINGS},
    )


def _rebuild(found: list[dict[str, Any]], origin_ns: int) -> list[Recorded]:
    """Each prompt is the start of the one that it shared most with, and then tokens of its own."""
    parts_of: dict[int, list[Part]] = {}
    rebuilt = []
    for request in found:
        length, output_tokens = request["input_tokens"], max(request["output_tokens"], 1)
        parent = request["shares_with_key"]
        shared_tokens = 0 if parent is None else min(max(request["shared_tokens"] or 0, 0), length)
        parts = _first_tokens(parts_of.get(parent) or [Part(f"unseen {parent}", shared_tokens)], shared_tokens)
        own = f"request {request['request_no']}"
        if request["miss_reason"] == "diverged":  # So that a replay finds the same miss.
            parts += [Part(own, 1), Part("after the edit", max(request["lost_tokens"] or 0, 0))]
        parts_of[request["key"]] = parts = [*parts, Part(own, length + output_tokens)]
        queued_ns = request["queued_ns"] or request["tokenized_ns"] or request["start_ns"]
        has_ended = request["status"] == "ok" and request["last_token_ns"] and not request["lacks_tokens"]
        replayed = Request(
            request_id=request["request_id"],
            arrival_ns=request["start_ns"] - origin_ns,
            input_tokens=length,
            output_tokens=output_tokens,
            parts=tuple(_first_tokens(parts, length)),
        )
        delivery_ns = max(request["end_ns"] - request["last_token_ns"], 0) if has_ended else 0
        cached_tokens = min(max(request["cached_tokens"] or 0, 0), length - 1)
        rebuilt.append(Recorded(replayed, max(queued_ns - request["start_ns"], 0), delivery_ns, cached_tokens, own))
    return rebuilt


def _first_tokens(parts: list[Part], num_tokens: int) -> list[Part]:
    kept = []
    for part in parts:
        if (taken := min(part.tokens, num_tokens)) > 0:
            kept.append(Part(part.name, taken))
            num_tokens -= taken
    return kept


def _warnings(db: Connection, knows_sharing: bool) -> list[str]:
    seen = row(
        db,
        """
        SELECT
            count(*) FILTER (status != 'ok') AS cut,
            sum(cached_tokens) AS cached_tokens,
            (SELECT count(DISTINCT key) FROM _stretches ANTI JOIN requests USING (request_no)
             JOIN (SELECT instance, min(step_no) AS first_no, max(step_no) AS last_no FROM steps GROUP BY ALL)
                USING (instance)
             WHERE first_step_no <= last_no AND last_step_no >= first_no) AS strangers,
            (SELECT bool_or(engine != 'instrumented_engine' OR policy = 'other') FROM instances) AS is_foreign,
            (SELECT bool_or(is_predicted) FROM instances) AS is_predicted
        FROM requests
        """,
    )
    warnings = {
        "The trace does not record who shares a prefix, so each request's cache hits are held as they were, in "
        "blocks of its own.": not knows_sharing and seen["cached_tokens"],
        f"{count(seen['cut'], 'request')} did not complete: the refused are left out, and the rest stop where they "
        "were cut off.": seen["cut"],
        f"{count(seen['strangers'], 'request')} shared these steps from outside the trace or the selection. The replay "
        "lacks their load.": seen["strangers"],
        "Our scheduler stands in for the one that made this trace.": seen["is_foreign"],
        "This trace is itself a prediction, so the replay's match with it proves nothing.": seen["is_predicted"],
    }
    return [warning for warning, applies in warnings.items() if applies]
