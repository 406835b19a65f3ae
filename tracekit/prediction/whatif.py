"""One prediction, beside the measured run and a replay of that run as it was."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from instrumented_engine.errors import EngineError
from tracekit.errors import TracekitError
from tracekit.ledger.metrics import metrics
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.incident import Incident
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.settings import Changes
from tracekit.prediction.typical import most_typical
from tracekit.present.numbers import percent
from tracekit.store.database import Connection
from tracekit.store.progress import working

POOR_MATCH = 0.25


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
        self.incident = incident
        self.measured = metrics(db)
        self.unchanged = self.replay({})
        pairs = {name: (figure(self.unchanged.metrics, name), figure(self.measured, name)) for name in HEADLINES}
        self.replay_error = {name: new / old - 1 for name, (new, old) in pairs.items() if old and new is not None}

    def replay(self, settings: Mapping[str, Any], *, keeps_records: bool = False) -> Outcome:
        return most_typical(partial(Outcome, self.incident, Changes(settings), keeps_records=keeps_records))

    def replay_once(self, settings: Mapping[str, Any]) -> Outcome:
        """Quicker and rougher, for a search."""
        return Outcome(self.incident, Changes(settings), seed=0)

    @working("Replaying the load")
    def predict(self, settings: Mapping[str, Any], *, will_save: bool = False) -> Prediction:
        changes = Changes(dict(settings))
        outcome = self.replay(changes.given, keeps_records=will_save)
        again = partial(Outcome, self.incident, changes, outcome.seed, keeps_records=True)
        return Prediction(
            settings=dict(settings),
            metrics=outcome.metrics,
            measured=self.measured,
            replayed=self.unchanged.metrics,
            replay_error=self.replay_error,
            devices=outcome.devices,
            warnings=outcome.warnings + self.doubts,
            _write=outcome.write if will_save else lambda path: again().write(path),
        )

    @property
    def doubts(self) -> list[str]:
        name = max(self.replay_error, key=lambda name: abs(self.replay_error[name]), default=None)
        if name is None or abs(self.replay_error[name]) < POOR_MATCH:
            return []
        error = percent(abs(self.replay_error[name]))
        return [f"Even with nothing changed, the replay misses the measured {HEADLINES[name]} by {error}."]
