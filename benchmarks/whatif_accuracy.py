"""Predicts each change from one recorded run, then really runs it. Run with OMP_NUM_THREADS=1: a device is a core."""

import statistics
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import instrumented_engine as ie
import tracekit
from benchmarks.reporting import OUT, describe_machine, markdown_table
from benchmarks.stepped_run import SteppedRun, run_in_turns
from benchmarks.whatif_cases import SEED, cases
from instrumented_engine.model.loading import Model
from tracekit.diagnosis.diagnose import metrics
from tracekit.experiments.calibration import calibrate
from tracekit.experiments.replay import replay
from tracekit.experiments.rerun import rerun
from tracekit.experiments.traffic import Traffic
from tracekit.prediction.settings import Changes, spelled
from tracekit.prediction.whatif import HEADLINES, figure
from tracekit.trace import connection, predictor
from tracekit.workloads.request import Workload

_METRICS = ("ttft_p50_ms", "itl_p50_ms", "ttft_p99_ms", "itl_p99_ms")
_BLOCKS = 512


class Score(NamedTuple):
    real_ms: float
    error: float
    noise: float
    rerun_error: float
    """Of one real run, taken as the prediction of the others. No prediction from one run can do much better."""
    is_direction_right: bool | None
    """None if the real change is within the noise."""


def main(
    in_turns: Annotated[bool, typer.Option(help="A load's runs step in turn, and meet the same noise.")] = False,
    runs: Annotated[int, typer.Option(min=2, help="Real runs of each setting.")] = 3,
    length: Annotated[int, typer.Option(min=1, help="Longer loads average out more of a machine's noise.")] = 3,
    folder: Annotated[Path, typer.Option(help="Where the traces go.")] = OUT / "whatif",
) -> None:
    model = ie.load_model()
    all_cases = cases(Traffic(calibrate(model), SEED), length)
    table, scores = [], []
    for name, case in all_cases.items():
        changes = [{}, *case.changes]
        paths = [[folder / f"{name} {spelled(change)} {n}.jsonl" for n in range(runs)] for change in changes]
        # In rounds, so that the machine's drift shows up as noise.
        to_run = {own[number]: change for number in range(runs) for change, own in zip(changes, paths, strict=True)}
        config, recorded = ie.EngineConfig(**{"num_blocks": _BLOCKS, **case.settings}), paths[0][0]
        if in_turns:  # Pools are processes of their own, which cannot take turns.
            colocated = {path: to_run.pop(path) for path in list(to_run) if "disaggregate" not in to_run[path]}
            run_in_turns({path: _stepped(model, config, case.workload, change) for path, change in colocated.items()})
        else:
            del to_run[recorded]
            replay(model, config, case.workload, ie.TraceConfig(recorded, detail="steps"))
        source = predictor(tracekit.open(recorded))
        predictions = [source.predict(change) for change in case.changes]
        for path, change in to_run.items():
            rerun(model, source.incident, change, path)
        before, *afters = (list(map(_measure, own_paths)) for own_paths in paths)
        for prediction, after in zip(predictions, afters, strict=True):
            scores.append([_score(prediction, before, after, metric) for metric in _METRICS])
            table.append([name, f"`{spelled(prediction.settings)}`", *map(_cell, scores[-1])])
            print(*table[-1], file=sys.stderr)
    print(f"{describe_machine()}, {runs} real runs of each, {'in turns' if in_turns else 'one by one'}\n")
    print(markdown_table(["recorded run", "change", *(HEADLINES[metric] for metric in _METRICS)], table), end="\n\n")
    print(markdown_table(["", *(HEADLINES[metric] for metric in _METRICS)], _summary(scores)))


def _stepped(model: Model, config: ie.EngineConfig, workload: Workload, change: dict[str, Any]) -> SteppedRun:
    changes = Changes(change)
    (limits,) = changes.applied_to([model.limits(config)])
    return SteppedRun(
        model, limits, [replace(one, arrival_ns=round(one.arrival_ns / changes.rate)) for one in workload]
    )


def _measure(path: Path) -> dict[str, float]:
    with tracekit.open(path) as trace:
        figures = metrics(connection(trace))
    return {metric: figure(figures, metric) or 0 for metric in _METRICS}


def _score(
    prediction: tracekit.Prediction, before: list[dict[str, float]], after: list[dict[str, float]], metric: str
) -> Score:
    olds, news = ([run[metric] for run in runs] for runs in (before, after))
    old, new = statistics.median(olds), statistics.median(news)
    noise = max((max(values) - min(values)) / statistics.median(values) for values in (olds, news))
    predicted, replayed = figure(prediction.metrics, metric) or 0, figure(prediction.replayed, metric) or 0
    is_clear = abs(new / old - 1) > noise
    rerun_error = news[0] / statistics.median(news[1:]) - 1
    return Score(
        new, predicted / new - 1, noise, rerun_error, (predicted > replayed) == (new > old) if is_clear else None
    )


def _cell(score: Score) -> str:
    wrong = " **wrong way**" * (score.is_direction_right is False)
    return f"{score.real_ms:,.0f} ms, {score.error:+.0%} ({score.noise:.0%}){wrong}"


def _summary(scores: list[list[Score]]) -> list[list[str]]:
    columns = list(zip(*scores, strict=True))
    directions = [[s.is_direction_right for s in column if s.is_direction_right is not None] for column in columns]
    return [
        ["median error", *(f"{statistics.median(abs(s.error) for s in column):.1%}" for column in columns)],
        ["worst error", *(f"{max(abs(s.error) for s in column):.0%}" for column in columns)],
        [
            "median error of a real rerun, as a prediction",
            *(f"{statistics.median(abs(s.rerun_error) for s in c):.1%}" for c in columns),
        ],
        ["median noise", *(f"{statistics.median(s.noise for s in column):.1%}" for column in columns)],
        ["direction right, where the change exceeds the noise", *(f"{sum(d)} of {len(d)}" for d in directions)],
    ]


if __name__ == "__main__":
    typer.run(main)
