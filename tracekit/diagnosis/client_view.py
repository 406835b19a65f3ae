"""What the causes and checks have to say when only a client recorded the run. docs/load-tests.md gives the method."""

from tracekit.diagnosis.case import (
    CULPRIT_SHARE,
    MAX_CULPRITS,
    PROMPT_TOKENS,
    Case,
    Row,
    request_ids,
    span_ids,
    with_length,
)
from tracekit.diagnosis.facts import Advice, Blame, Explanation, Fact, Observation, paragraph
from tracekit.store.database import Connection, value

SEE_METRICS = Fact("The server's /metrics or its log would tell: put them beside these spans, or use load --scrape.")

_SLOT_FLAGS = (
    "--max-num-seqs in vLLM, --max-running-requests in SGLang, --parallel in llama.cpp, --max-seqs in tracekit"
)
_BUDGET_FLAGS = (
    "--max-num-batched-tokens in vLLM, --chunked-prefill-size in SGLang, --batch-size in llama.cpp, "
    "--token-budget in tracekit"
)
_SLOT_TIME = Blame(
    "SELECT request_no, end_ns - coalesce(scheduled_ns, first_token_ns) AS weight FROM _suspects",
    "{who} held {share} of the slots",
    is_load=True,
)
# With this much to spare, it was not the tokens that kept one more request out.
_ROOMY_SHARE = 0.8
_MOST_STREAMS = 0.5
_WAITS = """
    WITH changes AS (
        SELECT unnest([sent_ns, end_ns]) AS at_ns, unnest([1, -1]) AS change FROM _client_requests WHERE instance = $1
    )
    SELECT
        (SELECT max(open) FROM (SELECT sum(change) OVER (ORDER BY at_ns, change) AS open FROM changes)) AS open,
        (SELECT sum(ns) FILTER (phase = 'queue') / sum(ns) FROM ledger WHERE stage = 'ttft') AS queue_share,
        median(ttft_ns) AS median_ns, min(ttft_ns) AS best_ns, max(ttft_ns) AS worst_ns,
        median(first_token_ns - scheduled_ns) AS prefill_ns, median(scheduled_ns - queued_ns) AS queue_ns
    FROM _selected WHERE instance = $1
"""
_CULPRITS = """
    WITH stalls AS (
        SELECT culprit_no AS request_no, count(*) AS streams, max(ns) AS longest_ns
        FROM _client_stalls SEMI JOIN requests ON request_no = victim_no GROUP BY ALL
    )
    SELECT *, interference_ns + queue_delay_ns AS harm_ns, harm_ns / sum(harm_ns) OVER () AS blame_share,
        _is_outsized(input_tokens, (SELECT median(input_tokens) FROM _requests)) AS is_outsized,
        -- With no lengths, prompts that ended together cannot be told apart.
        input_tokens IS NOT NULL OR count(*) OVER nearby = 1 AS is_distinct
    FROM _client_harm('_selected', 0, 9223372036854775807) JOIN _requests USING (request_no)
    LEFT JOIN stalls USING (request_no)
    WINDOW nearby AS (ORDER BY first_token_ns RANGE BETWEEN $1::BIGINT PRECEDING AND $1::BIGINT FOLLOWING)
    QUALIFY harm_ns >= $2 * max(harm_ns) OVER () ORDER BY harm_ns DESC, request_no LIMIT $3
"""
_FREEZES = """
    SELECT
        count(*) AS gaps, count(blamed_ns) AS blamed, max(gap_ns) FILTER (blamed_ns > 0) AS worst_ns,
        arg_max(span_id, gap_ns) FILTER (blamed_ns > 0) AS span_id
    FROM _client_blamed_freezes JOIN requests USING (request_no)
"""


def waiting(case: Case) -> Explanation:
    waits = case.row(_WAITS, case.instance["instance"]) | {"victims": case.num_victims, "cost_ns": case.cost_ns}
    spread = Fact("TTFT ran from {best_ns} to {worst_ns}, with a median of {median_ns}.", **waits)
    evidence = [Observation(spread, span_ids(case.victims))]
    if waits["prefill_ns"] is not None:
        queue = "" if waits["queue_ns"] is None else ", and the median wait in its queue {queue_ns}"
        reported = Fact("By the server's own timings, the median prefill took {prefill_ns}" + queue + ".", **waits)
        evidence.append(Observation(reported))
    if case.main_detail == "max_seqs":
        return _for_a_slot(case, waits, evidence)
    summary = Fact(
        "{victims:request} waited {cost_ns} in all in the server's queue, by its own timings. No fixed number of slots "
        "shows: KV pressure does that, and so do a spent token budget and other clients' requests.",
        **waits,
    )
    price = Fact(
        "A larger pool leaves the device less spare memory; a larger budget lengthens the gaps between tokens."
    )
    move = Fact("If the pool is full, enlarge it. If it is not, raise the token budget or add a replica.")
    return Explanation(summary, evidence, [], Advice(paragraph(SEE_METRICS, move), price), _SLOT_TIME)


