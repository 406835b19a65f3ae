"""A request's own unavoidable prefill breaks the TTFT target."""

from tracekit.diagnosis.case import Case, span_ids
from tracekit.diagnosis.results import Evidence, Finding
from tracekit.wording import count, duration


def explain(case: Case) -> Finding:
    assert case.targets.ttft_ms is not None
    target_ns = case.targets.ttft_ms * 1e6
    own = case.row("""
        SELECT median(own_ns) AS own_ns, median(input_tokens - coalesce(cached_tokens, 0)) AS tokens
        FROM _stages JOIN _requests USING (request_no) WHERE stage = 'ttft' AND own_over_ns > 0
    """)
    summary = (
        f"{count(case.victims[0]['num_victims'], 'request')} would miss the TTFT target of {duration(target_ns)} "
        f"on prefill alone, which typically takes {duration(own['own_ns'])}."
    )
    text = f"Their median prompt has {own['tokens'] or 0:,.0f} tokens that the cache could not have supplied."
    # A request waits out the running step and then needs one of its own.
    floor_ns = 2 * case.engine["typical_step_ns"] if case.engine["decode_only_steps"] else 0
    if target_ns <= floor_ns or own["own_ns"] <= floor_ns or not own["tokens"]:
        advice = (
            f"Even a very short prompt can take two steps, {duration(floor_ns)}. Use a faster device, a smaller "
            "model or a narrower dtype, or relax the target."
        )
    else:
        fitting_tokens = own["tokens"] * (target_ns - floor_ns) / (own["own_ns"] - floor_ns)
        advice = (
            f"No scheduler setting helps. Cut prompts to an estimated {fitting_tokens:,.0f} tokens, give them a "
            "shared prefix, or use a faster device or a smaller model."
        )
    trade_off = "Shorter prompts and smaller models can give worse answers; a faster device costs more."
    return case.finding(summary, [Evidence(text, span_ids(case.victims))], case.victims, advice, trade_off)
