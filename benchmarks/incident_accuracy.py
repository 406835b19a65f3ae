"""Diagnoses every generated incident and healthy load, and scores what, where, when and who."""

import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import tracekit
from benchmarks.other_fleets import OTHER_CASES
from benchmarks.reference import generator, require_shared, targets_of
from benchmarks.reporting import markdown_table

_FAULT_SEEDS, _HEALTHY_SEEDS = range(201, 204), range(201, 211)
_ONSET_TOLERANCE_NS = 3 * 10**9


class Run(NamedTuple):
    """Each score is None where the truth has nothing to say."""

    case: str
    seed: int
    has_targets: bool
    found: list[str]
    cause: bool | None
    instance: bool | None
    tenant: bool | None
    onset: bool | None
    filled_every_slot: bool


def main(
    others: Annotated[bool, typer.Option(help="The cases of other_fleets.py, in place of the generator's.")] = False,
    seeds: Annotated[list[int] | None, typer.Option("--seed")] = None,
    cases: Annotated[list[str] | None, typer.Option("--case")] = None,
) -> None:
    require_shared()
    os.environ |= {"TRACEKIT_PROGRESS": "0", "TRACEKIT_MEMORY_GB": "0.44"}
    names = cases or list(OTHER_CASES if others else generator().CASES)
    for name, (build, causes) in OTHER_CASES.items():
        generator().CASES[name] = (build, 14, {"causes": list(causes), "story": name})
    healthy = [name for name in names if not generator().CASES[name][2]["causes"]]
    faults = [name for name in names if name not in healthy]
    draws = [
        *product(faults, seeds or _FAULT_SEEDS),
        *product(healthy, seeds or (_FAULT_SEEDS if others else _HEALTHY_SEEDS)),
    ]
    with ProcessPoolExecutor(2) as pool:
        runs = [run for pair in pool.map(_diagnose, *zip(*draws, strict=True)) for run in pair]
    body = []
    for has_targets in (False, True):
        own = [run for run in runs if run.has_targets == has_targets]
        scores = ([getattr(run, name) for run in own] for name in ("cause", "instance", "tenant", "onset"))
        calm = [run for run in own if run.case in healthy and not run.filled_every_slot]
        full = [run for run in own if run.case in healthy and run.filled_every_slot]
        alarms = (_share(bool(run.found) for run in part) for part in (calm, full))
        body.append(["with targets" if has_targets else "without", *map(_share, scores), *alarms])
    headers = ["diagnosed", "first finding", "instance", "tenant", "onset within 3 s"]
    print(markdown_table([*headers, "healthy, with a finding", "the same, where bursts filled every slot"], body))


def _diagnose(case: str, seed: int) -> list[Run]:
    with tempfile.TemporaryDirectory() as folder:
        truth = generator().generate(case, seed, path := Path(folder) / "spans.jsonl")
        with tracekit.open(path) as trace:
            filled = bool(len(trace.sql("FROM steps WHERE wait_reason = 'max_seqs' LIMIT 1")))
            diagnoses = [trace.diagnose(test_advice=False, **given) for given in ({}, targets_of(truth["args"]))]  # type: ignore[arg-type]
    runs = [
        Run(case, seed, bool(number), [one.cause for one in diagnosis.findings], *_scores(diagnosis, truth), filled)
        for number, diagnosis in enumerate(diagnoses)
    ]
    for run in runs:
        if False in (run.cause, run.instance, run.tenant, run.onset) or (run.found and run.cause is None):
            typer.echo(run, err=True)
    return runs


def _scores(
    diagnosis: tracekit.Diagnosis, truth: dict[str, Any]
) -> tuple[bool | None, bool | None, bool | None, bool | None]:
    first = next(iter(diagnosis.findings), None)
    is_right = (
        bool(diagnosis.problems) if truth["causes"] == ["problems"] else bool(first and first.cause in truth["causes"])
    )
    tenants = [group.value for group in first.culprit_groups if group.attribute == "user.id"] if first else []
    return (
        is_right if truth["causes"] else None,
        truth["instance"] and bool(first and first.instances[0] == truth["instance"]),
        truth["user"] and tenants == [truth["user"]],
        truth["window_ns"] and bool(first and abs(first.start_ns - truth["window_ns"][0]) <= _ONSET_TOLERANCE_NS),
    )


def _share(scores: Iterable[bool | None]) -> str:
    known = [score for score in scores if score is not None]
    return f"{sum(known)} of {len(known)}"


if __name__ == "__main__":
    typer.run(main)
