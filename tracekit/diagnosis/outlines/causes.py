"""Each cause in words. The costs are settled in sql/outlines/; where one has several explanations, all are named."""

from collections.abc import Callable
from typing import Any

from tracekit.database import value
from tracekit.diagnosis.case import MAX_CULPRITS, Case, span_ids
from tracekit.diagnosis.causes import outside_engine
from tracekit.diagnosis.causes.kv_pressure import describe_losses
from tracekit.diagnosis.engines import engine_of
from tracekit.diagnosis.outlines.checks import slow_streams
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration, percent, series

# A limit on slots holds the number running constant for as long as anyone waits.
_AT_LIMIT_SHARE = 0.85
# A prompt that cost others this much less than the worst did is a bystander.
_CULPRIT_SHARE = 0.1
_SLOWER_STEPS = "Larger batches make each step slower, so every stream's gaps grow, and they use more KV."
_WORSE_ANSWERS = "Shorter prompts and smaller models can give worse answers; a faster device costs more."


def _queueing(case: Case) -> Finding:
    share = value(case.db, "SELECT sum(ns) FILTER (phase = 'queue') / sum(ns) FROM ledger")
    crowd = case.rows(
        "SELECT running, ns / sum(ns) OVER () AS share FROM _crowding WHERE instance = ? ORDER BY running DESC",
        case.engine["instance"],
    )
    usual = [level["running"] for level in crowd if level["share"] >= 0.05] or [crowd[0]["running"]]
    summary = f"{count(case.victims[0]['num_victims'], 'request')} waited {duration(case.cost_ns)} in all in the queue"
    evidence = [Evidence(f"The queue is {percent(share)} of all request time.", span_ids(case.victims))]
    if value(case.db, "SELECT count(*) FROM instances") > 1:
        summary += f". Most of it was on instance {case.engine['instance']}"
    gauges = engine_of(case.db).kv_gauges
    at_limit = next(level for level in crowd if level["running"] == usual[0])
    if at_limit["share"] >= _AT_LIMIT_SHARE and usual[0]:
        text = f"For {percent(at_limit['share'])} of the time that anyone waited, exactly {usual[0]} were running."
        advice = (
            f"If {case.flag('max_seqs')} is {usual[0]}, raise it or add a replica. If it is higher, the KV pool may "
            f"hold only that many: see {gauges}."
        )
        evidence.append(Evidence(text, basis="estimated"))
        return case.finding(f"{summary}, while {usual[0]} ran at a time.", evidence, [], advice, _SLOWER_STEPS)
    text = (
        f"While requests waited, the number running moved between {usual[-1]} and {usual[0]}. {slow_streams(case.db)}"
    )
    evidence.append(Evidence(text.strip(), basis="estimated"))
    return case.finding(
        f"{summary}, and not for a fixed number of slots: KV pressure does that, and so does a spent token budget.",
        evidence,
        [],
        f"See {gauges}. If the pool is full, raise {case.flag('num_blocks')}: a larger {case.flag('max_seqs')} would "
        f"not help. If it is not, raise {case.flag('token_budget')} or add a replica.",
        "A larger pool leaves the device less spare memory; a larger budget lengthens the gaps between tokens.",
    )


def _culprits(case: Case, cost: str) -> list[dict[str, Any]]:
    """Of the outsized prompts, if there are any, those that cost most."""
    return case.rows(
        f"""
        WITH suspects AS (
            SELECT *, request_no IN (SELECT request_no FROM _piece_shares WHERE sort = 'outsized') AS is_outsized
            FROM _blame JOIN _requests USING (request_no)
            WHERE instance IN (SELECT instance FROM instances)
                AND first_token_ns > (SELECT min(start_ns) FROM requests)
                AND start_ns < (SELECT max(end_ns) FROM requests)
        )
        FROM suspects JOIN (SELECT request_no, ns AS prefill_ns FROM _ledger WHERE phase = 'prefill') USING (request_no)
        WHERE is_outsized
        QUALIFY {cost} >= ? * max({cost}) OVER () ORDER BY {cost} DESC, request_no LIMIT ?
        """,
        _CULPRIT_SHARE,
        MAX_CULPRITS,
    )


