"""Predicts each change from one recorded run, then really runs it. Run with OMP_NUM_THREADS=1: a device is a core."""

import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import instrumented_engine as ie
import tracekit
from benchmarks.free_core import FreeCore
from benchmarks.reporting import OUT, describe_machine, markdown_table
from benchmarks.stepped_run import SteppedRun, run_in_turns
from benchmarks.whatif_cases import SEED, Case, cases
from instrumented_engine.model.loading import Model
from tracekit.experiments.calibration import Calibration, calibrate
from tracekit.experiments.replay import replay
from tracekit.experiments.rerun import rerun
from tracekit.experiments.traffic import Traffic
from tracekit.ledger.metrics import metrics
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.settings import Changes, spelled
from tracekit.trace import connection, predictor

_METRICS = ("ttft_p50_ms", "itl_p50_ms", "ttft_p99_ms", "itl_p99_ms")
_BLOCKS = 512
# Normal noise alone moves a median by more than the range of three runs 6% of the time, and of four runs 1.2%.
_RUNS = 4
_CALIBRATIONS = 3


class Score(NamedTuple):
    real_ms: float
    error: float
    noise: float
    rerun_error: float
    """Of one real run, taken as the prediction of the others. No prediction from one run can do much better."""
    is_direction_right: bool | None
    """None if the real change is within the noise."""


Runs = dict[Path, dict[str, Any]]
"""Where each trace goes, and its change. The first is the recorded run."""
Method = Callable[[Model, Case, Runs], None]
Scores = dict[tuple[str, str], list[Score]]
"""By recorded run and change, one for each metric."""


def main(
    runs: Annotated[int, typer.Option(min=2, help="Real runs of each setting.")] = _RUNS,
    length: Annotated[int, typer.Option(min=1, help="Longer loads average out more of a machine's noise.")] = 3,
    seed: Annotated[int, typer.Option(help="Of the loads.")] = SEED,
    folder: Annotated[Path, typer.Option(help="Where the traces go.")] = OUT / "whatif",
    in_turns: Annotated[bool, typer.Option(help="Run a load's settings a step at a time, in turns.")] = True,
    one_by_one: Annotated[bool, typer.Option(help="Run them one after another, on the whole engine.")] = True,
) -> None:
    model, core = ie.load_model(), FreeCore()
    all_cases = cases(Traffic(_calibrate_undisturbed(model, core), seed), length)
    colocated, pools = (_with_changes(all_cases, disaggregate=wanted) for wanted in (False, True))
    print(f"{describe_machine()}, {model.dtype}, seed {seed}, {runs} real runs of each\n")
    # Pools are processes of their own, which cannot take turns.
    of_pools = _score_all(model, pools, _one_by_one, runs, folder / "pools")
    if in_turns:
        scores = _score_all(model, colocated, partial(_in_turns, core), runs, folder / "in turns")
        _report("In turns, but for pools", scores | of_pools)
    if one_by_one:
        _report("One after another", _score_all(model, colocated, _one_by_one, runs, folder / "one by one") | of_pools)


def _calibrate_undisturbed(model: Model, core: FreeCore) -> Calibration:
    """The loads are sized by it, so one taken in a slow spell would leave them all light."""
    calibrations = []
    for _ in range(_CALIBRATIONS):
        core.wait()
        calibrations.append(calibrate(model))
    return min(calibrations, key=lambda calibration: calibration.step_ns * calibration.prompt_token_ns)


def _with_changes(all_cases: dict[str, Case], *, disaggregate: bool) -> dict[str, Case]:
    return {
        name: case._replace(changes=changes)
        for name, case in all_cases.items()
        if (changes := [change for change in case.changes if change.get("disaggregate", False) == disaggregate])
    }


def _score_all(model: Model, all_cases: dict[str, Case], run: Method, runs: int, folder: Path) -> Scores:
    scores: Scores = {}
    for name, case in all_cases.items():
        changes = [{}, *case.changes]
        paths = [[folder / f"{name} {spelled(change)} {n}.jsonl" for n in range(runs)] for change in changes]
        # In rounds, so that the machine's drift shows up as noise.
        run(model, case, {own[n]: change for n in range(runs) for change, own in zip(changes, paths, strict=True)})
        source = predictor(tracekit.open(paths[0][0]))
        before, *afters = (list(map(_measure, own_paths)) for own_paths in paths)
        for change, after in zip(case.changes, afters, strict=True):
            prediction, key = source.predict(change), (name, f"`{spelled(change)}`")
            scores[key] = [_score(prediction, before, after, metric) for metric in _METRICS]
            print(*key, *map(_cell, scores[key]), file=sys.stderr)
    return scores


def _in_turns(core: FreeCore, model: Model, case: Case, runs: Runs) -> None:
    run_in_turns({path: _stepped(model, case, change) for path, change in runs.items()}, core.wait)


def _one_by_one(model: Model, case: Case, runs: Runs) -> None:
    (recorded, _), *others = runs.items()
    replay(model, _config(case), case.workload, ie.TraceConfig(recorded, detail="steps"))
    incident = predictor(tracekit.open(recorded)).incident
    for path, change in others:
        rerun(model, incident, change, path)


def _config(case: Case) -> ie.EngineConfig:
    return ie.EngineConfig(**{"num_blocks": _BLOCKS, **case.settings})


def _stepped(model: Model, case: Case, change: dict[str, Any]) -> SteppedRun:
    changes = Changes(change)
    (limits,) = changes.applied_to([model.limits(_config(case))])
    workload = [replace(one, arrival_ns=round(one.arrival_ns / changes.rate)) for one in case.workload]
    return SteppedRun(model, limits, workload)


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


def _report(title: str, scores: Scores) -> None:
    headers = [HEADLINES[metric] for metric in _METRICS]
    cells = [[*key, *map(_cell, own)] for key, own in scores.items()]
    summary = markdown_table(["", *headers], _summary(list(scores.values())))
    print(f"### {title}", summary, markdown_table(["recorded run", "change", *headers], cells), "", sep="\n\n")
    sys.stdout.flush()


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
