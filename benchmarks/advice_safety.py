"""Follows the advice on every generated incident, by rerunning its traffic, beside the best of a fixed grid."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import Annotated, Any, NamedTuple

import typer

import tracekit
from benchmarks.reference import generator, require_shared, targets_of
from benchmarks.reporting import OUT, markdown_table

_HARM, _WORTH_HAVING = 0.02, 0.10


class Result(NamedTuple):
    case: str
    seed: int
    before: float
    best_of_grid: float
    followed: dict[bool, tuple[dict[str, Any], float]]
    """By whether the diagnosis had the targets: its settings, and the share of requests within target under them."""


def main(
    seeds: Annotated[list[int], typer.Option("--seed")] = [21, 22],  # noqa: B006
    cases: Annotated[list[str] | None, typer.Option("--case")] = None,
) -> None:
    require_shared()
    os.environ |= {"TRACEKIT_PROGRESS": "0", "TRACEKIT_MEMORY_GB": "0.44"}
    runs = list(product(cases or generator().CASES, seeds))
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(_follow, *zip(*runs, strict=True)))
    body = []
    for has_targets in (True, False):
        gains = [(one.followed[has_targets][1] - one.before, one.best_of_grid - one.before) for one in results]
        worth = [ours >= best / 2 for ours, best in gains if best >= _WORTH_HAVING]
        body.append([
            "with targets" if has_targets else "without",
            len(results),
            sum(bool(one.followed[has_targets][0]) for one in results),
            sum(ours < -_HARM for ours, _ in gains),
            f"{100 * min(ours for ours, _ in gains):+.1f}",
            f"{sum(worth)} of {len(worth)}",
        ])  # fmt: skip
    headers = [
        "diagnosed",
        "runs",
        "given settings",
        "lose over 2 points",
        "worst",
        "half the grid's gain of 10 or more",
    ]
    print(markdown_table(headers, body))


def _follow(case: str, seed: int) -> Result:
    truth, path = _incident(case, seed), OUT / "incidents" / f"{case}-{seed}.duckdb"
    followed = {}
    with tracekit.open(path) as trace:
        for has_targets in (True, False):
            findings = trace.diagnose(**targets_of(truth["args"]) if has_targets else {}).findings  # type: ignore[arg-type]
            settings = {name: one for finding in findings for name, one in (finding.settings or {}).items()}
            followed[has_targets] = (
                settings,
                _within(case, seed, truth, settings) if settings else truth["within_target"],
            )
    result = Result(case, seed, truth["within_target"], truth["best_of_grid"], followed)
    typer.echo(result, err=True)
    return result


def _incident(case: str, seed: int) -> dict[str, Any]:
    """Kept for next time, since it owes nothing to the analysis."""
    stem = OUT / "incidents" / f"{case}-{seed}"
    if not (kept := stem.with_suffix(".json")).exists():
        stem.parent.mkdir(parents=True, exist_ok=True)
        truth = generator().generate(case, seed, spans := stem.with_suffix(".jsonl"))
        tracekit.ingest(spans, db=stem.with_suffix(".duckdb"))
        spans.unlink()
        could_gain = truth["within_target"] <= 1 - _WORTH_HAVING
        shares = [_within(case, seed, truth, one) for one in _grid(truth["settings"]) if could_gain]
        kept.write_text(json.dumps(truth | {"best_of_grid": max([truth["within_target"], *shares])}))
    found: dict[str, Any] = json.loads(kept.read_text())
    return found


def _grid(now: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        *({"token_budget": budget, "chunked_prefill": True} for budget in (256, 512, 2048, 8192)),
        *({"max_seqs": slots} for slots in (32, 64, 256)),
        *({"num_blocks": times * now["num_blocks"]} for times in (2, 4)),
        {"block_size": 16},
    ]


def _within(case: str, seed: int, truth: dict[str, Any], settings: dict[str, Any]) -> float:
    if settings.items() <= truth["settings"].items():
        return float(truth["within_target"])
    site, _ = generator().simulate(case, seed, True, settings)
    return within_target(generator().latencies_ms(site), targets_of(truth["args"]))


def within_target(seen_ms: dict[str, list[float]], targets: dict[str, float]) -> float:
    checks = ([one <= target_ms for one in seen_ms[name.split("_")[1]]] for name, target_ms in targets.items())
    return sum(met := list(map(all, zip(*checks, strict=True)))) / len(met)


if __name__ == "__main__":
    typer.run(main)
