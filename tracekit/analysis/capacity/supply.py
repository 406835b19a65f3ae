"""From a trace: how full the engine was, overall and over time, and how much more it could take."""

from typing import Any

from tracekit.analysis.capacity.demand import describe_demand
from tracekit.diagnosis import clocks
from tracekit.ledger.build import require_delays
from tracekit.ledger.scope import count_bystanders
from tracekit.model.instances import is_predicted
from tracekit.present.numbers import count
from tracekit.present.sentences import word_each
from tracekit.store.database import Connection, row, rows, value
from tracekit.store.progress import working

_OCCUPANCY = """
    sum(decode_seqs * busy_ns) / sum(busy_ns) AS mean_decodes,
    max(decode_seqs) AS peak_decodes,
    sum(kv_blocks_used / nullif(num_blocks, 0) * busy_ns) / sum(busy_ns) AS mean_kv_share,
    max(kv_blocks_used / nullif(num_blocks, 0)) AS peak_kv_share
"""


@working("Measuring load and headroom")
def trace_capacity(db: Connection) -> dict[str, Any]:
    require_delays(db)
    requests = rows(db, "SELECT start_ns, input_tokens, output_tokens FROM requests ORDER BY start_ns")
    arrivals_ns, inputs, outputs = ([request[name] for request in requests] for name in requests[0])
    report = describe_demand(arrivals_ns, inputs, outputs, value(db, "SELECT idle_ns FROM _period"))
    _add_engine_windows(db, report["windows"], requests[0]["start_ns"], round(report["window_s"] * 1e9))
    served = row(db, "FROM metrics")
    roofline = rows(
        db,
        """
        SELECT
            kind, count(*) AS steps, median(flops) AS flops, median(bytes_per_s) AS bytes_per_s,
            median(compute_share) AS compute_share, median(bandwidth_share) AS bandwidth_share,
            mode(nearer_roof) AS nearer_roof
        FROM roofline GROUP BY kind ORDER BY kind
        """,
    )
    cannot_tell = (
        [] if roofline else ["Compute-bound or bandwidth-bound: the trace records no device peaks or model size."]
    )
    if not row(db, "SELECT count(*) AS n FROM steps")["n"]:
        cannot_tell.append("How full the engine was, or its headroom: the trace holds no engine steps.")
    if row(db, "SELECT count(*) AS n FROM requests WHERE status != 'ok'")["n"]:
        cannot_tell.append(
            "The output that was asked for: requests that did not finish count only the tokens they got."
        )
    if bystanders := count_bystanders(db):
        cannot_tell.append(
            "The room that is left: the load is the selected requests' alone, and "
            f"{count(bystanders, 'other request')} shared their instances. Decodes and KV use count them all."
        )
    return {
        "source": "trace",
        "predicted": is_predicted(db),
        **report,
        "served_output_tokens_per_s": served["output_tokens_per_s"],
        **{name: served[name] for name in ("ttft_ms", "itl_ms", "tpot_ms", "e2e_ms")},
        **row(db, f"SELECT {_OCCUPANCY} FROM steps JOIN instances USING (instance)"),
        "headroom": _headroom(db, report),
        "roofline": roofline,
        "cannot_tell": word_each(clocks.problems(db) + clocks.cannot_tell(db)) + cannot_tell,
    }


def headroom_labels(headroom: dict[str, Any]) -> dict[str, str]:
    seen, full = (headroom[name]["batch"] or "unknown size" for name in ("decode", "decode_extrapolated"))
    return {
        "prefill": "prefill",
        "decode": f"decode, at the largest batch seen ({seen})",
        "decode_extrapolated": f"decode, extrapolated to a batch of {full}",
    }


def _add_engine_windows(db: Connection, windows: list[dict[str, Any]], origin_ns: int, width_ns: int) -> None:
    found = rows(
        db,
        f"""
        WITH
            occupancy AS (
                SELECT (start_ns - $1) // $2 AS window_no, {_OCCUPANCY}
                FROM steps JOIN instances USING (instance) WHERE start_ns >= $1 GROUP BY 1
            ),
            first_tokens AS (
                SELECT (start_ns - $1) // $2 AS window_no, _percentiles(ttft_ns / 1e6) AS ttft_ms
                FROM requests GROUP BY 1
            ),
            placed AS (SELECT (time_ns - $1) // $2 AS part, gap_ns, number FROM _gaps),
            gaps AS (SELECT part AS window_no, _in_ms(p50_ns, p90_ns, p99_ns) AS itl_ms FROM _gap_percentiles('placed'))
        SELECT * EXCLUDE window_no FROM range($3) AS windows(window_no)
        LEFT JOIN occupancy USING (window_no) LEFT JOIN first_tokens USING (window_no) LEFT JOIN gaps USING (window_no)
        ORDER BY window_no
        """,
        origin_ns,
        width_ns,
        len(windows),
    )
    for window, engine in zip(windows, found, strict=True):
        window.update(engine)


def _headroom(db: Connection, demand: dict[str, Any]) -> dict[str, Any]:
    """Estimates of each phase's top rate with the engines to itself, summed over instances.

    Decode is priced twice: at the largest batch that the run held, and, by extrapolation, at the
    largest that its slots and blocks allow.
    """
    top = row(
        db,
        """
        WITH
            work AS (
                SELECT
                    instance,
                    sum(prompt_tokens) * 1e9 / nullif(sum(work_ns), 0) AS prefill_rate,
                    sum(decode_context_tokens) / nullif(sum(decode_seqs), 0) AS context_tokens,
                    max(decode_seqs) AS seen_batch
                FROM _step_costs SEMI JOIN steps USING (step_no)
                GROUP BY instance
            ),
            priced AS (
                SELECT
                    *,
                    decode_seq_ns + decode_context_ns * context_tokens AS seq_ns,
                    greatest(seen_batch, least(max_seqs, floor(num_blocks * block_size / context_tokens)))::BIGINT
                        AS full_batch
                FROM work JOIN cost_models USING (instance) JOIN instances USING (instance)
            )
        SELECT
            sum(prefill_rate) AS prefill,
            sum(seen_batch * 1e9 / nullif(step_ns + seen_batch * seq_ns, 0)) AS decode,
            -- A run with only tiny batches, or no cost found for a sequence, says nothing of larger ones.
            if(bool_and(seen_batch >= 4 AND seq_ns > 0), sum(full_batch * 1e9 / (step_ns + full_batch * seq_ns)), NULL)
                AS decode_full,
            max(seen_batch) AS seen_batch,
            max(full_batch) AS full_batch,
            (SELECT sum(input_tokens - coalesce(cached_tokens, 0) - coalesce(remote_tokens, 0)) FROM requests)
                AS prefill_tokens,
            (SELECT sum(output_tokens - least(output_tokens, 1)) FROM requests) AS decode_tokens
        FROM priced
        """,
    )

    def room(tokens: int | None, top_rate: float | None) -> dict[str, float | None]:
        period_s = demand["duration_s"] - demand["idle_s"]
        needed = tokens / period_s if period_s > 0 and tokens is not None else None
        share = needed / top_rate if needed is not None and top_rate else None
        return {"needed_tokens_per_s": needed, "top_tokens_per_s": top_rate, "engine_share": share}

    return {
        "basis": "estimated",
        "prefill": room(top["prefill_tokens"], top["prefill"]),
        "decode": {**room(top["decode_tokens"], top["decode"]), "batch": top["seen_batch"]},
        "decode_extrapolated": {**room(top["decode_tokens"], top["decode_full"]), "batch": top["full_batch"]},
    }
