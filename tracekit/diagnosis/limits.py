"""What the trace cannot tell: mostly, the difference between what causes need and what each instance can show."""

from collections.abc import Iterator

from tracekit.diagnosis import clocks, engine_modes
from tracekit.diagnosis.causes import CAUSES
from tracekit.diagnosis.causes.prefix_cache_miss import can_trace_reuse
from tracekit.diagnosis.checks.inquiry import on_instances
from tracekit.diagnosis.facts import GET_SERVER_SPANS, GET_STEPS, Fact, Period, first_few
from tracekit.diagnosis.targets import Targets
from tracekit.model.abilities import Ability
from tracekit.model.instances import REQUEST_TRACES, Kind, has_replicas, kinds
from tracekit.sources import engine_named, source_named
from tracekit.store.database import Connection, row, rows, value

_NOTABLE_SHARE = 0.005
# Fewer decode-only steps than this pin the cost model down too loosely to trust.
_MIN_DECODE_STEPS = 10
_BUNDLED_TOKENS = 1.05

_EXCERPT = """
    SELECT
        lacks_instances, greatest(min(start_ns), since_ns) AS start_ns, least(max(end_ns), until_ns) AS end_ns,
        count(DISTINCT instance) AS instances
    FROM _all_requests, _excerpt GROUP BY lacks_instances, since_ns, until_ns
"""
_NOT_COMPARED = """
    SELECT list(name ORDER BY name) FROM _selected_instances JOIN _instance_names USING (instance)
    JOIN _peer_paces USING (instance) WHERE is_lower_bound IS NOT FALSE AND NOT is_slow AND NOT may_be_unlike
"""
# Keys count an instance's requests as they arrive.
_COVERAGE = """
    SELECT coalesce(sum(known), 0) AS known, coalesce(sum(arrived), 0) AS arrived FROM (
        SELECT count(*) AS known, max(key) - min(key)::HUGEINT + 1 AS arrived FROM _all_requests
        WHERE list_contains($1, instance) GROUP BY instance
    )
"""
_OF_KIND = """
    WITH
        own AS (FROM _selected WHERE list_contains($1, instance)),
        own_steps AS (FROM _met_steps WHERE list_contains($1, instance)),
        times AS (
            SELECT request_no, count(*) AS times, count(gap_ns) AS gaps, bool_or(is_borrowed) AS is_borrowed
            FROM _timed_tokens SEMI JOIN own USING (request_no) GROUP BY request_no
        )
    FROM
        (SELECT
            count(*) FILTER (status IN ('refused', 'failed')) AS unserved,
            max(output_tokens) AS most_tokens,
            sum(e2e_ns) AS all_ns,
            sum(gaps) AS gaps,
            bool_or(is_borrowed) AS has_borrowed_gaps,
            sum(output_tokens) FILTER (status = 'ok' AND times > 0) / sum(times) FILTER (status = 'ok') AS bundle
        FROM own LEFT JOIN times USING (request_no)),
        (SELECT sum(ns) AS unexplained_ns FROM _ledger SEMI JOIN own USING (request_no) WHERE phase = 'unexplained'),
        (SELECT count(*) AS steps FROM own_steps),
        (SELECT min(decode_only_steps) AS decode_only_steps FROM cost_models
         WHERE instance IN (SELECT instance FROM own_steps WHERE is_estimate AND decode_seqs > 0)),
        (SELECT count(DISTINCT (instance, key)) FILTER (request_no IS NULL) AS strangers FROM _stretches
         JOIN (SELECT instance, min(step_no) AS first_no, max(step_no) AS last_no FROM own_steps GROUP BY ALL)
            USING (instance)
         WHERE first_step_no <= last_no AND last_step_no >= first_no),
        (SELECT count(*) AS known FROM _requests WHERE list_contains($1, instance))
"""
_OF_CLIENTS = """
    SELECT max(sending) FILTER (sending != 'recorded') AS sending, count(scheduled_ns) > 0 AS is_timed
    FROM _client_requests SEMI JOIN requests USING (request_no)
"""
_SENDING = {
    "rebuilt": (
        "Exactly when each request was sent: this tool does not record it. It is worked out from the tool's "
        "concurrency, and the date is made up."
    ),
    "unknown": (
        "When each request was sent, and so which ran together, or any cause that needs that: this tool does not "
        "record it. Arrivals are shown evenly spaced, on a made-up date. `tracekit load` records them."
    ),
}


