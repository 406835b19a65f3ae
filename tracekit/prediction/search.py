"""Climbs ladders of settings, one setting at a time, for as long as that pays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tracekit.diagnosis.facts import Settings
from tracekit.diagnosis.targets import Targets
from tracekit.diagnosis.trial import Ladder, Trial
from tracekit.model.instances import main_engine
from tracekit.model.step_cost import Shape
from tracekit.prediction.incident import Incident
from tracekit.prediction.outcome import Outcome
from tracekit.sources import engine_named
from tracekit.store.database import Connection

_MOST_REPLAYS = 24
_MOST_SETTINGS = 3
# The mildest change that gets this much of the best gain is the one to make.
_ENOUGH_OF_BEST = 0.95
# A limit that held work out of less step time than this is not worth raising.
_BINDING_SHARE = 0.002
_MOST_BUDGET = 2**17


@dataclass
class Search:
    replay: Callable[[Settings], Outcome]
    score: Callable[[Outcome], float]
    least_gain: float
    """Each further setting must add this much to the score."""
    tried: list[tuple[Settings, float]] = field(default_factory=list)

    def climb(self, start: Settings, ladders: Sequence[Ladder]) -> Settings:
        """`start`, with the changes that paid. Its own settings are left as they are."""
        best = start
        for _ in range(_MOST_SETTINGS):
            before = self.score(self.replay(best))
            steps = [step for ladder in ladders for step in self._along(best, before, ladder)]
            most = max((score - before for _, score in steps), default=0)
            if most < self.least_gain:
                break
            best = next(settings for settings, score in steps if score - before >= _ENOUGH_OF_BEST * most)
        return best

    def gain(self, before: Settings, after: Settings) -> float:
        return self.score(self.replay(after)) - self.score(self.replay(before))

    def _along(self, start: Settings, start_score: float, ladder: Ladder) -> list[tuple[Settings, float]]:
        steps: list[tuple[Settings, float]] = []
        last = self.replay(start)
        for rung in ladder.rungs:
            is_idle = ladder.relieves and last.limited_shares.get(ladder.relieves, 0) < _BINDING_SHARE
            if is_idle or len(self.tried) >= _MOST_REPLAYS or any(start.get(name, v) != v for name, v in rung.items()):
                break
            if rung.items() <= start.items():
                break
            last = self.replay(start | rung)
            steps.append((start | rung, self.score(last)))
            self.tried.append(steps[-1])
            if steps[-1][1] < max(start_score, *(score for _, score in steps)) - 2 * self.least_gain:
                break
        return steps


def trial_of(db: Connection, incident: Incident, unchanged: Outcome, targets: Targets, instance: str = "") -> Trial:
    """For that instance, or else the first."""
    deployment = max(incident.deployments, key=lambda one: one.instance == instance)
    requests, cost = incident.requests, deployment.step_times.cost
    outputs = [request.output_tokens for request in requests]
    prompts = np.array([request.input_tokens or 0 for request in requests], dtype=np.float64)
    context_tokens = float(np.average(prompts + np.array(outputs) / 2, weights=outputs))
    # The prompt that a typical prompt token is in. Its chunks see half of it, on average.
    seen_tokens = float(np.average(prompts, weights=prompts)) / 2
    batch = max(round(unchanged.usual_running), 1)
    chunks = np.unique(np.geomspace(1, _MOST_BUDGET, 400).round())
    steps_ns = cost.ns(Shape(batch, batch * context_tokens, 1, chunks, chunks * np.maximum(seen_tokens, chunks / 2)))

    def budget_for(step_ns: float) -> int:
        fitting = chunks[steps_ns <= step_ns]
        return batch + int(fitting[-1]) if len(fitting) else 0

    return Trial(
        db=db,
        targets=targets,
        workers=deployment.limits,
        link_gbit_per_s=deployment.link_gbit_per_s,
        replays_cache=incident.knows_sharing,
        budget_covers_slots=engine_named(main_engine(db)).budget_covers_slots,
        most_running=unchanged.most_running,
        decode_step_ns=cost.ns(Shape(batch, batch * context_tokens, 0, 0, 0)),
        budget_for=budget_for,
    )
