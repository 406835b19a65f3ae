"""The fewest replicas, and their settings, that sustain a multiple of a recorded load within its targets."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from tracekit.diagnosis.facts import Settings
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.ledger.metrics import metrics
from tracekit.ledger.scope import count_bystanders
from tracekit.model.instances import main_engine
from tracekit.prediction.goodput import highest_passing, sustains
from tracekit.prediction.incident import Incident
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.reading import Window, read_incident
from tracekit.prediction.recommending import as_flags
from tracekit.prediction.sampling import busiest
from tracekit.prediction.search import Search, trial_of
from tracekit.prediction.settings import MOST_REPLICAS, Changes
from tracekit.prediction.step_times import Lean
from tracekit.prediction.whatif import checked_cache, doubts_of, replay_errors
from tracekit.present.numbers import count
from tracekit.store.database import Connection, value
from tracekit.store.progress import working

# In the sizes of sampling.py.
_EFFORT = 5000
_LEAST_GAIN = 0.02
_MOST_RETUNINGS = 3
_LIMITING_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Every figure is predicted. If nothing meets the targets, `replicas` is None and the rest are for a light load."""

    replicas: int | None
    devices: int | None
    settings: dict[str, Any]
    """What to change on each replica, as `whatif` takes it."""
    flags: str
    """The same, as the engine takes it."""
    rate: float
    requests_per_s: float
    """In all, at that multiple of the recorded rate."""
    within_target: float
    """The share of requests."""
    margin: float | None
    """How much more load the plan sustains within target: 0.1 is a tenth more."""
    limited_by: dict[str, str | None]
    """Past the margin: the `target` that most requests miss, and the `limit` that they wait for, if there is one."""
    metrics: dict[str, Any]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@working("Searching for the fewest replicas")
def plan(
    db: Connection, rate: float, targets: Targets, share: float, fixed: Mapping[str, Any], recorded: Mapping[str, Any]
) -> Plan:
    """`fixed` has the settings that the search must leave as they are given."""
    _check(rate, targets, share, fixed)
    window = busiest(db, _EFFORT)
    bystanders = count_bystanders(db)
    alone = Window(most_others=0) if bystanders else None
    incident, unchanged = checked_cache(read_incident(db, window or alone, recorded, is_pooled=True))
    if incident.requests_per_s is None:
        raise TracekitError("a plan needs a rate of arrivals, and all of these requests came at once")
    planner = _Planner(db, incident, rate, targets, share)
    replicas, settings = planner.fewest(dict(fixed))
    if is_marginal := not replicas and sustains(planner.replay(settings, planner.plenty), targets, share):
        planner.lean = 0
        replicas, settings = planner.fewest(dict(fixed))
    number = replicas or planner.plenty
    outcome, margin = planner.replay(settings, number), None
    beyond = outcome
    if replicas:
        most = highest_passing(lambda more: sustains(planner.replay(settings, number, more), targets, share))
        margin, beyond = max(most - 1, 0), planner.replay(settings, number, 1.1 * max(most, 1))
    misses = {name: missed.sum() for name, missed in beyond.latencies.misses(targets).items()}
    limit = next((name for name, part in beyond.limited_shares.items() if part >= _LIMITING_SHARE), None)
    if not replicas and planner.plenty == MOST_REPLICAS:
        limit = "replicas"
    warnings = outcome.warnings
    if is_marginal:
        warnings.insert(0, "If steps are as slow as the evidence allows, no number of replicas meets the targets.")
    if bystanders:
        warnings.insert(
            0,
            "This plan is for the selected requests alone, on replicas of their own. "
            f"It leaves out the {count(bystanders, 'other request')} that shared their instances.",
        )
    if window:
        warnings.append(f"The load is that of the trace's busiest {incident.period_ns / 1e9:,.0f} s.")
    elif not bystanders and value(db, "SELECT count(DISTINCT instance) = 1 FROM requests"):
        warnings += doubts_of(replay_errors(metrics(db), unchanged.metrics))
    return Plan(
        replicas=replicas,
        devices=replicas and outcome.devices,
        settings=settings,
        flags=as_flags(main_engine(db), settings),
        rate=rate,
        requests_per_s=rate * incident.requests_per_s,
        within_target=outcome.attainment(targets),
        margin=margin,
        limited_by={
            "target": max(misses, key=misses.__getitem__) if any(misses.values()) else None,
            "limit": "refusals" if beyond.num_refused else limit,
        },
        metrics=outcome.metrics,
        warnings=warnings,
    )


