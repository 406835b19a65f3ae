"""Tries a diagnosis's advice by replay, and weighs separate pools against chunking."""

import math
from dataclasses import replace

from tracekit.diagnosis.case import REPLICA_COST
from tracekit.diagnosis.causes import CAUSES
from tracekit.diagnosis.checks import pools
from tracekit.diagnosis.facts import (
    Advice,
    CheckId,
    Fact,
    FoundCause,
    Observation,
    Recommendation,
    Report,
    Settings,
    paragraph,
)
from tracekit.diagnosis.targets import Targets
from tracekit.diagnosis.trial import Trial
from tracekit.errors import TracekitError
from tracekit.prediction.goodput import ATTAINMENT
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.incident import NoSteps, read_incident
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.pools import weigh_pools
from tracekit.prediction.settings import spelled
from tracekit.prediction.whatif import POOR_MATCH, Predictor
from tracekit.sources import engine_named
from tracekit.store.database import Connection, value
from tracekit.store.progress import working

# Beyond this, the replays would take longer than the rest of the diagnosis.
_MAX_TOKENS_UNASKED = 20_000
_MIN_CHANGE = 0.10
# The mildest change that gets this much of the best gain is the one to make.
_ENOUGH_OF_BEST = 0.95
_REPLICAS = (2, 3, 4)
_TOKENS_IN_STEPS = "SELECT sum(num_tokens) FROM _token_runs SEMI JOIN requests USING (request_no) WHERE step_no > 0"


@working("Trying the advice by replay")
def with_tested_advice(db: Connection, report: Report, targets: Targets, is_asked: bool | None) -> Report:
    names = frozenset(found.cause for found in report.causes)
    if is_asked is False or not any(cause.moves and cause.name in names for cause in CAUSES):
        return report
    try:
        if not is_asked and (value(db, _TOKENS_IN_STEPS) or 0) > _MAX_TOKENS_UNASKED:
            raise TracekitError("a trace this long is replayed only with --test-advice")
        predictor = Predictor(db, read_incident(db))
        deployment = predictor.incident.deployments[0]
        trial = Trial(
            db=db,
            targets=targets,
            workers=deployment.limits,
            link_gbit_per_s=deployment.link_gbit_per_s,
            knows_sharing=predictor.incident.knows_sharing,
        )
        causes, checks = [_tested(trial, predictor, found) for found in report.causes], dict(report.checks)
        if pools.is_in_question(db, targets, names):
            checks[CheckId.POOLS] = weigh_pools(predictor, trial.chunk_budgets(), targets, checks[CheckId.POOLS])
    except TracekitError as error:
        limit = Fact("What the advice would gain: {why}.", why=error.why if isinstance(error, NoSteps) else str(error))
        return replace(report, cannot_tell=[*report.cannot_tell, limit])
    return replace(report, causes=causes, checks=checks)


def _tested(trial: Trial, predictor: Predictor, found: FoundCause) -> FoundCause:
    cause = next(cause for cause in CAUSES if cause.name == found.cause)
    if cause.moves is None:
        return found
    name, targets, advice = cause.judged_by, trial.targets, found.explanation.advice
    candidates = [{"replicas": number} for number in _REPLICAS] if advice.needs_replica else cause.moves(trial)
    if isinstance(candidates, Fact):
        return _noted(found, Fact("No change was tested: {why}.", why=candidates))
    if not candidates or not (before := figure(predictor.unchanged.metrics, name)):
        return found
    if (error := abs(predictor.replay_error.get(name, math.inf))) >= POOR_MATCH:
        missed = Fact("No change was tested: a replay misses {metric} by {share}.", metric=HEADLINES[name], share=error)
        return _noted(found, missed)
    tried = [(settings, predictor.replay(settings)) for settings in candidates]
    tried = [(s, o) for s, o in tried if o.metrics["statuses"] == predictor.unchanged.metrics["statuses"]] or tried
    gains = [1 - (figure(outcome.metrics, name) or before) / before for _, outcome in tried]
    if targets.given:  # No gain is worth putting more requests out of target.
        shares = [outcome.attainment(targets) for _, outcome in tried]
        floor = max(*shares, predictor.unchanged.attainment(targets))
        gains = [gain if share >= floor else 0 for gain, share in zip(gains, shares, strict=True)]
    if max(gains) < _MIN_CHANGE:
        within = " without more requests missing a target" * bool(targets.given)
        template = "In replays, none of these cut {metric} by a tenth" + within + ": {listing}."
        return _noted(found, Fact(template, metric=HEADLINES[name], listing="; ".join(map(spelled, candidates))))
    settings, outcome = next(
        one for one, gain in zip(tried, gains, strict=True) if gain >= _ENOUGH_OF_BEST * max(gains)
    )
    advised = _recommendation(trial, settings, predictor.unchanged, outcome)
    tested = Advice(_move(advice, advised), _price(advised), advice.needs_replica)
    return replace(found, explanation=replace(found.explanation, advice=tested), recommendation=advised)