def cannot_tell(db: Connection, targets: Targets) -> list[Fact]:
    """In a fleet that was not all recorded alike, a limit that does not hold for all names its instances."""
    all_kinds = kinds(db)
    limits: dict[Fact, list[str]] = {}
    for kind in all_kinds:
        for fact in _of_kind(db, kind):
            limits.setdefault(fact, []).extend(kind.instances)
    num_instances = sum(len(kind.instances) for kind in all_kinds)
    told = [fact if len(on) == num_instances else on_instances(sorted(on), fact) for fact, on in limits.items()]
    return told + (_missing_inputs(db, targets) if all_kinds[0].engine else [])


def _of_kind(db: Connection, kind: Kind) -> Iterator[Fact]:
    seen = row(db, _OF_KIND, kind.instances)
    seen["share"] = (seen["unexplained_ns"] or 0) / (seen["all_ns"] or 1)
    if kind.can(Ability.STEPS):
        yield from _despite_steps(db, kind, seen)
        yield from _blind_spots(kind)
        return
    if kind.source == REQUEST_TRACES:
        yield from _without_company(db, kind, seen)
    elif kind.can(Ability.STAGES):
        yield from _without_steps(kind, seen)
    else:
        yield from _without_a_server(db, seen)
    if (seen["bundle"] or 0) >= _BUNDLED_TOKENS:
        template = "The true gap between tokens: they came {bundle:.1f} to a chunk, and ITL here is between chunks."
        yield Fact(template, bundle=seen["bundle"])


def _blind_spots(kind: Kind) -> Iterator[Fact]:
    for cause in CAUSES:
        if lacking := [ability.replace("_", " ") for ability in sorted(cause.needs - kind.abilities)]:
            plain = Fact("Whether {cause} played a part: the spans lack {lacking}.", cause=cause.name, lacking=lacking)
            yield cause.blind_spot(kind) if cause.blind_spot else plain


def _despite_steps(db: Connection, kind: Kind, seen: dict[str, float]) -> Iterator[Fact]:
    if seen["share"] >= _NOTABLE_SHARE:
        yield Fact("Where {unexplained_ns} of request time ({share}) went: spans are missing.", **seen)
    if not seen["steps"]:
        yield Fact("What the engine was doing: there are no engine_step spans, so no token times or blame either.")
    if seen["unserved"]:
        yield Fact("Why requests were refused or failed: see their spans' status_message, or the engine's log.")
    if seen["strangers"]:
        yield Fact(
            "Throughput, percentiles and culprits for the whole load: the trace covers {share} of the requests that "
            "ran, and {strangers:,} appear only as members of steps.",
            share=seen["known"] / (seen["known"] + seen["strangers"]),
            strangers=seen["strangers"],
        )
    if seen["decode_only_steps"] is not None and seen["decode_only_steps"] < _MIN_DECODE_STEPS:
        yield Fact(
            "How mixed steps divide between decode and prompt, except roughly: the cost model rests on only "
            "{decode_only_steps:decode-only step}.",
            **seen,
        )
    yield from engine_modes.cannot_tell(db, kind)
    if kind.engine == "vllm":
        yield Fact(
            "What vLLM's API server did: the plug-in sees neither refusals nor the sending of tokens, and where the "
            "frontend ends and the queue begins is estimated, to within a step."
        )
    if has_replicas(db) and not can_trace_reuse(db):
        yield Fact(
            "Whether a prompt that missed the cache on one instance was cached on another, as when a router scatters "
            "conversations: the requests have neither prefix hashes nor a gen_ai.conversation.id."
        )


