"""Step 5: whether the KV pool ran out, or the prefix cache missed."""

from tracekit.diagnosis.causes.prefix_cache_miss import can_trace_reuse, misses_by_reason
from tracekit.diagnosis.causes.unknown import slow_streams
from tracekit.diagnosis.checks.inquiry import NEEDS_SERVER, Inquiry
from tracekit.diagnosis.client_view import SEE_METRICS
from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.model.abilities import Ability
from tracekit.model.instances import all_can, has_replicas
from tracekit.store.database import row, value

_OF_REQUESTS = """
    WITH own AS (FROM _selected WHERE method = ?)
    SELECT
        sum(cached_tokens) / nullif(sum(input_tokens), 0) AS hit_share,
        (SELECT count(*) FROM preemptions SEMI JOIN own USING (request_no)) AS preemptions
    FROM own
"""
_OF_STEPS = """
    SELECT
        max(kv_blocks_used / nullif(num_blocks, 0)) AS peak_share,
        count(*) FILTER (wait_reason = 'kv_blocks') AS blocked_steps,
        count(*) AS steps
    FROM _met_costs JOIN _instances USING (instance)
"""


def check(inquiry: Inquiry) -> Answer:
    return inquiry.by_method(steps=_from_steps, overlap=_from_overlaps, client=_from_the_client)


def _from_the_client(inquiry: Inquiry) -> Answer:
    has_waits = "queueing" in inquiry.causes or value(inquiry.db, "SELECT count(*) FROM _client_long_waits")
    hidden = Fact(
        "A client sees neither KV use nor preemption, so a full pool is not ruled out as the reason for the wait."
    )
    return Answer("cannot_tell", paragraph(hidden, SEE_METRICS)) if has_waits else NEEDS_SERVER


def _from_steps(inquiry: Inquiry) -> Answer:
    db = inquiry.db
    use = row(db, _OF_STEPS) | row(db, _OF_REQUESTS, "steps") | {"tokens": value(db, "FROM _recomputed_tokens")}
    is_found = bool(inquiry.causes & {"kv_pressure", "prefix_cache_miss"})
    if not use["steps"] and not is_found:
        return Answer("cannot_tell", Fact("Without steps, the use of KV blocks is not known."))
    template = "" if use["peak_share"] is None else "Use peaked at {peak_share} of the pool. "
    template += "{preemptions:preemption}, {tokens:token} recomputed, admission blocked in {blocked_steps:step}."
    misses = [Fact("about {prefill_ns} ({reason})", **miss) for miss in misses_by_reason(db)]
    if use["hit_share"] is not None:
        template += " The cache supplied {hit_share} of prompt tokens" + ("; misses cost {misses}." if misses else ".")
    summary = Fact(template, **use, misses=misses)
    if not is_found and has_replicas(db) and not can_trace_reuse(db):
        return Answer("cannot_tell", paragraph(summary, Fact("Reuse lost between instances would not show.")))
    return Answer("found" if is_found else "clear", summary)


def _from_overlaps(inquiry: Inquiry) -> Answer:
    db = inquiry.db
    use = row(db, _OF_REQUESTS, "overlap")
    summary = paragraph(Fact("Neither preemption nor KV use is recorded, so this is not ruled out."), slow_streams(db))
    if all_can(db, Ability.PREEMPTIONS):
        summary = Fact("{preemptions:preemption}. KV use is not recorded, so waits for it are not ruled out.", **use)
    hits = None if use["hit_share"] is None else Fact("The cache supplied {hit_share} of prompt tokens.", **use)
    return Answer("found" if "kv_pressure" in inquiry.causes else "cannot_tell", paragraph(summary, hits))
