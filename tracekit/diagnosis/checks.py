"""The steps of the diagnosis order that read one run. Each says what it found or ruled out."""

from tracekit.database import Connection, row, rows, value
from tracekit.diagnosis.causes.prefix_cache_miss import misses_by_reason
from tracekit.diagnosis.integrity import has_replicas
from tracekit.diagnosis.results import Check
from tracekit.diagnosis.story import breakdown
from tracekit.wording import count, duration, percent, series

INSIDE = "Inside the engine"
_COHORT_RATIO = 3
_NOTABLE_STEPS = 5


def whole_trace(problems: list[str], remarks: list[str], *, has_steps: bool) -> Check:
    summary = "No step, span or request is missing." if has_steps else "No damage shows, though a lost span would not."
    if problems:
        summary = f"The trace has {count(len(problems), 'problem')}: {problems[0]}"
    return Check("Whole trace", "found" if problems else "clear", " ".join([summary, *remarks]))


def outside_failures(db: Connection) -> str:
    """Empty if there are none."""
    failed = row(db, "SELECT count(*) AS total, count(request_no) AS seen, mode(error) AS error FROM _outside_failures")
    if not failed["total"]:
        return ""
    unseen = failed["total"] - failed["seen"]
    ways = [f"{unseen:,} never reached it"] * bool(unseen) + [f"{failed['seen']:,} broke after it"] * bool(
        failed["seen"]
    )
    most_often = f" (most often: {failed['error']})" if failed["error"] else ""
    return f"{count(failed['total'], 'request')} failed between client and engine: {series(ways)}{most_often}."


def inside_engine(db: Connection, causes: set[str]) -> Check:
    seen = row(
        db,
        """
        SELECT
            count(ttft_ns) AS joined, median(ttft_ns) AS ttft_ns,
            median(network_ttft_ns) AS network_ns, median(network_ttft_ns / nullif(ttft_ns, 0)) AS network_share,
            median(send_delay_ns) AS send_delay_ns
        FROM clients WHERE network_ttft_ns IS NOT NULL
        """,
    )
    failures = outside_failures(db)
    if failures and not seen["joined"]:
        return Check(INSIDE, "found", failures)
    if not seen["joined"]:
        return Check(INSIDE, "cannot_tell", "No client span has a first token, so only the engine's side is known.")
    summary = (
        f"Clients' median TTFT is {duration(seen['ttft_ns'])}. Between client and engine, the first token took a "
        f"median {duration(seen['network_ns'])} ({percent(seen['network_share'] or 0)}); sending was "
        f"{duration(seen['send_delay_ns'] or 0)} late."
    )
    return Check(
        INSIDE, "found" if failures or "outside_engine" in causes else "clear", f"{failures} {summary}".strip()
    )


def worst_request_query(requests: str) -> str:
    """Of those requests, the one that lost most beyond the baseline, or failing that, waited longest to start."""
    return f"""
        SELECT request_no FROM {requests} LEFT JOIN _yardsticks USING (instance) LEFT JOIN (
            SELECT request_no, sum(excess_ns) AS lost_ns
            FROM (FROM _engine_delays UNION ALL BY NAME FROM _outside_delays) GROUP BY request_no
        ) USING (request_no)
        ORDER BY if(lost_ns > {_NOTABLE_STEPS} * typical_step_ns, lost_ns, 0) DESC, ttft_ns DESC NULLS LAST, request_no
        LIMIT 1
    """


def one_request(db: Connection, causes: set[str]) -> Check:
    request_no = value(db, worst_request_query("requests"))
    request = row(db, "FROM requests WHERE request_no = ?", request_no)
    summary = f"The worst served is {request['request_id']}. "
    if request["ttft_ns"] is not None:
        summary += f"TTFT {duration(request['ttft_ns'])}: {breakdown(db, request_no, 'ttft')}."
    elif request["output_tokens"]:
        return Check("One request", "cannot_tell", f"{summary}The step of its first token is not in the trace.")
    else:
        summary += f"It got no token in {duration(request['e2e_ns'])}: {breakdown(db, request_no, 'ttft')}."
    if request["worst_gap_ns"] is not None:
        summary += f" Its worst gap was {duration(request['worst_gap_ns'])}."
    elif request["tpot_ns"] is not None:
        summary += f" Its stream: {breakdown(db, request_no, 'stream')}."
    return Check("One request", "found" if causes - {"outside_engine"} else "clear", summary)


def cohorts(db: Connection) -> Check:
    overall = row(db, "SELECT median(ttft_ns) / 1e6 AS ttft_p50_ms, median(tpot_ns) / 1e6 AS tpot_p50_ms FROM requests")
    groups = rows(db, "FROM cohorts")
    ratios = [
        (group[metric] / overall[metric], metric, group)
        for group in groups
        for metric in overall
        if group[metric] is not None and overall[metric]
    ]
    if not ratios:
        return Check("Cohorts", "cannot_tell", "No request has both its lengths and a token time.")
    ratio, metric, group = max(ratios, key=lambda entry: entry[0])
    if ratio < _COHORT_RATIO:
        summary = f"No cohort by length (of {len(groups)}) has a median TTFT or TPOT three times the overall."
        return Check("Cohorts", "clear", summary)
    return Check(
        "Cohorts",
        "found",
        f"With prompts of {group['input_from']:,}-{group['input_to']:,} tokens and outputs of "
        f"{group['output_from']:,}-{group['output_to']:,} ({count(group['requests'], 'request')}), median "
        f"{metric[:4].upper()} is {duration(group[metric] * 1e6)}, {ratio:.1f} times the overall.",
    )


