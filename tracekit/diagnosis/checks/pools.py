"""Step 6: is there interference that no chunk size can remove without breaking something else?"""

from tracekit.diagnosis.case import Row
from tracekit.diagnosis.checks.inquiry import NEEDS_SERVER, UNSEEN_COMPANY, Inquiry
from tracekit.diagnosis.chunk_size import ChunkPlan, plan_chunks
from tracekit.diagnosis.facts import Answer, Fact
from tracekit.diagnosis.targets import Targets
from tracekit.model.instances import has_unseen_company
from tracekit.store.database import Connection, row, value

# Prompts that take this much of the streams' time hold them up, even if none is long enough to be a finding.
_MOST_OF_STREAMS = 1 / 3
_CHUNK_FIRST = Answer("cannot_tell", Fact("Try chunking first. Weighing pools against it needs each step's work."))
_WORST_INSTANCE = """
    SELECT instance FROM _charges JOIN _selected USING (request_no) JOIN _overshoots USING (request_no)
    WHERE violates AND method = 'steps' AND cause IN ('prefill_interference', 'small_token_budget')
    GROUP BY instance ORDER BY sum(ns) DESC LIMIT 1
"""
_LOAD = """
    WITH window_ns AS (
        SELECT nullif(greatest(max(end_ns) - min(start_ns) - _idle_ns($1), 0), 0) FROM _met_steps WHERE instance = $1
    )
    SELECT
        (SELECT sum(work_ns) FROM _met_costs WHERE instance = $1) / (FROM window_ns) AS prompt_share,
        coalesce(sum(input_tokens) * 1e9 / (FROM window_ns), 0) AS tokens_per_s,
        sum(input_tokens) * 1e9 / (FROM window_ns) * any_value(kv_bytes_per_token) AS kv_bytes,
        coalesce(max(input_tokens - coalesce(cached_tokens, 0) - coalesce(remote_tokens, 0)), 0) AS longest_tokens,
        any_value(token_budget) AS token_budget,
        any_value(typical_step_ns) AS step_ns
    FROM requests JOIN instances USING (instance) WHERE instance = $1
"""


def check(inquiry: Inquiry) -> Answer:
    return inquiry.by_method(steps=_from_steps, overlap=_from_overlaps, client=_from_the_client)


def is_in_question(db: Connection, targets: Targets, causes: frozenset[str]) -> bool:
    """Prompts hold streams up, or chunking has already traded that for a missed TTFT target."""
    if "prefill_interference" in causes or _prompts_share(db) >= _MOST_OF_STREAMS:
        return True
    is_chunked_for_streams = "small_token_budget" in causes and targets.stream_ns is not None
    return is_chunked_for_streams and bool(value(db, "SELECT bool_or(ttft_over_ns > 0) FROM _overshoots"))


def _prompts_share(db: Connection) -> float:
    query = "SELECT sum(ns) FILTER (phase = 'interference') / sum(ns) FROM ledger WHERE stage = 'stream'"
    return float(value(db, query) or 0)


def _from_steps(inquiry: Inquiry) -> Answer:
    db, target_ns = inquiry.db, inquiry.targets.stream_ns
    if value(db, "SELECT bool_or(role IN ('prefill', 'decode')) FROM instances"):
        return Answer("clear", Fact("It has separate pools already. To weigh them: whatif --set disaggregate=false."))
    if not is_in_question(db, inquiry.targets, inquiry.causes):
        template = (
            "Prompts take {share} of the streams' time and stall none for long, so separate pools would gain little."
        )
        return Answer("clear", Fact(template, share=_prompts_share(db)))
    if target_ns is None:
        template = (
            "Prompts take {share} of the streams' time. Whether chunking is enough needs --slo-itl-ms or --slo-tpot-ms."
        )
        return Answer("cannot_tell", Fact(template, share=_prompts_share(db)))
    if (instance := value(db, _WORST_INSTANCE)) is None:
        return Answer("clear", Fact("Interference breaks no target."))
    load = row(db, _LOAD, instance)
    if load["step_ns"] >= target_ns:
        return Answer("clear", Fact("Decoding alone breaks the target, and a decode pool would be no faster."))
    plan = plan_chunks(db, instance, target_ns)
    obstacle = _obstacle(inquiry, plan, load) if plan else Fact("No chunk fits beside the decodes within the target")
    if plan and not obstacle:
        return Answer("clear", Fact("By estimate, chunking is enough."))
    traffic = "the KV of {tokens_per_s:,.0f} tokens a second (the trace does not record a token's size)."
    if load["kv_bytes"]:
        traffic = "{kv_bytes} of KV a second."
    template = "{obstacle} (estimated). Separate pools would avoid that, and move "
    return Answer("found", Fact(template + traffic, obstacle=obstacle, **load))


def _obstacle(inquiry: Inquiry, plan: ChunkPlan, load: Row) -> Fact | None:
    """Why chunks small enough for the streams will not do."""
    if (load["prompt_share"] or 0) > (room_share := 1 - plan.overhead_ns / plan.step_ns):
        template = (
            "Chunks small enough for the target leave prompts {room_share} of the time, and they need {prompt_share}"
        )
        return Fact(template, room_share=room_share, **load)
    chunked_ns = plan.prefill_ns(load["longest_tokens"])
    if load["longest_tokens"] * plan.token_ns < (inquiry.targets.ttft_ms or 0) * 1e6 < chunked_ns:
        return Fact(
            "Chunks small enough for the streams would stretch the longest prompt to {chunked_ns}, past a TTFT target "
            "that it could meet alone",
            chunked_ns=chunked_ns,
        )
    if "small_token_budget" in inquiry.causes and plan.token_budget <= (load["token_budget"] or 0):
        return Fact("Chunks are already small enough to starve prompts, and the target needs them no larger")
    return None


def _from_the_client(inquiry: Inquiry) -> Answer:
    return _CHUNK_FIRST if "prefill_interference" in inquiry.causes else NEEDS_SERVER


def _from_overlaps(inquiry: Inquiry) -> Answer:
    if has_unseen_company(inquiry.db):
        return UNSEEN_COMPANY
    if (
        inquiry.causes & {"prefill_interference", "small_token_budget"}
        or _prompts_share(inquiry.db) >= _MOST_OF_STREAMS
    ):
        return _CHUNK_FIRST
    if not value(inquiry.db, "SELECT count(tpot_ns) > 0 AND EXISTS (FROM _prompt_windows) FROM requests"):
        return Answer("cannot_tell", Fact("That needs to know when prompts ran, and streams beside them."))
    return Answer("clear", Fact("By estimate, prompts are not what holds streams up, so pools would not help."))
