"""Tokenizing, detokenizing or the HTTP layer."""

from tracekit.diagnosis.case import MAX_CULPRITS, Case, span_ids
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import duration, percent


def explain(case: Case) -> Finding:
    if case.main_detail == "delivery":
        return case.finding(
            f"Responses took {duration(case.cost_ns)} in all to leave after their last token was made.",
            [Evidence("The time lies between the last step and the end of the request.", span_ids(case.victims))],
            [],
            "Profile detokenizing and the HTTP layer, and check for clients that read slowly.",
            "More frontend workers compete with the engine for cores.",
        )
    time = case.row("""
        SELECT
            sum(ns) FILTER (phase = 'frontend') AS frontend_ns,
            frontend_ns / sum(ns) AS share,
            (SELECT coalesce(sum(tokenize_ns), 0) FROM _selected) AS tokenize_ns
        FROM ledger WHERE stage = 'ttft'
    """)
    slow_to_tokenize = case.rows(
        """
        FROM _selected LEFT JOIN _yardsticks USING (instance)
        WHERE tokenize_ns > typical_step_ns ORDER BY tokenize_ns DESC LIMIT ?
        """,
        MAX_CULPRITS,
    )
    text = (
        f"Time before the queue is {percent(time['share'])} of all time to first token: "
        f"{duration(time['tokenize_ns'])} tokenizing, and "
        f"{duration(max(time['frontend_ns'] - time['tokenize_ns'], 0))} around it."
    )
    advice = "Profile the HTTP layer, and add frontend workers: the time is not in the tokenizer."
    if slow_to_tokenize:
        advice = "Send token ids, trim text before it is tokenized, or tokenize on more threads."
    return case.finding(
        f"Requests lost {duration(case.cost_ns)} before they reached the engine's queue.",
        [Evidence(text, span_ids(slow_to_tokenize or case.victims))],
        slow_to_tokenize,
        advice,
        "More frontend work in parallel competes with the engine for cores.",
    )
