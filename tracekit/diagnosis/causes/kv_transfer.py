"""Moving KV between workers."""

from tracekit.diagnosis.case import Case
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration, size


def explain(case: Case) -> Finding:
    moved = case.row("""
        SELECT
            count(*) AS transfers,
            sum(transfer_bytes) AS bytes,
            sum(end_ns - start_ns - coalesce(transfer_wait_ns, 0)) AS copy_ns,
            arg_max(span_id, end_ns - start_ns) AS span_id
        FROM _child_spans SEMI JOIN requests USING (request_no)
        WHERE name = 'kv_transfer'
    """)
    text = f"{count(moved['transfers'], 'transfer')} spent {duration(moved['copy_ns'])} copying"
    if moved["bytes"] and moved["copy_ns"] > 0:
        text += f" {size(moved['bytes'])}, at {size(moved['bytes'] * 1e9 / moved['copy_ns'])}/s"
    return case.finding(
        f"Moving KV from the prefill worker to the decode worker cost requests {duration(case.cost_ns)}.",
        [Evidence(f"{text}.", [moved["span_id"]])],
        case.victims,
        f"Use a faster link or a narrower dtype, or run both phases on one worker with {case.flag('chunked_prefill')}.",
        "On one worker, prompts share steps with streams again.",
    )
