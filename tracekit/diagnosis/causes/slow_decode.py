"""Decode steps themselves break the target on a stream."""

from tracekit.diagnosis.case import REPLICA_COST, Case, span_ids
from tracekit.diagnosis.device import device_use
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration

NO_BATCH_SIZE_FITS = (
    "No value of {} serves this load within target: more slots slow the streams, and fewer lengthen the queue. "
    "Add a replica, or limit the arrival rate."
)


def explain(case: Case) -> Finding:
    target_ns = case.targets.stream_ns
    assert target_ns is not None
    engine = case.engine
    over = "FROM _step_costs WHERE instance = ? AND decode_seqs > 0 AND overhead_ns > ?"
    slow = case.row(
        f"""
        SELECT
            count(*) AS steps,
            median(overhead_ns) AS ns,
            median(decode_seqs) AS seqs,
            sum(decode_context_tokens) / sum(decode_seqs) AS context_tokens
        {over}
        """,
        engine["instance"],
        target_ns,
    )
    slowest = case.rows(f"{over} ORDER BY overhead_ns DESC LIMIT 3", engine["instance"], target_ns)
    summary = (
        f"Decoding alone puts {count(case.victims[0]['num_victims'], 'stream')} past the target of "
        f"{duration(target_ns)} a token."
    )
    evidence = []
    if slow["steps"]:
        text = (
            f"{count(slow['steps'], 'step')} were over it without counting any prompt: typically "
            f"{duration(slow['ns'])} for {slow['seqs']:.0f} sequences of {slow['context_tokens']:,.0f} tokens."
        )
        evidence.append(Evidence(text, span_ids(slowest)))

    if use := device_use(case.db):
        evidence.append(Evidence(use.summary))
        if use.starved_advice:
            advice = f"A faster device would not help. {use.starved_advice}"
            return case.finding(
                summary, evidence, [], advice, "Graphs and compilation lengthen start-up and take memory."
            )

    seq_ns = (engine["decode_seq_ns"] or 0) + (engine["decode_context_ns"] or 0) * (slow["context_tokens"] or 0)
    fitting_seqs = int((target_ns - engine["step_ns"]) / seq_ns) if seq_ns else 0
    if fitting_seqs >= 1 and "queueing" in case.all_causes:
        return case.finding(summary, evidence, [], NO_BATCH_SIZE_FITS.format(case.setting("max_seqs")), REPLICA_COST)
    if 1 <= fitting_seqs < (slow["seqs"] or 0):
        advice = f"Lower {case.setting('max_seqs')} to {fitting_seqs}, the most that by estimate fit the target."
        return case.finding(summary, evidence, [], advice, "Throughput falls, and the extra requests queue.")
    advice = "A smaller batch would not help. Use a narrower dtype, a smaller model or a faster device."
    trade_off = "Narrower types and smaller models can give worse answers; a faster device costs more."
    return case.finding(summary, evidence, [], advice, trade_off)
