"""Step 6 with numbers: two chunked replicas against a prefill worker and a decode worker."""

from typing import Any

from tracekit.diagnosis.pools import NAME
from tracekit.diagnosis.results import Check
from tracekit.diagnosis.targets import Targets
from tracekit.prediction.goodput import Goodput, predicted_goodput
from tracekit.prediction.headlines import figure
from tracekit.prediction.outcome import DEFAULT_LINK_GBIT_PER_S
from tracekit.prediction.whatif import Predictor
from tracekit.wording import amount, size

# Less than this is within a prediction's error, and pools are more to run.
_WORTH_IT = 1.2
# There are dozens of replays here, inside a diagnosis.
_MAX_OUTPUT_TOKENS = 40_000


def weigh_pools(predictor: Predictor, budgets: list[int], targets: Targets, by_rule: Check) -> Check:
    """Without goodput to compare, the outcome stays that of `by_rule`."""
    incident = predictor.incident
    deployment = incident.deployments[0]
    common = {"chunked_prefill": True, "policy": "decode_first"}
    whole = max(*(request.input_tokens or 0 for request in incident.requests), deployment.limits[-1].max_seqs)
    chunked: list[dict[str, Any]] = [
        {**common, "disaggregate": False, "replicas": 2, "token_budget": budget}
        for budget in [whole, *(budget for budget in budgets if budget < whole)]
    ]
    separate = {**common, "disaggregate": True, "token_budget": whole}
    costs = _costs(predictor)
    goodputs = []
    if targets.ttft_ms and targets.stream_ns:
        found = (predicted_goodput(predictor, one, targets, _MAX_OUTPUT_TOKENS) for one in (*chunked, separate))
        goodputs = [goodput for goodput in found if goodput]
    if not goodputs:
        sides = [predictor.replay({**settings, "rate": 2}).metrics for settings in (chunked[-1], separate)]
        told = [
            "TTFT p99 {} and worst gap p99 {}".format(
                *(amount(m, figure(side, m)) for m in ("ttft_p99_ms", "worst_gap_p99_ms"))
            )
            for side in sides
        ]
        summary = (
            f"{by_rule.summary} Predicted for two devices at twice the rate: replicas at a budget of "
            f"{chunked[-1]['token_budget']} give {told[0]}; separate pools give {told[1]}. {costs} To compare their "
            "goodput needs a rate, and targets on both TTFT and streams."
        )
        return Check(NAME, by_rule.outcome, summary)
    *of_chunked, of_pools = goodputs
    best, settings = max(zip(of_chunked, chunked, strict=True), key=lambda pair: pair[0])
    rates = f"{_said(best)} with the best budget, {settings['token_budget']}, and {_said(of_pools)} with separate pools"
    summary = f"Predicted goodput on two devices, in requests a second for each, is {rates}. {costs}"
    is_worth_it = of_pools.requests_per_s_per_device > _WORTH_IT * best.requests_per_s_per_device
    if (best if is_worth_it else of_pools).is_at_least:
        return Check(NAME, "cannot_tell", f"{summary} To search higher rates, use `tracekit sweep`.")
    if is_worth_it:
        return Check(NAME, "found", f"Worth it. {summary}")
    why = "" if best.requests_per_s_per_device else ": neither way meets these targets at any rate"
    return Check(NAME, "clear", f"Not worth it{why}. {summary}")


def _said(goodput: Goodput) -> str:
    return f"{'at least ' * goodput.is_at_least}{goodput.requests_per_s_per_device:.3g}"


def _costs(predictor: Predictor) -> str:
    deployment = predictor.incident.deployments[0]
    token_bytes, weight_bytes = (
        deployment.facts.get(f"tracekit.model.{n}") for n in ("kv_bytes_per_token", "weight_bytes")
    )
    weights = f"Either way there are two copies of the weights{f' ({size(weight_bytes)} each)' if weight_bytes else ''}"
    if not token_bytes:
        return f"{weights}. Transfers are not counted, as the trace lacks the size of a token's KV."
    requests = predictor.incident.requests
    mean_bytes = token_bytes * sum(request.input_tokens or 0 for request in requests) / len(requests)
    link = deployment.link_gbit_per_s
    rate = f"the measured {link:.3g}" if link else f"an assumed {DEFAULT_LINK_GBIT_PER_S:g}"
    return f"{weights}; pools also move {size(mean_bytes)} of KV a request, at {rate} Gbit/s."
