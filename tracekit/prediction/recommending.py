"""What is said of a finding once its advice has been tried by replay, or could not be."""

from dataclasses import replace

from tracekit.diagnosis.case import REPLICA_COST
from tracekit.diagnosis.facts import Advice, Fact, FoundCause, Observation, Recommendation, Settings, paragraph
from tracekit.model.instances import main_engine
from tracekit.prediction.goodput import ATTAINMENT
from tracekit.prediction.headlines import HEADLINES
from tracekit.prediction.ranges import direction
from tracekit.prediction.rehearsal import Objection, Rehearsal
from tracekit.prediction.settings import spelled
from tracekit.sources import engine_named
from tracekit.store.database import Connection, value

Dropped = list[tuple[Settings, Objection]]

_MIN_CHANGE = 0.10
_OBJECTIONS = {
    Objection.LOSES_REQUESTS: "{settings} was dropped: it may slow others, or put more requests past {targets}.",
    Objection.FALLS_BEHIND: "{settings} was dropped: if this load went on, the engine would fall ever further behind.",
}


def untested(found: FoundCause, why: Fact | None = None) -> FoundCause:
    advice = found.explanation.advice
    if not advice.is_setting:
        return found
    marked = replace(advice, move=Fact("Untested: {move}", move=advice.move), is_setting=False)
    return _with(found, marked, [Fact("No setting is advised: {why}.", why=why)] if why else [])


def recommended(
    db: Connection, rehearsal: Rehearsal, found: FoundCause, settings: Settings, dropped: Dropped, *, is_own: bool
) -> FoundCause:
    """Unless the change `is_own`, it eases the finding and leaves its cause, so the cause's own advice comes first."""
    advised, own = _recommendation(db, rehearsal, settings), found.explanation.advice
    move = Fact("Use {flags}." if is_own else "{own} Meanwhile, use {flags}.", flags=advised.flags, own=own.move)
    if is_own and advised.within_target and advised.within_target["after"] < ATTAINMENT:
        short = "No setting tried gets {share} of requests within target: for that, add capacity or relax the targets."
        move = paragraph(move, Fact(short, share=ATTAINMENT))
    advice = Advice(move, paragraph(None if is_own else own.price, _price(advised)))
    notes = _notes(db, rehearsal, dropped)
    if gaps_ms := rehearsal.unmeasured(settings, "worst_gap_p99_ms"):
        unseen = (
            "These spans have no gaps between tokens. In the replays, worst gap p99 goes from {old_ns} to {new_ns}."
        )
        notes.append(Fact(unseen, old_ns=gaps_ms[0] * 1e6, new_ns=gaps_ms[1] * 1e6))
    return replace(_with(found, advice, notes), recommendation=advised)


def without_a_setting(
    db: Connection,
    rehearsal: Rehearsal,
    found: FoundCause,
    tried: list[Settings],
    dropped: Dropped,
    replicas: Settings | None,
) -> FoundCause:
    notes = _notes(db, rehearsal, dropped)
    if tried:
        values = {name: sorted({one[name] for one in tried if name in one}) for settings in tried for name in settings}
        listing = "; ".join(f"{name} {', '.join(map(str, own)).lower()}" for name, own in values.items())
        notes.append(Fact("Values replayed: {listing}.", listing=listing))
    if not rehearsal.incidents[0].has_steps:
        why = Fact("none of those replayed helped safely, but the engine's limits are only inferred")
        return untested(_with(found, found.explanation.advice, notes), why)
    own, none = found.explanation.advice, Fact("No engine setting was found to help.")
    if own.otherwise:
        return _with(found, Advice(paragraph(none, own.otherwise.move), own.otherwise.price), notes)
    if replicas is None and not rehearsal.targets.given and tried:
        trade = Fact("Each setting tried gains little, or slows other requests. Give targets, to judge that trade by.")
        return _with(found, Advice(paragraph(own.move if own.needs_replica else None, trade), own.price), notes)
    if replicas is None:
        rest = Fact(
            "Nor did more replicas. To gain more, send shorter requests, or use a faster device or a smaller model."
        )
        return _with(found, Advice(paragraph(none, rest), Fact("Each of those costs quality or money.")), notes)
    advised = _recommendation(db, rehearsal, replicas)
    more = own.move if own.needs_replica else Fact("Add a replica, or limit the arrival rate.")
    advice = Advice(paragraph(none, more, Fact("The prediction is for {flags}.", flags=advised.flags)), _price(advised))
    return replace(_with(found, advice, notes), recommendation=advised)