def _recommendation(trial: Trial, settings: Settings, before: Outcome, after: Outcome) -> Recommendation:
    effects = {
        metric: {"before": old, "after": new}
        for metric in HEADLINES
        if (old := figure(before.metrics, metric)) and (new := figure(after.metrics, metric))
    }
    moved = [metric for metric, effect in effects.items() if abs(effect["after"] / effect["before"] - 1) >= _MIN_CHANGE]
    worse = [m for m in moved if (effects[m]["after"] > effects[m]["before"]) == m.endswith("_ms")]
    targets = trial.targets
    shares = {"before": before.attainment(targets), "after": after.attainment(targets)} if targets.given else None
    return Recommendation(
        settings=settings,
        flags=_as_flags(trial.db, settings),
        effects=effects,
        better=[metric for metric in moved if metric not in worse],
        worse=worse,
        within_target=shares,
        warnings=after.warnings,
    )


def _move(untested: Advice, advised: Recommendation) -> Fact:
    values = {"flags": advised.flags, "gains": _listed(advised, advised.better), "why": untested.move}
    template = "Use {flags}. Predicted by replay: {gains}."
    if untested.needs_replica:
        template = "{why} Predicted by replay for {flags}: {gains}."
    if (within := advised.within_target) is None:
        return Fact(template, **values)
    shares = Fact(
        "requests within target go from {old_share} to {share}", old_share=within["before"], share=within["after"]
    )
    if within["after"] >= ATTAINMENT or untested.needs_replica:
        return Fact(template + " With that, {within}.", **values, within=shares)
    return Fact(
        "No value tried meets the targets for {share} of requests, so add capacity or relax them. The best is {flags}: "
        "by replay, {within}, with {gains}.",
        **values,
        share=ATTAINMENT,
        within=shares,
    )


def _price(advised: Recommendation) -> Fact:
    template = "Predicted to get worse: {losses}." if advised.worse else "No metric is predicted to worsen by a tenth."
    takes_blocks = any(setting.endswith("num_blocks") for setting in advised.settings)
    return paragraph(
        Fact(template, losses=_listed(advised, advised.worse)),
        Fact("The blocks take device memory.") if takes_blocks else None,
        REPLICA_COST if "replicas" in advised.settings else None,
        *(Fact("{warning}", warning=warning) for warning in advised.warnings),
    )


def _as_flags(db: Connection, settings: Settings) -> str:
    flags, words = engine_named(value(db, "SELECT mode(engine) FROM instances")).flags, []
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


def _listed(advised: Recommendation, metrics: list[str]) -> list[Fact]:
    def change(metric: str, before: float, after: float) -> Fact:
        if metric.endswith("_ms"):
            return Fact("{name} {old_ns} to {new_ns}", name=HEADLINES[metric], old_ns=before * 1e6, new_ns=after * 1e6)
        return Fact("{name} {old:,.1f} tok/s to {new:,.1f} tok/s", name=HEADLINES[metric], old=before, new=after)

    return [change(metric, **advised.effects[metric]) for metric in metrics]


def _noted(found: FoundCause, note: Fact) -> FoundCause:
    evidence = [*found.explanation.evidence, Observation(note, basis="estimated")]
    return replace(found, explanation=replace(found.explanation, evidence=evidence))
