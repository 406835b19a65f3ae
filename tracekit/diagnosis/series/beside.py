"""Series beside spans. They say why requests waited, and count the preemptions, where the spans cannot."""

from dataclasses import dataclass, replace

import numpy as np

from tracekit.diagnosis.causes import cause_named
from tracekit.diagnosis.facts import Answer, CheckId, Fact, FoundCause, Period, first_few
from tracekit.diagnosis.scene import selected_period
from tracekit.diagnosis.series.checks import kv_check
from tracekit.diagnosis.series.diagnose import diagnose_series
from tracekit.diagnosis.series.fleet import Account, Fleet
from tracekit.diagnosis.targets import Targets
from tracekit.ledger.series import Reason
from tracekit.model.instances import kinds, viewpoint
from tracekit.model.series import SETTINGS, Count, Gauge, Series, total
from tracekit.store.database import Connection, row, rows, value

_WAITS = {"queueing", "kv_pressure", "held_back", "uneven_routing"}
# Series without times are of the same load if they count about as many tokens as the spans.
_ALIKE_SHARE = 0.8
_NEVER_NS, _USUAL_BLOCK_SIZE = 2**63 - 1, 16
_LACKING = """
    SELECT instance, pod, host FROM _instances JOIN _instance_names USING (instance)
    WHERE NOT list_contains(abilities, 'kv_use')
"""
_WHOLE = """
    SELECT min(start_ns) AS start_ns, max(end_ns) AS end_ns, coalesce(sum(output_tokens), 0) AS tokens,
        sum(first_token_ns - start_ns) AS ttft_ns
    FROM _all_requests
"""


@dataclass(frozen=True)
class Beside:
    owners: dict[Series, str | None]
    """The instance that each is of. None if it is of one of them, and which is not known."""
    problems: list[Fact]

    def told(self, db: Connection, targets: Targets) -> "Told | None":
        """On the place and time of the selection."""
        period, selected = selected_period(db), value(db, "SELECT list(instance) FROM _selected_instances")
        accounts = [
            Account(series, series.during(period.start_ns, period.end_ns) & (owner is None or owner in selected))
            for series, owner in self.owners.items()
        ]
        fleet = Fleet(accounts, targets)
        return Told(fleet, diagnose_series(fleet, []).causes, period) if fleet.accounts else None


@dataclass(frozen=True)
class Told:
    """What series add to the diagnosis of a selection."""

    fleet: Fleet
    causes: list[FoundCause]
    period: Period

    def with_causes(self, db: Connection, found: list[FoundCause]) -> list[FoundCause]:
        """Time that the spans have charged is not charged again."""
        own = {one.cause: one for one in self.causes}
        merged = [
            _with_evidence(one, own.pop(one.cause), self.fleet.origin) if one.cause in own else one for one in found
        ]
        has_waits, is_client = any(one.cause in _WAITS for one in found), viewpoint(db) == "client"
        new = [
            replace(one, period=one.period or self.period, instances=value(db, "SELECT list(instance) FROM instances"))
            for name, one in own.items()
            if name == "kv_pressure" or (is_client and not (has_waits and name in _WAITS))
        ]
        kept = [one for one in merged if not (one.cause == "unknown" and new)]
        return sorted(kept + new, key=lambda one: -one.cost_ns)

    def with_checks(self, checks: dict[CheckId, Answer], causes: frozenset[str]) -> dict[CheckId, Answer]:
        return checks | {CheckId.KV: kv_check(self.fleet, set(causes))} if self._knows_kv else checks

    def with_limits(self, db: Connection, limits: list[Fact]) -> list[Fact]:
        blind_spot = cause_named("kv_pressure").blind_spot
        assert blind_spot
        answered = [blind_spot(kind) for kind in kinds(db) if kind.engine] if self._knows_kv else []
        which = Fact("Which requests were preempted: the engine only counts them.")
        is_preempting = self._knows_kv and self.fleet.total(Count.PREEMPTIONS) > 0
        return [limit for limit in limits if limit not in answered] + [which] * is_preempting

    @property
    def _knows_kv(self) -> bool:
        return all(one.series.has(Count.PREEMPTIONS) or one.series.has(Gauge.KV_SHARE) for one in self.fleet.accounts)