def as_flags(engine: str, settings: Settings) -> str:
    """As that engine takes them, where it has a flag that takes the same number."""
    flags, words, others = engine_named(engine).flags, [], []
    for name, setting in settings.items():
        if name.startswith(("prefill_", "decode_")):
            words.append("--{} {}={}".format(*name.split("_", 1), setting))
        elif name == "link_gbit_per_s":
            others.append(f"a link of {setting:g} Gbit/s")
        elif name == "num_blocks" and flags.get(name) != "--num-blocks":
            others.append(f"a KV pool of {setting:,} blocks (set by {flags.get(name, name)})")
        elif name not in flags:
            words.append(spelled({name: setting}))
        else:
            words.append(flags[name] if isinstance(setting, bool | str) else f"{flags[name]} {setting}")
    return " and ".join(filter(None, [" ".join(words), *others]))


def _recommendation(db: Connection, rehearsal: Rehearsal, settings: Settings) -> Recommendation:
    effects = rehearsal.effects(settings)
    moves = {
        name: direction(name, effect["before"], effect["low"], effect["high"])
        for name, effect in effects.items()
        if abs(effect["after"] / effect["before"] - 1) >= _MIN_CHANGE
    }
    flags = as_flags(main_engine(db), settings)
    if times := settings.get("replicas"):
        is_one = value(db, "SELECT count(DISTINCT instance) = 1 FROM requests")
        flags = f"{times} replicas" if is_one else f"{times} replicas for each one now"
    return Recommendation(
        settings=settings,
        flags=flags,
        effects=effects,
        better=[name for name, move in moves.items() if move == "better"],
        worse=[name for name, move in moves.items() if move == "worse"],
        within_target=rehearsal.within_target(settings),
        warnings=rehearsal.warnings(settings),
    )


def _price(advised: Recommendation) -> Fact:
    template = "Predicted to get worse: {losses}." if advised.worse else "No figure is clearly predicted to get worse."
    takes_blocks = any(setting.endswith("num_blocks") for setting in advised.settings)
    return paragraph(
        Fact(template, losses=[HEADLINES[name] for name in advised.worse]),
        Fact("The blocks take device memory.") if takes_blocks else None,
        REPLICA_COST if "replicas" in advised.settings else None,
    )


def _notes(db: Connection, rehearsal: Rehearsal, dropped: Dropped) -> list[Fact]:
    targets = "a target" if rehearsal.targets.given else "the latencies that they have now"
    notes = [Fact(_OBJECTIONS[why], settings=spelled(settings), targets=targets) for settings, why in dropped]
    if worst := rehearsal.samples[0].window:
        origin_ns = value(db, "FROM _origin")
        sampled = (
            "The replays were of the worst stretch, from {since_s:,.0f} to {until_s:,.0f} s on {instances}, and of a "
            "usual one."
        )
        since_s, until_s = ((ns - origin_ns) / 1e9 for ns in (worst.since_ns, worst.until_ns))
        notes.append(Fact(sampled, since_s=since_s, until_s=until_s, instances=worst.instances))
    return notes


def _with(found: FoundCause, advice: Advice, notes: list[Fact]) -> FoundCause:
    evidence = [*found.explanation.evidence, *(Observation(note, basis="estimated") for note in notes)]
    return replace(found, explanation=replace(found.explanation, advice=advice, evidence=evidence))