def _who(culprit: dict[str, Any]) -> str:
    length = "" if culprit["input_tokens"] is None else f" ({count(culprit['input_tokens'], 'prompt token')})"
    return f"{culprit['request_id']}{length}"


def _prefill_interference(case: Case) -> Finding:
    culprits = _culprits(case, "interference_ns + queue_delay_ns")
    seen = case.row("""
        SELECT
            arg_max(request_id, step_wait_ns) AS waiter, arg_max(span_id, step_wait_ns) AS span_id,
            max(step_wait_ns) AS wait_ns, max(worst_gap_ns) AS worst_gap_ns,
            (SELECT coalesce(sum(ns), 0) FROM ledger WHERE phase = 'interference') AS lost_ns
        FROM _selected
    """)
    text = f"Streams were slower by {duration(seen['lost_ns'])} in all while others' prompts ran."
    evidence = [Evidence(text, span_ids(culprits), "estimated")]
    if seen["worst_gap_ns"] is not None:
        evidence.append(Evidence(f"The worst gap between tokens was {duration(seen['worst_gap_ns'])}."))
    if seen["wait_ns"]:
        text = (
            f"{seen['waiter']} waited {duration(seen['wait_ns'])} for the running step before it reached the queue; "
            f"a decode step takes about {duration(case.engine['typical_step_ns'])}."
        )
        evidence.append(Evidence(text, [seen["span_id"]], "estimated"))
    summary = f"Many prompts, none of them unusual, held others up for about {duration(case.cost_ns)} in all."
    if culprits:
        top = culprits[0]
        streams = case.row("SELECT count(*) AS n FROM _stalls WHERE culprit_no = ?", top["request_no"])["n"]
        harms = {count(streams, "stream"): top["interference_ns"], "those waiting to start": top["queue_delay_ns"]}
        cost = series(f"{whom} about {duration(ns)}" for whom, ns in harms.items() if ns)
        summary = f"Request {_who(top)} ran its prompt for about {duration(top['prefill_ns'])}, which cost {cost}."
    is_chunked = case.rows("FROM _chunking WHERE instance = ?", case.engine["instance"])
    chunking = "" if is_chunked else f", with {case.flag('chunked_prefill')}"
    advice = f"Lower {case.flag('token_budget')}{_chunk_size(case, culprits)}{chunking}."
    if "small_token_budget" in case.all_causes:
        advice = f"{advice[:-1]}, but only if streams matter more than the prompts that already queue behind chunks."
    trade_off = "Long prompts will take more steps, so their TTFT grows, as does the wait of prompts behind them."
    return case.finding(summary, evidence, culprits, advice, trade_off)


def _chunk_size(case: Case, culprits: list[dict[str, Any]]) -> str:
    """A power of two that holds two and a half steps of prompt work, or less to meet a target."""
    priced = [c for c in culprits if c["input_tokens"] and c["prefill_ns"]]
    step_ns = case.engine["typical_step_ns"]
    room_ns = min(2.5 * step_ns, (case.targets.stream_ns or 10 * step_ns) - step_ns)
    if not priced or room_ns <= 0:
        return ""
    token_ns = max(c["prefill_ns"] / max(c["input_tokens"] - (c["cached_tokens"] or 0), 1) for c in priced)
    streams = case.row("SELECT quantile_disc(streams, 0.9) AS n FROM _pieces")["n"]
    return f" to about {1 << max(int(room_ns / token_ns + streams).bit_length() - 1, 4)} (an estimate)"


