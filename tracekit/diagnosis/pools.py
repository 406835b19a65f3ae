"""The last step: is there interference that no chunk size can remove without breaking something else?"""

from tracekit.database import Connection, row, value
from tracekit.diagnosis.chunk_size import plan_chunks
from tracekit.diagnosis.engines import engine_of
from tracekit.diagnosis.results import Check
from tracekit.diagnosis.targets import Targets
from tracekit.wording import duration, percent, size

NAME = "Separate pools?"


def check(db: Connection, targets: Targets, causes: set[str]) -> Check:
    if value(db, "SELECT bool_or(role = 'decode') FROM instances"):
        return Check(NAME, "clear", "It has separate pools already. To weigh them: whatif --set disaggregate=false.")
    if not is_in_question(db, targets, causes):
        return Check(NAME, "clear", "Prompts are not what holds streams up, so separate pools would not help.")
    if targets.stream_ns is None:
        return Check(
            NAME, "cannot_tell", "Try chunking first. Whether it is enough needs --slo-itl-ms or --slo-tpot-ms."
        )
    instance = value(
        db,
        """
        SELECT instance FROM _charges JOIN requests USING (request_no) JOIN _overshoots USING (request_no)
        WHERE violates AND cause IN ('prefill_interference', 'small_token_budget')
        GROUP BY instance ORDER BY sum(ns) DESC LIMIT 1
        """,
    )
    if instance is None:
        return Check(NAME, "clear", "Interference breaks no target.")
    load = row(
        db,
        """
        WITH window_ns AS (
            SELECT nullif(greatest(max(end_ns) - min(start_ns) - _idle_ns($1), 0), 0) FROM steps WHERE instance = $1
        )
        SELECT
            (SELECT sum(work_ns) FROM _step_costs SEMI JOIN steps USING (step_no) WHERE instance = $1)
                / (FROM window_ns) AS prompt_share,
            sum(input_tokens) * 1e9 / (FROM window_ns) AS tokens_per_s,
            max(input_tokens - coalesce(cached_tokens, 0)) AS longest_tokens,
            any_value(kv_bytes_per_token) AS kv_bytes_per_token,
            any_value(token_budget) AS token_budget,
            any_value(typical_step_ns) AS step_ns
        FROM requests JOIN instances USING (instance) WHERE instance = $1
        """,
        instance,
    )
    if load["step_ns"] >= targets.stream_ns:
        return Check(NAME, "clear", "Decoding alone breaks the target, and a decode pool would be no faster.")
    plan = plan_chunks(db, instance, targets.stream_ns)
    ttft_ns = (targets.ttft_ms or 0) * 1e6
    longest_tokens = load["longest_tokens"] or 0
    if plan is None:
        obstacle = "No chunk fits beside the decodes within the target"
    elif load["prompt_share"] > (room := 1 - plan.overhead_ns / plan.step_ns):
        obstacle = (
            f"Chunks small enough for the target leave prompts {percent(room)} of the time, and they need "
            f"{percent(load['prompt_share'])}"
        )
    elif longest_tokens * plan.token_ns < ttft_ns < plan.prefill_ns(longest_tokens):
        obstacle = (
            "Chunks small enough for the streams would stretch the longest prompt to "
            f"{duration(plan.prefill_ns(longest_tokens))}, past a TTFT target that it could meet alone"
        )
    elif "small_token_budget" in causes and plan.token_budget <= (load["token_budget"] or 0):
        obstacle = "Chunks are already small enough to starve prompts, and the target needs them no larger"
    else:
        move = f"{engine_of(db).flags['token_budget']} {plan.token_budget}"
        return Check(NAME, "clear", f"By estimate, chunking is enough: try {move} first.")
    traffic = f"the KV of {load['tokens_per_s'] or 0:,.0f} tokens a second (the trace does not record a token's size)"
    if load["kv_bytes_per_token"]:
        traffic = f"{size(load['tokens_per_s'] * load['kv_bytes_per_token'])} of KV a second"
    return Check(NAME, "found", f"{obstacle} (estimated). Separate pools would avoid that, and move {traffic}.")


def is_in_question(db: Connection, targets: Targets, causes: set[str]) -> bool:
    return "prefill_interference" in causes or _chunks_break_ttft(db, targets, causes)


def _chunks_break_ttft(db: Connection, targets: Targets, causes: set[str]) -> bool:
    """Chunking may already have traded the streams' stalls for a missed TTFT target."""
    if "small_token_budget" not in causes or targets.stream_ns is None:
        return False
    return bool(value(db, "SELECT bool_or(ttft_over_ns > 0) FROM _overshoots"))
