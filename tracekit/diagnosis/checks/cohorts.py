"""Step 2: whether requests of some length fare far worse than the rest."""

from tracekit.diagnosis.checks.inquiry import Inquiry
from tracekit.diagnosis.facts import Answer, Fact
from tracekit.store.database import row, rows

_COHORT_RATIO = 3
# Fewer are single requests, which step 1 is for.
_MIN_REQUESTS = 5
_METRICS = {"ttft_p50_ms": "TTFT", "tpot_p50_ms": "TPOT"}


def check(inquiry: Inquiry) -> Answer:
    db = inquiry.db
    overall = row(db, "SELECT median(ttft_ns) / 1e6 AS ttft_p50_ms, median(tpot_ns) / 1e6 AS tpot_p50_ms FROM requests")
    groups = rows(db, "FROM cohorts")
    ratios = [
        (group[metric] / overall[metric], metric, group)
        for group in groups
        for metric in _METRICS
        if group[metric] is not None and overall[metric]
    ]
    if not ratios:
        return Answer("cannot_tell", Fact("No request has both its lengths and a token time."))
    ratios = [entry for entry in ratios if entry[2]["requests"] >= _MIN_REQUESTS]
    if not ratios:
        return Answer("cannot_tell", Fact("No cohort by length has {least} requests.", least=_MIN_REQUESTS))
    ratio, metric, group = max(ratios, key=lambda entry: entry[0])
    if ratio < _COHORT_RATIO:
        template = (
            "No cohort by length, of {least} requests or more, has a median TTFT or TPOT three times the overall."
        )
        return Answer("clear", Fact(template, least=_MIN_REQUESTS))
    template = (
        "With prompts of {input_from:,}-{input_to:,} tokens and outputs of {output_from:,}-{output_to:,} "
        "({requests:request}), median {metric} is {median_ns}, {ratio:.1f} times the overall."
    )
    return Answer("found", Fact(template, **group, metric=_METRICS[metric], median_ns=group[metric] * 1e6, ratio=ratio))
