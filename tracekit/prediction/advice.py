"""Replaces each finding's advice with a change that was replayed and did no harm, or says why there is none."""

from dataclasses import replace
from itertools import combinations, pairwise
from math import log
from statistics import geometric_mean

from tracekit.diagnosis.cause import Cause
from tracekit.diagnosis.causes import cause_named
from tracekit.diagnosis.checks import pools
from tracekit.diagnosis.facts import CheckId, Fact, FoundCause, Report, Settings
from tracekit.diagnosis.targets import Targets
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.errors import TracekitError
from tracekit.prediction import recommending
from tracekit.prediction.goodput import ATTAINMENT
from tracekit.prediction.headlines import figure
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.pools import weigh_pools
from tracekit.prediction.reading import CannotReplay
from tracekit.prediction.rehearsal import Objection, Rehearsal
from tracekit.prediction.search import Search, trial_of
from tracekit.store.database import Connection, value
from tracekit.store.progress import working

# In the sizes of sampling.py: about a thousand chat requests, or ten times that.
_EFFORT, _ASKED_EFFORT = 2500, 25_000
# Weighing pools takes dozens of replays, each several times the load.
_MOST_TOKENS_FOR_POOLS = 20_000
_MIN_CHANGE = 0.10
# A change is worth making if it brings this share of requests within target, or this share of those that miss.
_GAINED_SHARE, _GAINED_SHARE_OF_MISSES, _LEAST_GAINED_SHARE = 0.03, 1 / 3, 0.015
_MOST_VETTED = 5
_REPLICAS = (2, 3, 4, 6, 8)
_WORST_INSTANCE = "SELECT instance FROM _charges JOIN requests USING (request_no) GROUP BY 1 ORDER BY sum(ns) DESC, 1"


@working("Trying the advice by replay")
def with_tested_advice(db: Connection, report: Report, targets: Targets, is_asked: bool | None) -> Report:
    is_missing_targets = bool(report.attainment and report.attainment["violated"])
    has_moves = any(cause_named(found.cause).moves for found in report.causes)
    untested = [recommending.untested(found) if cause_named(found.cause).moves else found for found in report.causes]
    if is_asked is False or not report.causes or not (has_moves or is_missing_targets):
        return replace(report, causes=untested)
    try:
        rehearsal = Rehearsal(db, report, targets, _ASKED_EFFORT if is_asked else _EFFORT)
        trial = trial_of(db, rehearsal.incidents[0], rehearsal.replay({}), targets, value(db, _WORST_INSTANCE))
        adviser = _Adviser(rehearsal, replace(trial, is_sample=len(rehearsal.samples) > 1))
        # Against targets any setting may be the answer, whatever the cause, so the first finding tries them all.
        tested = [
            adviser.advise(cause_named(found.cause), found, trial.all_ladders() * (is_missing_targets and not rank))
            for rank, found in enumerate(report.causes)
        ]
        checks, incident = dict(report.checks), rehearsal.incidents[-1]
        is_short = len(rehearsal.samples) == 1 and rehearsal.replay({}).output_tokens <= _MOST_TOKENS_FOR_POOLS
        names = frozenset(found.cause for found in report.causes)
        if (
            (is_asked or is_short)
            and incident.has_steps
            and not trial.has_pools
            and pools.is_in_question(db, targets, names)
        ):
            checks[CheckId.POOLS] = weigh_pools(incident, trial.chunk_budgets(), targets, checks[CheckId.POOLS])
    except TracekitError as error:
        why = error.why if isinstance(error, CannotReplay) else str(error)
        limit = [Fact("What the advice would gain: {why}.", why=why)] * has_moves
        return replace(report, causes=untested, cannot_tell=[*report.cannot_tell, *limit])
    return replace(report, causes=tested, checks=checks)


