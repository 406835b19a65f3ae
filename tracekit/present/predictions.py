"""Predictions and plans, as rows and sentences."""

from tracekit.prediction.goodput import MOST_MULTIPLE
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.plan import Plan
from tracekit.prediction.settings import MOST_REPLICAS
from tracekit.prediction.whatif import Prediction
from tracekit.present.numbers import amount, count, percent

_LIMITS = {
    "max_seqs": "requests wait for a slot",
    "token_budget": "prompts wait for the token budget",
    "kv_blocks": "requests wait for KV blocks",
    "policy": "requests wait for the running batch to end",
    None: "the steps themselves take too long",
}


def prediction_rows(prediction: Prediction) -> list[list[str]]:
    """Metric, measured, the unchanged replay's error, predicted, range and direction."""
    return [
        [
            HEADLINES[name],
            amount(name, figure(prediction.measured, name)),
            f"{prediction.replay_error[name]:+.0%}" if name in prediction.replay_error else "",
            amount(name, figure(prediction.metrics, name)),
            f"{amount(name, span['low'])} to {amount(name, span['high'])}",
            span["direction"],
        ]
        for name, span in prediction.ranges.items()
    ]


def plan_sentences(plan: Plan) -> list[str]:
    """The answer first."""
    times, rate = f"{plan.rate:g} times " * (plan.rate != 1), float(f"{plan.requests_per_s:.3g}")
    load = f"{times}this load ({rate:,g} requests a second)"
    target, why = plan.limited_by["target"], _LIMITS.get(plan.limited_by["limit"], _LIMITS[None])
    limit = f"the {target.upper()} target is missed, as {why}" if target else "the engine falls behind"
    if plan.limited_by["limit"] == "replicas":
        return [f"Predicted: {MOST_REPLICAS:,} replicas, the most that a plan tries, do not sustain {load}."]
    if plan.replicas is None or plan.devices is None or plan.margin is None:
        remedy = "Relax that target, or use a faster device or a smaller model."
        if plan.limited_by["limit"] == "refusals":
            limit, remedy = "some requests are refused", "The warning below says why."
        return [
            f"Predicted: no number of replicas sustains {load} within the targets.",
            f"Even with replicas to spare, {percent(plan.within_target)} of requests meet them: {limit}. {remedy}",
        ]
    pairs = "" if plan.devices == plan.replicas else f", each a prefill and a decode worker ({plan.devices} devices)"
    settings = f"with {plan.flags}" if plan.settings else "with the settings as they are"
    room = f"There is room for {percent(plan.margin)} more load. Beyond that, {limit}."
    return [
        f"Predicted: {load} needs {count(plan.replicas, 'replica')}{pairs}, {settings}.",
        f"If replicas take requests in turn, {percent(plan.within_target)} are within target for as long as it lasts.",
        room if plan.margin < MOST_MULTIPLE - 1 else f"There is room for at least {MOST_MULTIPLE} times that load.",
    ]
