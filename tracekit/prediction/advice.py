"""Tries a diagnosis's advice by replay, and weighs separate pools against chunking."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tracekit.database import Connection, value
from tracekit.diagnosis import pools
from tracekit.diagnosis.case import REPLICA_COST
from tracekit.diagnosis.chunk_size import plan_chunks
from tracekit.diagnosis.engines import engine_of
from tracekit.diagnosis.results import Diagnosis, Evidence, Finding, Recommendation
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.prediction.goodput import ATTAINMENT
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.incident import read_incident
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.pools import weigh_pools
from tracekit.prediction.settings import spelled
from tracekit.prediction.whatif import POOR_MATCH, Predictor
from tracekit.wording import amount, percent, series

# Beyond this, the replays would take longer than the rest of the diagnosis.
_MAX_TOKENS_UNASKED = 20_000
_MIN_CHANGE = 0.10
# The mildest change that gets this much of the best gain is the one to make.
_ENOUGH_OF_BEST = 0.95
_JUDGED_BY = {
    "prefill_interference": "worst_gap_p99_ms",
    "small_token_budget": "ttft_p99_ms",
    "queueing": "ttft_p99_ms",
    "kv_pressure": "e2e_p99_ms",
    "prefix_cache_miss": "ttft_p50_ms",
    "slow_decode": "itl_p50_ms",
    "kv_transfer": "worst_gap_p99_ms",
}


def with_tested_advice(db: Connection, diagnosis: Diagnosis, targets: Targets, is_asked: bool | None) -> Diagnosis:
    if is_asked is False or not any(finding.cause in _JUDGED_BY for finding in diagnosis.findings):
        return diagnosis
    try:
        if not is_asked and value(db, "SELECT count(step_no) FROM tokens") > _MAX_TOKENS_UNASKED:
            raise TracekitError("a trace this long is replayed only with --test-advice")
        predictor = Predictor(db, read_incident(db))
        findings = [_tested(db, predictor, finding, targets) for finding in diagnosis.findings]
        checks = [
            weigh_pools(predictor, _chunk_budgets(db, targets), targets, check)
            if check.name == pools.NAME and pools.is_in_question(db, targets, {f.cause for f in findings})
            else check
            for check in diagnosis.checks
        ]
    except TracekitError as reason:
        gist = str(reason).partition(". ")[0]
        return replace(diagnosis, cannot_tell=[*diagnosis.cannot_tell, f"What the advice would gain: {gist}."])
    return replace(diagnosis, findings=findings, checks=checks)


def _tested(db: Connection, predictor: Predictor, finding: Finding, targets: Targets) -> Finding:
    name, candidates = _JUDGED_BY.get(finding.cause, ""), _candidates(db, predictor, finding, targets)
    if finding.cause == "prefix_cache_miss" and not predictor.incident.knows_sharing:
        return _noted(finding, "No change was tested: the trace does not record who shares a prefix.")
    if not candidates or not (before := figure(predictor.unchanged.metrics, name)):
        return finding
    if abs(error := predictor.replay_error.get(name, math.inf)) >= POOR_MATCH:
        return _noted(finding, f"No change was tested: a replay misses {HEADLINES[name]} by {percent(abs(error))}.")
    tried = [(settings, predictor.replay(settings)) for settings in candidates]
    tried = [(s, o) for s, o in tried if o.metrics["statuses"] == predictor.unchanged.metrics["statuses"]] or tried
    gains = [1 - (figure(outcome.metrics, name) or before) / before for _, outcome in tried]
    if targets.given:  # No gain is worth putting more requests out of target.
        shares = [outcome.attainment(targets) for _, outcome in tried]
        floor = max(*shares, predictor.unchanged.attainment(targets))
        gains = [gain if share >= floor else 0 for gain, share in zip(gains, shares, strict=True)]
    if max(gains) < _MIN_CHANGE:
        within = " without more requests missing a target" * bool(targets.given)
        listing = "; ".join(spelled(settings) for settings in candidates)
        return _noted(finding, f"In replays, none of these cut {HEADLINES[name]} by a tenth{within}: {listing}.")
    settings, outcome = next(
        one for one, gain in zip(tried, gains, strict=True) if gain >= _ENOUGH_OF_BEST * max(gains)
    )
    advised = _recommendation(db, settings, predictor.unchanged, outcome, targets)
    return replace(finding, advice=_advice(finding, advised), trade_off=_price(advised), recommendation=advised)


def _recommendation(
    db: Connection, settings: dict[str, Any], before: Outcome, after: Outcome, targets: Targets
) -> Recommendation:
    effects = {
        metric: {"before": old, "after": new}
        for metric in HEADLINES
        if (old := figure(before.metrics, metric)) and (new := figure(after.metrics, metric))
    }
    moved = [metric for metric, effect in effects.items() if abs(effect["after"] / effect["before"] - 1) >= _MIN_CHANGE]
    worse = [m for m in moved if (effects[m]["after"] > effects[m]["before"]) == m.endswith("_ms")]
    shares = {"before": before.attainment(targets), "after": after.attainment(targets)} if targets.given else None
    return Recommendation(
        settings=settings,
        flags=_as_flags(db, settings),
        effects=effects,
        better=[metric for metric in moved if metric not in worse],
        worse=worse,
        within_target=shares,
        warnings=after.warnings,
    )


def _advice(finding: Finding, advised: Recommendation) -> str:
    gains = _listed(advised.effects, advised.better)
    advice = f"Use {advised.flags}. Predicted by replay: {gains}."
    if "replicas" in advised.settings:  # The finding says why no setting will do.
        advice = f"{finding.advice} Predicted by replay for {advised.flags}: {gains}."
    if advised.within_target is None:
        return advice
    shares = "requests within target go from {} to {}".format(*map(percent, advised.within_target.values()))
    if advised.within_target["after"] >= ATTAINMENT or "replicas" in advised.settings:
        return f"{advice} With that, {shares}."
    return (
        f"No value tried meets the targets for {ATTAINMENT:.0%} of requests, so add capacity or relax them. "
        f"The best is {advised.flags}: by replay, {shares}, with {gains}."
    )


def _price(advised: Recommendation) -> str:
    sentences = ["No metric is predicted to worsen by a tenth."]
    if advised.worse:
        sentences = [f"Predicted to get worse: {_listed(advised.effects, advised.worse)}."]
    if any(setting.endswith("num_blocks") for setting in advised.settings):
        sentences.append("The blocks take device memory.")
    if "replicas" in advised.settings:
        sentences.append(REPLICA_COST)
    return " ".join([*sentences, *advised.warnings])


def _candidates(db: Connection, predictor: Predictor, finding: Finding, targets: Targets) -> list[dict[str, Any]]:
    """From the mildest change to the boldest."""
    if finding.trade_off == REPLICA_COST:  # The diagnosis has found that a setting would only move the wait.
        return [{"replicas": number} for number in (2, 3, 4)]
    limits = predictor.incident.deployments[0].limits
    first, last, is_split = limits[0], limits[-1], len(limits) == 2
    prefill, decode = ("prefill_", "decode_") if is_split else ("", "")
    blocks = [{"num_blocks": number} for number in _scaled(last.num_blocks, (1.25, 1.5, 2, 3, 4))]
    policy = {} if first.policy == "decode_first" else {"policy": "decode_first"}
    match finding.cause:
        case "prefill_interference" if not is_split:
            moves = policy | ({} if first.chunked_prefill else {"chunked_prefill": True})
            lower = [budget for budget in _chunk_budgets(db, targets) if budget < first.token_budget]
            return [{**moves, "token_budget": budget} for budget in lower] or [moves] * bool(moves)
        case "small_token_budget":
            return [
                {f"{prefill}token_budget": b}
                for b in _chunk_budgets(db, targets)[::-1][: 2 + bool(targets.given)]
                if b > first.token_budget
            ]
        case "queueing":
            slots = _scaled(last.max_seqs, (1.5, 2, 3, 4, 8))
            return [policy] * (first.policy == "static") + [{**policy, f"{decode}max_seqs": number} for number in slots]
        case "kv_pressure":
            return [{decode + name: number for name, number in move.items()} for move in blocks]
        case "prefix_cache_miss" if predictor.incident.knows_sharing:
            was_evicted = value(db, "SELECT bool_or(miss_reason = 'evicted') FROM requests")
            return (
                [{"prefix_caching": True}] if not first.prefix_caching else blocks * bool(was_evicted and not is_split)
            )
        case "slow_decode":
            batch = value(db, "SELECT max(decode_seqs) FROM steps")
            return [{f"{decode}max_seqs": number} for number in _scaled(batch, (0.75, 0.5, 0.25, 0.1))]
        case "kv_transfer" if is_split:
            link = predictor.incident.deployments[0].link_gbit_per_s
            return [{"link_gbit_per_s": float(f"{link * times:.2g}")} for times in (2, 4, 10, 25)] if link else []
    return []


def _chunk_budgets(db: Connection, targets: Targets) -> list[int]:
    """Around the budget that the run's mean costs suggest, largest first."""
    instance = value(db, "SELECT arg_max(instance, prompt_ns) FROM steps")
    plan = plan_chunks(db, instance, targets.stream_ns) or plan_chunks(db, instance, None)
    return _scaled(plan.token_budget, (4, 2, 1, 0.5) if targets.stream_ns else (4, 2, 1)) if plan else []


def _scaled(number: int, factors: Iterable[float]) -> list[int]:
    return list(dict.fromkeys(math.ceil(number * factor) for factor in factors))


def _as_flags(db: Connection, settings: dict[str, Any]) -> str:
    flags, words = engine_of(db).flags, []
    for name, setting in settings.items():
        if name.startswith(("prefill_", "decode_")):
            words.append("--{} {}={}".format(*name.split("_", 1), setting))
        elif name == "replicas":
            words.append(f"{setting} replicas")
        elif isinstance(setting, bool | str):
            words.append(flags[name])
        elif " " in flags.get(name, " "):
            what = f"a pool of {setting:,} blocks ({flags[name]})" if name in flags else f"a link of {setting:g} Gbit/s"
            words.append(what)
        else:
            words.append(f"{flags[name]} {setting}")
    return " ".join(words)


def _listed(effects: dict[str, dict[str, float]], metrics: list[str]) -> str:
    return series(
        f"{HEADLINES[m]} {amount(m, effects[m]['before'])} to {amount(m, effects[m]['after'])}" for m in metrics
    )


def _noted(finding: Finding, text: str) -> Finding:
    return replace(finding, evidence=[*finding.evidence, Evidence(text, basis="estimated")])