class _Adviser:
    """Each finding's change is tried on top of those before it, so that they can all be followed together."""

    def __init__(self, rehearsal: Rehearsal, trial: Trial) -> None:
        self._rehearsal, self._trial = rehearsal, trial
        self._advised: Settings = {}

    def advise(self, cause: Cause, found: FoundCause, other_ladders: list[Ladder]) -> FoundCause:
        rehearsal = self._rehearsal
        own = cause.moves(self._trial) if cause.moves else []
        if isinstance(own, Fact):
            found, own = recommending.untested(found, own), []
        has_moves = bool(cause.moves) and found.explanation.advice.is_setting
        if not (has_moves or own or other_ladders):
            return found
        if missed := rehearsal.mismatch():
            why = Fact("with nothing changed, a replay misses {what} by {share}", what=missed[0], share=missed[1])
            return recommending.untested(found, why) if has_moves else found

        searches = [(self._for_metrics(cause.judged_by), own)]
        if self._trial.targets.given:
            searches.insert(0, (self._for_targets(), own + [one for one in other_ladders if one not in own]))
        dropped: recommending.Dropped = []
        for search, ladders in searches:
            if settings := self._vetted(search, ladders, dropped):
                tested = recommending.recommended(self._trial.db, rehearsal, found, settings, dropped, is_own=has_moves)
                assert tested.recommendation is not None
                # What only eases a cause must not meet one target at the price of all that has none.
                if (
                    not has_moves
                    and len(self._trial.targets.given) == 1
                    and "e2e_p50_ms" in tested.recommendation.worse
                ):
                    return found
                self._advised = settings
                return tested
        if not has_moves:
            return found
        if any(search.gain({}, self._advised) >= search.least_gain for search, _ in searches):
            return recommending.recommended(self._trial.db, rehearsal, found, self._advised, dropped, is_own=True)
        tried = [settings for search, _ in searches for settings, _ in search.tried]
        is_moot = found.explanation.advice.otherwise or not rehearsal.incidents[0].has_steps
        replicas = None if is_moot else self._replicas([search for search, _ in searches])
        return recommending.without_a_setting(self._trial.db, rehearsal, found, tried, dropped, replicas)

    def _vetted(self, search: Search, ladders: list[Ladder], dropped: recommending.Dropped) -> Settings | None:
        """The best that the search finds, or if there is an objection to that, the next best."""
        start = self._advised
        candidates = [search.climb(start, ladders)]
        candidates += (settings for settings, _ in sorted(search.tried, key=lambda pair: (len(pair[0]), -pair[1])))
        while candidates:
            settings = candidates.pop(0)
            builds_on_dropped = any(one.items() <= settings.items() for one, _ in dropped)
            if builds_on_dropped or len(dropped) >= _MOST_VETTED or search.gain(start, settings) < search.least_gain:
                continue
            if not (objection := self._rehearsal.objection(settings)):
                return settings
            dropped.append((settings, objection))
            if objection is Objection.LOSES_REQUESTS:  # Then a bolder value would too.
                bolder = [
                    rung for ladder in ladders for one, rung in combinations(ladder.rungs, 2) if start | one == settings
                ]
                candidates = [one for one in candidates if not any(rung.items() <= one.items() for rung in bolder)]
            else:  # A limit that is enough for the recording may not be for ever.
                steps = (pair for ladder in ladders if ladder.relieves for pair in pairwise(ladder.rungs))
                candidates[:0] = (settings | higher for rung, higher in steps if rung.items() <= settings.items())
        return None

    def _for_targets(self) -> Search:
        rehearsal = self._rehearsal
        missing = 1 - rehearsal.guarded_share(rehearsal.replay(self._advised))
        least_gain = max(min(_GAINED_SHARE, _GAINED_SHARE_OF_MISSES * missing), _LEAST_GAINED_SHARE)
        return Search(rehearsal.replay, rehearsal.guarded_share, least_gain)

    def _for_metrics(self, metrics: tuple[str, ...]) -> Search:
        """Cuts the finding's own metrics, as far as that does no harm. While many miss a target, only that counts."""
        rehearsal, targets = self._rehearsal, self._trial.targets
        share = rehearsal.guarded_share(rehearsal.replay(self._advised))

        def size(outcome: Outcome) -> float:
            if targets.given and share < ATTAINMENT:
                return outcome.latencies.overshoot(targets) + _LEAST_GAINED_SHARE
            return geometric_mean([figure(outcome.metrics, name) or 1 for name in metrics])

        def score(outcome: Outcome) -> float:
            is_below = targets.given and rehearsal.guarded_share(outcome) < share - _LEAST_GAINED_SHARE / 3
            return (
                -_MIN_CHANGE
                if is_below or rehearsal.does_harm(outcome)
                else log(size(rehearsal.replay({})) / size(outcome))
            )

        return Search(rehearsal.replay, score, _MIN_CHANGE)

    def _replicas(self, searches: list[Search]) -> Settings | None:
        """The fewest copies that clearly help and keep up."""
        for settings in ({"replicas": number} for number in _REPLICAS[: None if self._trial.targets.given else 2]):
            helps = any(search.gain({}, settings) >= search.least_gain for search in searches)
            if helps and not self._rehearsal.objection(settings):
                return settings
        return None