def _without_steps(kind: Kind, seen: dict[str, float]) -> Iterator[Fact]:
    if not seen["gaps"]:
        how = engine_named(kind.engine).see_more
        yield Fact("ITL, the worst gap, or what any step held: there are no token times. {how}", how=how)
    if seen["has_borrowed_gaps"]:
        yield Fact("The engine's own gaps between tokens: ITL and the worst gap here are as the client saw them.")
    yield from _blind_spots(kind)
    yield Fact(
        "Anything about requests that left no span: {omitted}, and any that a sampler dropped. They may be the "
        "slowest, or the culprits.",
        omitted=source_named(kind.source).omits,
    )
    if seen["share"] >= _NOTABLE_SHARE:
        yield Fact("Where {share} of request time went: those requests' spans lack their stages.", **seen)


def _without_company(db: Connection, kind: Kind, seen: dict[str, float]) -> Iterator[Fact]:
    yield Fact(
        "Who shared these requests' steps, or why any of them waited. Others' prompts and pauses may be inside prefill "
        "and decode. {how}",
        how=GET_STEPS,
    )
    keys = row(db, _COVERAGE, kind.instances)
    if keys["arrived"] > keys["known"]:
        yield Fact(
            "Throughput, percentiles and culprits for the whole load: the trace has {known:,} of the {arrived:request} "
            "that arrived in its time.",
            **keys,
        )
    yield Fact("How full the KV pool was, whether reuse was missed, or whether the device ran slower at some times.")
    if seen["share"] >= _NOTABLE_SHARE:
        yield Fact("Where {unexplained_ns} of request time ({share}) went: spans are missing.", **seen)


def _without_a_server(db: Connection, seen: dict[str, float]) -> Iterator[Fact]:
    known = row(db, _OF_CLIENTS)
    if known["sending"] in _SENDING:
        yield Fact(_SENDING[known["sending"]])
    if known["is_timed"]:
        inside = "What else ran in a request's steps, or how full the KV pool was: the server's timings do not say."
    elif seen["share"] < 1:
        inside = "Where time went inside the server: queue time and interference here are inferred from token times."
    else:
        inside = "Where any time went inside the server, or which request is to blame."
    yield Fact(inside + " {how}", how=GET_SERVER_SPANS)
    if seen["share"] < 1:
        yield Fact(
            "Anything about other clients' requests, or which replica served which. Either can hide a limit on slots "
            "or a culprit, and a slower device fills the slots as more load does."
        )
    if value(db, "SELECT EXISTS (FROM _digest_processes WHERE is_engine) OR EXISTS (FROM _request_spans)"):
        yield Fact("Anything from the server's spans that are here: none of them matches one of these requests.")
    if seen["gaps"] is None and (seen["most_tokens"] or 0) > 1:
        yield Fact(
            "ITL, the worst gap, or whether prompts froze streams: this tool keeps only each request's mean gap. "
            "`tracekit load` keeps all."
        )


def _missing_inputs(db: Connection, targets: Targets) -> list[Fact]:
    """What no engine's spans can show by themselves."""
    limits = clocks.cannot_tell(db) + _unread(db)
    if names := value(db, _NOT_COMPARED):
        template = "Whether {names} ran slower than other instances: too little of the work was alike to compare."
        limits.append(Fact(template, names=first_few(names)))
    if not value(db, "SELECT count(*) FROM clients"):
        limits.append(Fact("Whether clients saw worse than the engine did: there are no client_request spans."))
    if not targets.ttft_ms:
        limits.append(Fact("Whether prompts are simply too long: that needs a target (--slo-ttft-ms)."))
    if not targets.stream_ns:
        limits.append(Fact("Whether decoding is simply too slow: that needs a target (--slo-tpot-ms or --slo-itl-ms)."))
    return limits


def _unread(db: Connection) -> list[Fact]:
    if not (excerpt := rows(db, _EXCERPT)):
        return []
    (read,) = excerpt
    rest = "what was not pulled" if value(db, "SELECT EXISTS (FROM _pulls)") else "the rest of the lake"
    template = f"How this compares with {rest}: what is usual here comes from {{period}}"
    template += ", on {instances:instance} of the fleet." if read["lacks_instances"] else "."
    return [Fact(template, period=Period(read["start_ns"], read["end_ns"]), instances=read["instances"])]