def place_beside(db: Connection, series: list[Series], problems: list[str]) -> Beside:
    """Matches them with the run's instances. Fills `_told_waits` for the ledger, and `_told_settings` for replays."""
    told = [Fact("{text}", text=text) for text in problems]
    if not (lacking := rows(db, _LACKING)):
        return Beside({}, [])
    if mismatch := _other_load(db, series):
        return Beside({}, [*told, mismatch])
    owners = {
        one: next((i["instance"] for i in lacking if any(map(one.is_called, i.values()))), None) for one in series
    }
    if any(owners.values()):
        owners = {one: owner for one, owner in owners.items() if owner}
    elif viewpoint(db) == "engine" and len(series) != len(lacking):
        template = (
            "The metrics or logs of {names} are not used: they have the name of no instance, pod or host in the spans."
        )
        return Beside({}, [*told, Fact(template, names=first_few([one.name for one in series]))])
    for one, owner in owners.items():
        _insert_waits(db, one, owner)
        for setting in _settings(one).items():
            db.execute("INSERT INTO _told_settings VALUES (?, ?, ?)", [owner, *setting])
    return Beside(owners, told)


def _other_load(db: Connection, series: list[Series]) -> Fact | None:
    spans = row(db, _WHOLE)
    if all(one.end_ns is not None for one in series):
        if any(one.during(spans["start_ns"], spans["end_ns"]).any() for one in series):
            return None
        zone = "" if all(one.has_zone for one in series) else " If the log is in another time zone, set TZ to that."
        template = "The metrics or logs beside the spans are not used: none is from the spans' time, {period}." + zone
        return Fact(template, period=Period(spans["start_ns"], spans["end_ns"]))
    tokens, ttft_s = (np.nansum([total(one[count]) for one in series]) for count in (Count.OUTPUT_TOKENS, Count.TTFT_S))
    unused = "The metrics or logs beside the spans are not used: they have no times, and "
    if min(tokens, spans["tokens"]) < _ALIKE_SHARE * max(tokens, spans["tokens"]):
        template = unused + "count {counted:,.0f} output tokens where the spans have {tokens:,}."
        return Fact(template, counted=tokens, tokens=spans["tokens"])
    # The runs of a sweep have the same tokens. A client may see more than the server, but not less.
    if spans["ttft_ns"] and _ALIKE_SHARE * 1e9 * ttft_s > spans["ttft_ns"]:
        template = unused + "their TTFTs sum to {counted_ns} where those of the spans sum to {ttft_ns}."
        return Fact(template, counted_ns=1e9 * ttft_s, ttft_ns=spans["ttft_ns"])
    return None


def _insert_waits(db: Connection, series: Series, owner: str | None) -> None:
    waits = Account(series, series.during(None, None)).books.waits
    amounts = np.nan_to_num([sum(waits.values()), waits[Reason.KV], waits[Reason.HELD], series[Count.PREEMPTIONS]])
    if series.start_ns is None or series.end_ns is None:
        columns = [[0], [_NEVER_NS], *amounts.sum(axis=1, keepdims=True).tolist()]
    else:
        columns = [values[amounts.any(axis=0)].tolist() for values in (series.start_ns, series.end_ns, *amounts)]
    db.execute("INSERT INTO _told_waits SELECT ?, " + ", ".join(["unnest(?)"] * len(columns)), [owner, *columns])


def _settings(series: Series) -> dict[str, int]:
    """Those that never changed."""
    seen = {setting: np.unique(series[setting][series[setting] > 0]) for setting in SETTINGS}
    given = {setting: int(values[0]) for setting, values in seen.items() if len(values) == 1}
    settings = {str(name): given[name] for name in (Gauge.MAX_SEQS, Gauge.TOKEN_BUDGET) if name in given}
    if Gauge.KV_TOKENS in given:
        block_size = given.get(Gauge.BLOCK_SIZE, _USUAL_BLOCK_SIZE)
        settings |= {"block_size": block_size, "num_blocks": given[Gauge.KV_TOKENS] // block_size}
    return settings


def _with_evidence(found: FoundCause, in_series: FoundCause, origin: str) -> FoundCause:
    """Series know the settings, and so have the better advice on a queue."""
    own, other = found.explanation, in_series.explanation
    evidence = [replace(seen, fact=Fact("{seen} [{origin}]", seen=seen.fact, origin=origin)) for seen in other.evidence]
    advice = other.advice if found.cause in _WAITS else own.advice
    return replace(found, explanation=replace(own, evidence=evidence + own.evidence, advice=advice))