def uneven_streams(db: Connection, causes: set[str]) -> Check:
    name = "Uneven streams"
    gaps = row(
        db,
        """
        SELECT
            median(gap_ns) FILTER (prompt_tokens = 0) AS plain_ns,
            median(gap_ns) FILTER (prompt_tokens > 0) AS mixed_ns,
            count(gap_ns) FILTER (prompt_tokens > 0) / count(gap_ns) AS mixed_share,
            max(gap_ns) AS worst_ns,
            arg_max(prompt_tokens, gap_ns) AS worst_prompt_tokens,
            arg_max(busy_ns, gap_ns) AS worst_step_ns,
            (SELECT coalesce(sum(ns) FILTER (phase = 'interference'), 0) / sum(ns) FROM ledger WHERE stage = 'stream')
                AS lost_share,
            (SELECT max(token_budget) FROM instances) AS token_budget
        FROM tokens JOIN _steps USING (step_no)
        """,
    )
    if gaps["worst_ns"] is None:
        return Check(name, "cannot_tell", "The trace holds no gap between two tokens.")
    medians = [f"{duration(gaps['plain_ns'])} without a prompt in the step"] if gaps["plain_ns"] is not None else []
    if gaps["mixed_ns"] is not None:
        medians.append(f"{duration(gaps['mixed_ns'])} with one ({percent(gaps['mixed_share'])} of gaps)")
    budget = f" under a budget of {gaps['token_budget']:,}" if gaps["token_budget"] else ""
    summary = (
        f"The median gap is {series(medians)}. The worst, {duration(gaps['worst_ns'])}, ended in a step of "
        f"{duration(gaps['worst_step_ns'])} with "
        f"{count(gaps['worst_prompt_tokens'], 'prompt token')}{budget}. Prompts took about "
        f"{percent(gaps['lost_share'] or 0)} of stream time."
    )
    found = causes & {"prefill_interference", "small_token_budget", "host_stall", "slow_decode", "kv_transfer"}
    if gaps["worst_ns"] > 2 * _NOTABLE_STEPS * (gaps["plain_ns"] or gaps["mixed_ns"]):
        found |= causes & {"kv_pressure"}
    return Check(name, "found" if found else "clear", summary + (f" See {series(sorted(found))}." if found else ""))


def kv_pressure(db: Connection, causes: set[str]) -> Check:
    name = "KV pressure"
    use = row(
        db,
        """
        SELECT
            max(kv_blocks_used / nullif(num_blocks, 0)) AS peak_share,
            count(*) FILTER (wait_reason = 'kv_blocks') AS blocked_steps,
            count(*) AS steps,
            (SELECT count(*) FROM preemptions) AS preemptions,
            (SELECT coalesce(sum(new_tokens), 0) FROM members WHERE kind = 'recompute') AS recomputed_tokens,
            (SELECT sum(cached_tokens) / nullif(sum(input_tokens), 0) FROM requests) AS hit_share
        FROM steps JOIN instances USING (instance)
        """,
    )
    outcome = "found" if causes & {"kv_pressure", "prefix_cache_miss"} else None
    if not use["steps"] and not outcome:
        return Check(name, "cannot_tell", "Without steps, the use of KV blocks is not known.")
    peak = "" if use["peak_share"] is None else f"Use peaked at {percent(use['peak_share'])} of the pool. "
    summary = (
        f"{peak}{count(use['preemptions'], 'preemption')}, {count(use['recomputed_tokens'], 'token')} recomputed, "
        f"admission blocked in {count(use['blocked_steps'], 'step')}."
    )
    if use["hit_share"] is not None:
        summary += f" The cache supplied {percent(use['hit_share'])} of prompt tokens"
        misses = [f"about {duration(miss['prefill_ns'])} ({miss['reason']})" for miss in misses_by_reason(db)]
        summary += f"; misses cost {series(misses)}." if misses else "."
    if not outcome and has_replicas(db):
        return Check(name, "cannot_tell", f"{summary} Reuse lost between instances would not show.")
    return Check(name, "found" if outcome else "clear", summary)


def bundled_tokens(db: Connection) -> list[str]:
    """For `cannot_tell`, if tokens were timed several at once."""
    bundle = value(
        db,
        """
        SELECT sum(output_tokens) / sum(times)
        FROM requests JOIN (SELECT request_no, count(*) AS times FROM tokens GROUP BY ALL) USING (request_no)
        WHERE status = 'ok'
        """,
    )
    if (bundle or 0) < 1.05:
        return []
    return [f"The true gap between tokens: they came {bundle:.1f} to a chunk, and ITL here is between chunks."]
