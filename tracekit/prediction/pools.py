"""Step 6 with numbers: two chunked replicas against a prefill worker and a decode worker."""

from typing import Any

from tracekit.diagnosis.facts import Answer, Fact, paragraph
from tracekit.diagnosis.targets import Targets
from tracekit.prediction.goodput import Goodput, predicted_goodput
from tracekit.prediction.headlines import figure
from tracekit.prediction.incident import Incident
from tracekit.prediction.outcome import DEFAULT_LINK_GBIT_PER_S, Outcome
from tracekit.prediction.settings import Changes

# Less than this is within a prediction's error, and pools are more to run.
_WORTH_IT = 1.2


def weigh_pools(incident: Incident, budgets: list[int], targets: Targets, by_rule: Answer) -> Answer:
    """Without goodput to compare, the outcome stays that of `by_rule`."""
    deployment = incident.deployments[0]
    common = {"chunked_prefill": True, "policy": "decode_first"}
    whole = max(*(request.input_tokens or 0 for request in incident.requests), deployment.limits[-1].max_seqs)
    chunked: list[dict[str, Any]] = [
        {**common, "disaggregate": False, "replicas": 2, "token_budget": budget}
        for budget in [whole, *(budget for budget in budgets if budget < whole)]
    ]
    separate = {**common, "disaggregate": True, "token_budget": whole}
    costs = _costs(incident)
    if not (targets.ttft_ms and targets.stream_ns and (of_pools := predicted_goodput(incident, separate, targets))):
        sides = [
            _tails(Outcome(incident, Changes({**settings, "rate": 2})).metrics) for settings in (chunked[-1], separate)
        ]
        tails = Fact(
            "Predicted for two devices at twice the rate: replicas at a budget of {budget} give {chunked}; separate "
            "pools give {separate}.",
            budget=chunked[-1]["token_budget"],
            chunked=sides[0],
            separate=sides[1],
        )
        lacking = Fact("To compare their goodput needs a rate, and targets on both TTFT and streams.")
        return Answer(by_rule.outcome, paragraph(by_rule.summary, tails, costs, lacking))
    best, settings = _best_chunked(incident, chunked, targets)
    rates = Fact(
        "Predicted goodput on two devices, in requests a second for each, is {chunked} with the best budget, {budget}, "
        "and {separate} with separate pools.",
        chunked=_rate(best),
        budget=settings["token_budget"],
        separate=_rate(of_pools),
    )
    is_worth_it = of_pools.requests_per_s_per_device > _WORTH_IT * best.requests_per_s_per_device
    if (best if is_worth_it else of_pools).is_at_least:
        return Answer("cannot_tell", paragraph(rates, costs, Fact("To search higher rates, use `tracekit sweep`.")))
    if is_worth_it:
        return Answer("found", paragraph(Fact("Worth it."), rates, costs))
    why = "." if best.requests_per_s_per_device else ": neither way meets these targets at any rate."
    return Answer("clear", paragraph(Fact("Not worth it" + why), rates, costs))


def _best_chunked(
    incident: Incident, largest_first: list[dict[str, Any]], targets: Targets
) -> tuple[Goodput, dict[str, Any]]:
    """Goodput has one peak over the budgets, so the search ends at its first fall."""
    found: list[tuple[Goodput, dict[str, Any]]] = []
    for settings in largest_first:
        found.append((predicted_goodput(incident, settings, targets) or Goodput(0, False), settings))
        if len(found) > 1 and found[-1][0] < found[-2][0]:
            break
    return max(found, key=lambda pair: pair[0])


def _tails(metrics: dict[str, Any]) -> Fact:
    ttft_ms, gap_ms = figure(metrics, "ttft_p99_ms"), figure(metrics, "worst_gap_p99_ms")
    template = "TTFT p99 {ttft_ns} and worst gap p99 {gap_ns}"
    return Fact(template, ttft_ns=ttft_ms and ttft_ms * 1e6, gap_ns=gap_ms and gap_ms * 1e6)


def _rate(goodput: Goodput) -> Fact:
    return Fact("at least " * goodput.is_at_least + "{rate:.3g}", rate=goodput.requests_per_s_per_device)


def _costs(incident: Incident) -> Fact:
    deployment = incident.deployments[0]
    token_bytes, weight_bytes = (
        deployment.facts.get(f"tracekit.model.{n}") for n in ("kv_bytes_per_token", "weight_bytes")
    )
    weights = "Either way there are two copies of the weights" + (" ({weight_bytes} each)" if weight_bytes else "")
    if not token_bytes:
        uncounted = ". Transfers are not counted, as the trace lacks the size of a token's KV."
        return Fact(weights + uncounted, weight_bytes=weight_bytes)
    requests, link = incident.requests, deployment.link_gbit_per_s
    rate = "the measured {link:.3g}" if link else "an assumed {link:g}"
    return Fact(
        weights + "; pools also move {mean_bytes} of KV a request, at " + rate + " Gbit/s.",
        weight_bytes=weight_bytes,
        mean_bytes=token_bytes * sum(request.input_tokens or 0 for request in requests) / len(requests),
        link=link or DEFAULT_LINK_GBIT_PER_S,
    )