def _for_a_slot(case: Case, waits: Row, evidence: list[Observation]) -> Explanation:
    limit = case.row("FROM _client_limits WHERE instance = ?", case.instance["instance"]) | waits
    ran = "streamed" if waits["prefill_ns"] is None else "ran"
    summary = Fact(
        "{victims:request} waited about {cost_ns} in all for a slot, by estimate: no more than {slots:,} "
        + ran
        + " at "
        "once, of up to {open:,} open.",
        **limit,
    )
    full = Fact(
        "While requests waited, {slots:,} " + ran + ", or all but a few, for {full_share} of the time. Waiting for "
        "another stream to end was {queue_share} of all time to first token.",
        **limit,
    )
    strays = Fact("For an instant, {strays:first token} seemed to exceed that.", **limit) if limit["strays"] else None
    evidence.append(Observation(paragraph(full, strays), basis="estimated"))
    if (limit["needed_share"] or 1) < _ROOMY_SHARE:
        roomy = "KV pressure is unlikely: one more request would typically have made {needed_share} of the most tokens "
        evidence.append(Observation(Fact(roomy + "that ran at once.", **limit), basis="estimated"))
    else:
        summary = paragraph(summary, Fact("A KV pool that holds only that many would look the same."))
    move = Fact(
        "If the server's limit on sequences is {slots:,}, over all its replicas, raise it ({flags}) or add a replica. "
        "If it is higher, look for that number in a gateway's or the client's limit on connections; failing that, "
        "other clients hold the rest, or the KV pool or the token budget admits no more.",
        **limit,
        flags=_SLOT_FLAGS,
    )
    price = Fact("Larger batches make each step slower, so every stream's gaps grow, and they use more KV.")
    return Explanation(summary, evidence, [], Advice(paragraph(move, SEE_METRICS), price), _SLOT_TIME)


def interference(case: Case) -> Explanation:
    step_ns = case.instance["typical_step_ns"]
    culprits, freezes = case.rows(_CULPRITS, step_ns // 2, CULPRIT_SHARE, MAX_CULPRITS), case.row(_FREEZES)
    seen = Fact(
        "Of {gaps:long gap} between tokens, {blamed:,} fell while another request awaited its first token, and ended "
        "as that came. The worst was {worst_ns}; a typical gap is {step_ns}.",
        **freezes,
        step_ns=step_ns,
    )
    evidence = [Observation(seen, span_ids([freezes]))] if freezes["blamed"] else []
    has_lengths = all(culprit["input_tokens"] is not None for culprit in culprits)
    why = "Those prompts are long enough to take that long, at the pace of others' first tokens."
    if not has_lengths:
        why = "That is too often for chance. But with no prompt lengths, a pause that requests set off looks the same."
    evidence.append(Observation(Fact(why), span_ids(culprits), "estimated"))
    summary = Fact("By estimate, prompts held others up for about {cost_ns} in all.", cost_ns=case.cost_ns)
    notable = (one for one in culprits if one["is_outsized"] or one["blame_share"] >= CULPRIT_SHARE)
    named = [one for one in notable if one["streams"] and one["is_distinct"]]
    for top in named[:1]:
        template = "By estimate, the prompt of {who} froze {streams:stream} for about {longest_ns}."
        summary = Fact(template, who=with_length(top), **top)
    advice = Advice(
        Fact("Have the server cut prompts into smaller chunks ({flags}).", flags=_BUDGET_FLAGS),
        Fact("Long prompts will take more steps, so their TTFT grows, as does the wait of prompts behind them."),
    )
    return Explanation(summary, evidence, request_ids(named), advice, PROMPT_TOKENS if has_lengths else None)


def buffering(db: Connection) -> Fact | None:
    query = "SELECT avg(_is_buffered(first_token_ns, last_token_ns, e2e_ns, seen_tokens)::INT) FROM _selected"
    template = (
        "In {share} of streams all tokens arrived at once, as behind a buffering proxy. TTFT and gaps then describe "
        "the buffer, not the engine."
    )
    return Fact(template, share=share) if (share := value(db, query) or 0) >= _MOST_STREAMS else None
