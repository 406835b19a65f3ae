"""Replays of a diagnosed selection, or of samples that stand for it, and what they say of a change."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from statistics import fmean
from typing import Any

from tracekit.diagnosis.case import BURST_SERVICES
from tracekit.diagnosis.facts import Report, Settings
from tracekit.diagnosis.targets import Targets
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.incident import Incident
from tracekit.prediction.latencies import Latencies, mixed_percentiles_ms
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.ranges import likely_ranges
from tracekit.prediction.reading import Window, read_incident
from tracekit.prediction.sampling import worst_and_usual
from tracekit.prediction.settings import Changes
from tracekit.prediction.step_times import LEANS, Lean
from tracekit.prediction.whatif import POOR_MATCH, checked_cache, doubts_of, replay_errors
from tracekit.store.database import Connection, row, value

# Replays of one load differ by this share of requests within target for no lasting reason.
_LUCK = 0.01
_POOR_ATTAINMENT_MATCH = 0.15
# Without targets, a change is held to the run's own percentiles with this much room, as users' targets often are.
_STAND_IN_ROOM = {"ttft": 1.5, "tpot": 1.25}
_FEW_REQUESTS, _FAR_SOONER, _ABOUT_AS_LONG, _FAR_LONGER = 2, 0.7, 1.1, 2
_MEASURED = """
    SELECT
        _percentiles(ttft_ns / 1e6) AS ttft_ms, _percentiles(e2e_ns / 1e6) AS e2e_ms, avg((NOT violates)::INT) AS share
    FROM requests JOIN _overshoots USING (request_no)
    WHERE start_ns BETWEEN $1 AND $2 AND coalesce(list_contains($3::VARCHAR[], instance), true) AND status != 'refused'
