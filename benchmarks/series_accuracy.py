"""Diagnoses every generated incident and healthy load from what vLLM's metrics, or its log, would have shown."""

import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import tracekit
from benchmarks.monitoring import Monitored, Served, Stepped
from benchmarks.reference import generator, require_shared
from benchmarks.reporting import markdown_table

_SEEDS = range(711, 714)
_VIEWS = {"a page every 2 s": 2, "a page every 15 s": 15, "two pages": None, "the log": 0}
_OUTCOMES = ("right", "symptom", "none", "wrong")
# Named without a false reason, these are true of the fault and lead on to it.
_SYMPTOMS = {"queueing": ("too few to tell", "Its peers had no queue"), "unknown": ("",)}


def main(
    seeds: Annotated[list[int] | None, typer.Option("--seed")] = None,
    cases: Annotated[list[str] | None, typer.Option("--case")] = None,
) -> None:
    require_shared()
    tallies = {view: Counter[str]() for view in _VIEWS}
    for case, seed in product(cases or generator().CASES, seeds or _SEEDS):
        causes = generator().CASES[case][2]["causes"]
        engines = _monitored(generator().simulate(case, seed, bad=True)[0])
        firsts = {view: _first_finding(engines, every_s) for view, every_s in _VIEWS.items()}
        for view, found in firsts.items():
            tallies[view][_outcome(found, causes)] += 1
        said = [found and f"{found.cause} ({_outcome(found, causes)})" for found in firsts.values()]
        typer.echo(f"{case} {seed}: {said}", err=True)
    body = [[view, *(str(tally[name]) for name in (*_OUTCOMES, "calm", "alarm"))] for view, tally in tallies.items()]
    print(
        markdown_table(
            [
                "from",
                "right cause",
                "only its symptom",
                "no finding",
                "another cause",
                "healthy: none",
                "healthy: a finding",
            ],
            body,
        )
    )


def _outcome(found: tracekit.Finding | None, causes: list[str]) -> str:
    if not causes or causes == ["problems"]:
        return "alarm" if found else "calm"
    if found is None:
        return "none"
    said = " ".join([found.summary, *(evidence.text for evidence in found.evidence)])
    is_symptom = any(words in said for words in _SYMPTOMS.get(found.cause, ()))
    return "right" if found.cause in causes else "symptom" if is_symptom else "wrong"


def _first_finding(engines: list[Monitored], every_s: float | None) -> tracekit.Finding | None:
    end_s = max(engine.steps[-1].end_s for engine in engines) + 1
    with tempfile.TemporaryDirectory() as name:
        for engine in engines:
            path = Path(name, engine.name)
            if every_s is None:
                path.mkdir()
                (path / "before").write_text(engine.page(0))
                (path / "after").write_text(engine.page(end_s))
            elif every_s:
                path.write_text(
                    "".join(engine.page(at_s, is_stamped=True) for at_s in np.arange(0, end_s + every_s, every_s))
                )
            else:
                path.write_text(engine.log(end_s))
        return next(iter(tracekit.open(name).diagnose().findings), None)


def _monitored(site: Any) -> list[Monitored]:
    def served(one: Any) -> Served:
        tokens_s, preemptions_s = [ns / 1e9 for ns in one.tokens], [each[0] / 1e9 for each in one.preemptions]
        return Served(one.queued / 1e9, (one.admitted or 0) / 1e9, tokens_s, one.prompt, one.cached, preemptions_s)

    def stepped(end_ns: int, step: dict[str, Any]) -> Stepped:
        deferred = step["num_waiting"] * (step["wait_reason"] not in ("none", "max_seqs", "token_budget", "kv_blocks"))
        return Stepped(
            end_ns / 1e9, len(step["requests"]), step["num_waiting"], deferred, step["kv_blocks_used"] / site.num_blocks
        )

    return [
        Monitored(
            engine.name,
            generator().EPOCH / 1e9,
            [served(one) for one in site.requests if one.engine is engine],
            [stepped(end_ns, step) for _, end_ns, step in engine.steps],
            site.max_seqs,
            site.num_blocks * site.block_size,
        )
        for engine in site.engines
        if engine.steps
    ]


if __name__ == "__main__":
    typer.run(main)
