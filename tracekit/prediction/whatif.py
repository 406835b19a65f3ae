"""One prediction, beside the measured run and a replay of that run as it was."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instrumented_engine.errors import EngineError
from tracekit.database import Connection
from tracekit.diagnosis.diagnose import metrics
from tracekit.errors import TracekitError
from tracekit.prediction.incident import Incident
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.settings import Changes
from tracekit.wording import percent

HEADLINES = {
    "ttft_p50_ms": "TTFT p50",
    "ttft_p99_ms": "TTFT p99",
    "itl_p50_ms": "ITL p50",
    "itl_p90_ms": "ITL p90",
    "itl_p99_ms": "ITL p99",
    "worst_gap_p99_ms": "worst gap p99",
    "e2e_p50_ms": "end-to-end p50",
    "e2e_p99_ms": "end-to-end p99",
    "output_tokens_per_s": "throughput",
}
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

    def __init__(self, db: Connection, incident: Incident) -> None:
        self.incident = incident
        self.measured = metrics(db)
        self.unchanged = self.replay({})
        pairs = {name: (figure(self.unchanged.metrics, name), figure(self.measured, name)) for name in HEADLINES}
        self.replay_error = {name: new / old - 1 for name, (new, old) in pairs.items() if old and new is not None}

    def replay(self, settings: Mapping[str, Any]) -> Outcome:
        return Outcome(self.incident, Changes(settings))

    def predict(self, settings: Mapping[str, Any], *, will_save: bool = False) -> Prediction:
        changes = Changes(dict(settings))
        outcome = Outcome(self.incident, changes, keeps_records=will_save)
        return Prediction(
            settings=dict(settings),
            metrics=outcome.metrics,
            measured=self.measured,
            replayed=self.unchanged.metrics,
            replay_error=self.replay_error,
            devices=outcome.devices,
            warnings=outcome.warnings + self.doubts,
            _write=outcome.write
            if will_save
            else lambda path: Outcome(self.incident, changes, keeps_records=True).write(path),
        )

    @property
    def doubts(self) -> list[str]:
        name = max(self.replay_error, key=lambda name: abs(self.replay_error[name]), default=None)
        if name is None or abs(self.replay_error[name]) < POOR_MATCH:
            return []
        error = percent(abs(self.replay_error[name]))
        return [f"Even with nothing changed, the replay misses the measured {HEADLINES[name]} by {error}."]


def figure(all_metrics: Mapping[str, Any], name: str) -> float | None:
    """By a name like `ttft_p99_ms`."""
    if not name.endswith("_ms"):
        return all_metrics[name]  # type: ignore[no-any-return]
    latency, _, percentile = name.removesuffix("_ms").rpartition("_")
    return (all_metrics[f"{latency}_ms"] or {}).get(percentile)