"""


class Objection(Enum):
    LOSES_REQUESTS = auto()
    FALLS_BEHIND = auto()


class Rehearsal:
    """The first sample is the worst, and a search replays only that. Every replay is kept."""

    def __init__(self, db: Connection, report: Report, targets: Targets, effort: float) -> None:
        self.targets, self.measured, self._measured_attainment = targets, report.metrics, report.attainment
        self.samples = worst_and_usual(db, effort)
        needs_cache = any(found.cause == "prefix_cache_miss" for found in report.causes)
        checked = [_unchanged(read_incident(db, sample.window), needs_cache=needs_cache) for sample in self.samples]
        self.incidents = [incident for incident, _ in checked]
        self._outcomes: dict[object, Outcome] = {
            (frozenset(), number, 0): unchanged for number, (_, unchanged) in enumerate(checked)
        }
        self._worst = row(db, _MEASURED, *(self.samples[0].window or Window())[:3])
        arrivals_ns = value(db, "SELECT max(start_ns) - min(start_ns) FROM requests")
        self._is_burst = arrivals_ns < BURST_SERVICES * self.incidents[-1].service_ns
        unchanged = self._metrics({})
        self._guards = [targets] if targets.given else [_stand_in(unchanged, p) for p in ("p50", "p90", "p99")]

    def replay(self, settings: Settings, sample: int = 0, lean: Lean = 0) -> Outcome:
        key = frozenset(settings.items()), sample, lean
        if key not in self._outcomes:
            self._outcomes[key] = Outcome(self.incidents[sample], Changes(settings), lean=lean)
        return self._outcomes[key]

    def guarded_share(self, outcome: Outcome) -> float:
        """Of requests within the targets, or those that stand in for them."""
        return fmean(outcome.attainment(targets) for targets in self._guards)

    def does_harm(self, outcome: Outcome) -> bool:
        """On the worst sample."""
        return self._is_loss([(self.replay({}), outcome, 1)])

    def mismatch(self) -> tuple[str, float] | None:
        """What the unchanged replay of the worst sample misses too widely to judge a change by, and by how much."""
        unchanged = self.replay({})
        for name in ("ttft_p50_ms", "e2e_p50_ms"):
            measured, replayed = figure(self._worst, name), figure(unchanged.metrics, name)
            if measured and replayed and (error := abs(replayed / measured - 1)) >= POOR_MATCH:
                return HEADLINES[name], error
        error = 0 if self._measured_share is None else abs(unchanged.attainment(self.targets) - self._worst["share"])
        return ("the share of requests within target", error) if error >= _POOR_ATTAINMENT_MATCH else None

    def objection(self, settings: Settings) -> Objection | None:
        """A change must do no harm overall. Against targets, that holds even if steps are as slow as they may be."""
        leans: list[Lean] = [0, 1] if self.targets.given else [0]
        for lean in leans:
            parts = [
                (self.replay({}, number, lean), self.replay(settings, number, lean), sample.share)
                for number, sample in enumerate(self.samples)
            ]
            if self._is_loss(parts):
                return Objection.LOSES_REQUESTS
        usual = self.incidents[-1]
        if self._is_burst or usual.requests_per_s is None:
            return None
        return None if Outcome(usual, Changes(settings), is_kept_up=True).keeps_up else Objection.FALLS_BEHIND

    def effects(self, settings: Settings) -> dict[str, dict[str, float]]:
        """The measured figures, and those times the change that the replays show."""
        unchanged, predicted = self._metrics({}), self._metrics(settings)
        ranges = likely_ranges(self.measured, unchanged, predicted, [self._metrics(settings, lean) for lean in LEANS])
        effects = {}
        for name, span in ranges.items():
            before, old, new = (figure(metrics, name) for metrics in (self.measured, unchanged, predicted))
            if before and old and new:
                effects[name] = {
                    "before": before,
                    "after": before * new / old,
                    "low": span["low"],
                    "high": span["high"],
                }
        return effects

    def unmeasured(self, settings: Settings, name: str) -> tuple[float, float] | None:
        """A metric in the replays, before and after, if the trace does not record it."""
        old, new = (figure(self._metrics(one), name) for one in ({}, settings))
        return (old, new) if old and new and not figure(self.measured, name) else None

    def warnings(self, settings: Settings) -> list[str]:
        is_whole = len(self.samples) == 1
        return self.replay(settings).warnings + doubts_of(replay_errors(self.measured, self._metrics({}))) * is_whole

    def within_target(self, settings: Settings) -> dict[str, float] | None:
        if (before := self._measured_share) is None:
            return None
        return {"before": before, "after": min(max(before + self._share(settings) - self._share({}), 0), 1)}

    @property
    def _measured_share(self) -> float | None:
        """None unless nearly every request is known to have met its targets or missed one."""
        met = self._measured_attainment
        is_known = met and met["undecided"] <= _POOR_ATTAINMENT_MATCH * (met["met"] + met["violated"])
        return met["attainment"] if met and is_known else None

    def _is_loss(self, parts: list[tuple[Outcome, Outcome, float]]) -> bool:
        """Of samples before and after, each with its share."""
        if any(after.num_refused > before.num_refused for before, after, _ in parts):
            return True
        lost = sum(share * (self.guarded_share(before) - self.guarded_share(after)) for before, after, share in parts)

        def change(measure: Callable[[Latencies], float]) -> tuple[float, float]:
            old = sum(share * measure(before.latencies) for before, _, share in parts)
            return old, sum(share * measure(after.latencies) for _, after, share in parts)

        def ratio(name: str) -> float:
            old, new = change(lambda latencies: latencies.mean_ns(name))
            return new / old

        if self.targets.given:
            # Those who miss a target anyway, and latencies that have none, may not be thrown away either.
            old, new = change(lambda latencies: latencies.overshoot(self.targets))
            is_further_off = new > _ABOUT_AS_LONG * old + _LUCK or ratio("e2e") > _ABOUT_AS_LONG
            return lost > _LUCK or (is_further_off and lost > -_LUCK) or ratio("e2e") > _FAR_LONGER
        # Streams that were fast only because others were kept waiting are no standard to hold.
        is_no_slower = ratio("e2e") <= _FAR_SOONER or (
            ratio("e2e") <= _ABOUT_AS_LONG and ratio("tpot") <= _STAND_IN_ROOM["tpot"]
        )
        is_sooner = ratio("ttft") <= _FAR_SOONER and is_no_slower
        return lost > max(_LUCK, _FEW_REQUESTS / self.measured["requests"]) and not is_sooner

    def _share(self, settings: Settings) -> float:
        parts = enumerate(self.samples)
        return sum(one.share * self.guarded_share(self.replay(settings, number)) for number, one in parts)

    def _metrics(self, settings: Settings, lean: Lean = 0) -> Mapping[str, Any]:
        if len(self.samples) == 1:
            return self.replay(settings, lean=lean).metrics
        parts = [(self.replay(settings, number, lean).latencies, one.share) for number, one in enumerate(self.samples)]
        return {**mixed_percentiles_ms(parts), "output_tokens_per_s": None}


def _unchanged(incident: Incident, *, needs_cache: bool) -> tuple[Incident, Outcome]:
    """Holding the recorded hits is many times quicker, but counts a shared block once for each who shares it."""
    if not needs_cache:
        outcome = Outcome(held := incident.with_hits_held(), Changes({}))
        if not incident.knows_sharing or "kv_blocks" not in outcome.limited_shares:
            return held, outcome
    return checked_cache(incident)


def _stand_in(metrics: Mapping[str, Any], percentile: str) -> Targets:
    figures = {name: figure(metrics, f"{name}_{percentile}_ms") for name in _STAND_IN_ROOM}
    return Targets(**{f"{name}_ms": ms * _STAND_IN_ROOM[name] for name, ms in figures.items() if ms})