def _check(rate: float, targets: Targets, share: float, fixed: Mapping[str, Any]) -> None:
    if not targets.given:
        raise TracekitError("a plan needs a target: --slo-ttft-ms, --slo-tpot-ms or --slo-itl-ms")
    if not 0 < share <= 1:
        raise TracekitError(f"the share of requests within target must be above 0 and at most 1, not {share}")
    if own := [name for name in ("rate", "repeat", "replicas") if name in fixed]:
        raise TracekitError(f"a plan chooses replicas and takes --rate, so {own[0]} cannot be set")
    Changes({**fixed, "rate": rate})


class _Planner:
    def __init__(self, db: Connection, incident: Incident, rate: float, targets: Targets, share: float) -> None:
        self._db, self._incident, self._rate, self._targets, self._share = db, incident, rate, targets, share
        self.lean: Lean = 1
        """A plan must hold even if steps are as slow as they may be."""
        self._outcomes: dict[object, Outcome] = {}
        # With this many, most requests have a replica to themselves.
        open_at_once = rate * (incident.requests_per_s or 0) * incident.service_ns / 1e9
        self.plenty = min(max(round(4 * open_at_once), 4), MOST_REPLICAS)

    def replay(self, settings: Settings, replicas: int, more: float = 1, lean: Lean = 0) -> Outcome:
        key = frozenset(settings.items()), replicas, more, lean
        if key not in self._outcomes:
            changes = Changes({**settings, "replicas": replicas, "rate": self._rate * more})
            self._outcomes[key] = Outcome(self._incident, changes, lean=lean, is_kept_up=True)
        return self._outcomes[key]

    def fewest(self, fixed: Settings) -> tuple[int | None, Settings]:
        """The number and the settings are sought in turn: other settings are worth it only if they save a replica."""
        best, replicas = fixed, self._least(fixed, self.plenty)
        for _ in range(_MOST_RETUNINGS):
            if replicas == 1:
                break
            fewer = replicas - 1 if replicas else self.plenty
            # Where one fewer nearly passes, most settings look alike. A heavier load tells them apart.
            tunings = [self._tuned(fixed, best, number) for number in sorted({fewer, max(3 * fewer // 4, 1)})]
            found = [(number, tuned) for tuned in tunings if (number := self._least(tuned, fewer))]
            if not found:
                return replicas, best if replicas else tunings[-1]
            replicas, best = min(found, key=lambda pair: (pair[0], len(pair[1])))
        return replicas, best

    def _passes(self, settings: Settings, replicas: int) -> bool:
        return sustains(self.replay(settings, replicas, lean=self.lean), self._targets, self._share)

    def _least(self, settings: Settings, most: int) -> int | None:
        if not self._passes(settings, most):
            return None
        failing = 0
        while most - failing > 1:
            middle = (most + failing) // 2
            failing, most = (failing, middle) if self._passes(settings, middle) else (middle, most)
        return most

    def _tuned(self, fixed: Settings, present: Settings, replicas: int) -> Settings:
        def score(outcome: Outcome) -> float:
            # Far past what it can serve, nobody is within target, and only the backlog says which is nearer.
            return outcome.attainment(self._targets) - max(outcome.backlog_growth, 0)

        trial = trial_of(self._db, self._incident, self.replay(present, replicas, lean=self.lean), self._targets)
        search = Search(lambda settings: self.replay(settings, replicas, lean=self.lean), score, _LEAST_GAIN)
        workers = Changes(fixed).applied_to(self._incident.deployments[0].limits)
        return search.climb(fixed, replace(trial, workers=workers).all_ladders())