def _small_token_budget(case: Case) -> Finding:
    culprits = _culprits(case, "queue_delay_ns")
    evidence = [
        Evidence(
            f"Requests queued for {duration(top['queue_delay_ns'])} in all while {_who(top)} ran in chunks.",
            span_ids(culprits),
            "estimated",
        )
        for top in culprits[:1]
    ]
    advice = f"Raise {case.flag('token_budget')}, or send long prompts to another replica."
    if cap := engine_of(case.db).flags.get("prompt_share"):
        advice = f"Set {cap} below {case.flag('token_budget')}, so that a long prompt leaves room for short ones."
    return case.finding(
        f"Requests lost about {duration(case.cost_ns)} queued behind the chunks of long prompts.",
        evidence,
        culprits,
        advice,
        "Whatever gives short prompts room lengthens either the steps or the long prompts' TTFT.",
    )


def _kv_pressure(case: Case) -> Finding:
    longest = case.rows("SELECT *, count(*) OVER () AS total FROM preemptions ORDER BY end_ns - start_ns DESC LIMIT 3")
    evidence = [
        Evidence(
            f"{count(worst['total'], 'retraction')}; the longest kept {worst['request_id']} out for "
            f"{duration(worst['end_ns'] - worst['start_ns'])}.",
            span_ids(longest),
        )
        for worst in longest[:1]
    ]
    return case.finding(
        describe_losses(case),
        evidence,
        [],
        f"Raise {case.flag('num_blocks')}. If memory is short, lower {case.flag('max_seqs')} or add a replica.",
        "A larger pool leaves the device less spare memory; fewer slots move the wait to the queue.",
    )


def _plain(summary: str, advice: str, trade_off: str, *, blames_victims: bool = False) -> Callable[[Case], Finding]:
    """For a cause of which outlines say no more than its cost, and who bore it."""

    def explain(case: Case) -> Finding:
        engine = engine_of(case.db)
        words = {"cost": duration(case.cost_ns), "see_more": engine.see_more, **engine.flags}
        evidence = [Evidence("These requests lost most.", span_ids(case.victims), "estimated")]
        culprits = case.victims if blames_victims else []
        return case.finding(summary.format(**words), evidence, culprits, advice.format(**words), trade_off)

    return explain


def _slow_decode(case: Case) -> Finding:
    batch = value(case.db, "SELECT sum(streams * length_ns) / sum(length_ns) FROM _cut_time WHERE streams > 0")
    advice, trade_off = "Use a narrower dtype, a smaller model or a faster device.", _WORSE_ANSWERS
    if batch >= 2:
        advice += f" With {batch:.0f} streams at a time, a lower {{max_seqs}} may also help."
        trade_off += " Fewer slots lengthen the queue."
    summary = (
        "Even without others' prompts, streams are past their target, by about {cost} in all. Pauses, and any "
        "preemption that is not recorded, are inside that time."
    )
    return _plain(summary, advice, trade_off)(case)


EXPLAINERS: dict[str, Callable[[Case], Finding]] = {
    "queueing": _queueing,
    "prefill_interference": _prefill_interference,
    "small_token_budget": _small_token_budget,
    "kv_pressure": _kv_pressure,
    "outside_engine": outside_engine.explain,
    "frontend": _plain(
        "Requests lost about {cost} before the queue or after their last token, and no running prompt accounts for "
        "it. That is the frontend, unless the engine's own process was paused.",
        "Profile the API server: tokenizing, templates and detokenizing. Send token ids, or add frontend processes.",
        "More frontend work in parallel competes with the engine for cores.",
    ),
    "kv_transfer": _plain(
        "Moving KV to the decode worker cost requests {cost}, which includes any wait for room there.",
        "If the decode side's KV pool is full, raise {num_blocks} there. Otherwise use a faster link, or one worker.",
        "On one worker, prompts share steps with streams again.",
        blames_victims=True,
    ),
    "long_prompts": _plain(
        "Prefill alone puts requests past the TTFT target, by about {cost} in all. A missed cache hit looks the same.",
        "Cut those prompts, give them a shared prefix, or use a faster device or a smaller model.",
        _WORSE_ANSWERS,
        blames_victims=True,
    ),
    "slow_decode": _slow_decode,
    "unknown": _plain(
        "Requests lost about {cost} where these spans cannot say why. A pause, a preemption or a missed cache hit "
        "would look like this.",
        "This needs each step and token time. {see_more}",
        "A fuller trace is larger.",
    ),
}
