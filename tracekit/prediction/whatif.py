"""One prediction, beside the measured run and a replay of that run as it was."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from instrumented_engine.errors import EngineError
from tracekit.errors import TracekitError
from tracekit.ledger.metrics import metrics
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.incident import Incident
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.ranges import likely_ranges
from tracekit.prediction.settings import Changes
from tracekit.prediction.step_times import LEANS
from tracekit.prediction.typical import most_typical
from tracekit.present.numbers import percent
from tracekit.store.database import Connection
from tracekit.store.progress import working

POOR_MATCH = 0.25
# Of all prompt tokens.
_POOR_CACHE_MATCH = 0.05


@dataclass(frozen=True, kw_only=True)
class Prediction:
    settings: dict[str, Any]
    """What was changed."""
    metrics: dict[str, Any]
    """As in a diagnosis, predicted."""
    measured: dict[str, Any]
    replayed: dict[str, Any]
    """The metrics of a replay with nothing changed."""
    replay_error: dict[str, float]
    """By metric, `replayed` over `measured`, less 1. A prediction is seldom closer than this."""
    ranges: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By metric, `low` and `high`, and the `direction`: better, worse, or unclear if they hold the measured figure."""
    inferred: dict[str, Any] = field(default_factory=dict)
    """Settings that the trace does not record, as they were inferred."""
    devices: int
    warnings: list[str]
    """If any request would be refused, the first says so."""
    _write: Callable[[Path], None] = field(repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write it as an ordinary trace, marked as predicted, for `tracekit.open`."""
        try:
            self._write(Path(path))
        except EngineError as error:
            raise TracekitError(str(error)) from None
        except OSError as error:
            raise TracekitError(f"cannot write spans to {path}: {error.strerror}") from error
        return Path(path)

    def to_dict(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if not name.startswith("_")}


class Predictor:
    """Holds the fit and the unchanged replay, which every prediction from one trace shares."""

    @working("Replaying the load as it was")
    def __init__(self, db: Connection, incident: Incident) -> None:
        self.measured = metrics(db)
        self.incident, self.unchanged = checked_cache(incident)
        self.unchanged = most_typical(
            lambda seed: Outcome(self.incident, Changes({}), seed) if seed else self.unchanged
        )
        self.replay_error = replay_errors(self.measured, self.unchanged.metrics)

    def replay(self, settings: Mapping[str, Any], *, keeps_records: bool = False) -> Outcome:
        return most_typical(partial(Outcome, self.incident, Changes(settings), keeps_records=keeps_records))

    @working("Replaying the load")
    def predict(self, settings: Mapping[str, Any], *, will_save: bool = False) -> Prediction:
        changes = Changes(dict(settings))
        outcome = self.replay(changes.given, keeps_records=will_save)
        again = partial(Outcome, self.incident, changes, outcome.seed, keeps_records=True)
        leaning = [Outcome(self.incident, changes, outcome.seed, lean=lean).metrics for lean in LEANS]
        return Prediction(
            settings=dict(settings),
            metrics=outcome.metrics,
            measured=self.measured,
            replayed=self.unchanged.metrics,
            replay_error=self.replay_error,
            ranges=likely_ranges(self.measured, self.unchanged.metrics, outcome.metrics, leaning),
            inferred=self.incident.inferred,
            devices=outcome.devices,
            warnings=outcome.warnings + self.doubts,
            _write=outcome.write if will_save else lambda path: again().write(path),
        )

    @property
    def doubts(self) -> list[str]:
        return doubts_of(self.replay_error)


def replay_errors(measured: Mapping[str, Any], replayed: Mapping[str, Any]) -> dict[str, float]:
    pairs = {name: (figure(replayed, name), figure(measured, name)) for name in HEADLINES}
    return {name: new / old - 1 for name, (new, old) in pairs.items() if old and new is not None}


def doubts_of(errors: Mapping[str, float]) -> list[str]:
    name = max(errors, key=lambda name: abs(errors[name]), default=None)
    if name is None or abs(errors[name]) < POOR_MATCH:
        return []
    error = percent(abs(errors[name]))
    return [f"Even with nothing changed, the replay misses the measured {HEADLINES[name]} by {error}."]


def checked_cache(incident: Incident) -> tuple[Incident, Outcome]:
    """With its unchanged replay. If our cache does not hit as the recorded one did, the recorded hits are held."""
    unchanged = Outcome(incident, Changes({}))
    scored = [one for deployment in incident.deployments for one in deployment.requests if one.is_scored]
    missed_tokens = abs(unchanged.cached_tokens - sum(one.cached_tokens for one in scored))
    prompt_tokens = sum(one.request.input_tokens or 0 for one in scored)
    if not incident.knows_sharing or missed_tokens <= _POOR_CACHE_MATCH * prompt_tokens:
        return incident, unchanged
    warning = "A replay of the prefix cache does not give the recorded hits, so each request's are held as they were."
    incident = replace(incident.with_hits_held(), warnings=[*incident.warnings, warning])
    return incident, Outcome(incident, Changes({}))
