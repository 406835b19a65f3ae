"""How often the diagnosis names the planted cause: every case, on every seed, on the real engine."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import instrumented_engine as ie
import tracekit
from benchmarks.diagnosis_cases import CASES, SEEDS, Case
from benchmarks.reporting import OUT, describe_machine, markdown_table
from instrumented_engine.config import DEFAULT_MODEL
from tracekit.cli.engine_setup import calibrate_aloud, load_quietly
from tracekit.cli.terminal import warn
from tracekit.experiments.replay import replay
from tracekit.experiments.traffic import Traffic


class Result(NamedTuple):
    case: Case
    seed: int
    found: list[str]

    @property
    def first(self) -> str:
        return self.found[0] if self.found else "none"

    @property
    def is_right(self) -> bool:
        if len(self.case.planted) > 1:
            return set(self.case.planted) <= set(self.found)
        return tuple(self.found[:1]) == self.case.planted


def main(
    model: str = DEFAULT_MODEL,
    seed: Annotated[list[int] | None, typer.Option(help="Default: the held-out seeds.")] = None,
    case: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    rescore: Annotated[bool, typer.Option(help="Diagnose the traces already recorded.")] = False,
) -> None:
    cases = [one for one in CASES if not case or one.name in case]
    seeds = seed or list(SEEDS)
    if not rescore:
        _record(model, cases, seeds)
    results = [Result(one, number, _diagnose(_trace_path(one, number))) for one in cases for number in seeds]
    print(f"{model} on {describe_machine()}; seeds {seeds}\n\n{_report(results)}")


def _trace_path(case: Case, seed: int) -> Path:
    return OUT / "diagnosis" / f"{case.name}-{seed}.jsonl.gz"


def _record(model_name: str, cases: list[Case], seeds: list[int]) -> None:
    model = load_quietly(model_name)
    for seed in seeds:
        calibration = calibrate_aloud(model)
        for case in cases:
            warn(f"{case.name}, seed {seed}")
            scenario = case.build(Traffic(calibration, seed))
            path = _trace_path(case, seed)
            # Every run gets the same name, so that a name cannot give its cause away.
            trace = ie.TraceConfig(path, run_name="run")
            config = ie.EngineConfig(**scenario.settings)
            if replay(
                model, config, scenario.workload, trace, pools=scenario.pools, gc_pause_ns=scenario.gc_pause_ns
            ).interrupted:
                raise typer.Exit(130)
            path.with_suffix(".targets").write_text(json.dumps(scenario.targets_ms))


def _diagnose(path: Path) -> list[str]:
    with tracekit.open(path) as trace:
        diagnosis = trace.diagnose(**json.loads(path.with_suffix(".targets").read_text()))
    return [finding.cause for finding in diagnosis.findings]


def _report(results: list[Result]) -> str:
    healthy, single, double = ([r for r in results if len(r.case.planted) == n] for n in range(3))
    scores = [
        ("First finding is the planted cause", sum(r.is_right for r in single), len(single)),
        ("Healthy runs with any finding", sum(not r.is_right for r in healthy), len(healthy)),
        ("Both of two planted causes found", sum(r.is_right for r in double), len(double)),
    ]
    matrix = Counter((next(iter(r.case.planted), "none"), r.first) for r in healthy + single)
    labels = list(dict.fromkeys(label for pair in matrix for label in pair))
    matrix_rows = [
        [f"{number}. `{planted}`", *(matrix[planted, first] or "" for first in labels)]
        for number, planted in enumerate(labels, start=1)
    ]
    misses = [(r.case.name, r.seed, ", ".join(r.found) or "none") for r in results if not r.is_right]
    extras = Counter((r.case.name, cause) for r in results for cause in r.found if cause not in r.case.planted)
    return "\n\n".join(
        [
            markdown_table(["", "runs"], ((name, f"{hits} of {total}") for name, hits, total in scores)),
            markdown_table(["planted, by first finding", *map(str, range(1, len(labels) + 1))], matrix_rows),
            markdown_table(["missed case", "seed", "findings"], misses) if misses else "No misses.",
            markdown_table(["case", "further finding", "runs"], ((*pair, runs) for pair, runs in extras.items())),
        ]
    )


if __name__ == "__main__":
    typer.run(main)
