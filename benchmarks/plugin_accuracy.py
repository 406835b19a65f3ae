"""The plug-in under speculation, pipelines and connectors, against a simulation's truth. For docs/vllm-plugin.md."""

import argparse
import random
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import tracekit
from benchmarks.simulated_vllm import MS, SimulatedVllm, chat
from benchmarks.stand_in_vllm import Request

_numbers = count()
_SPECULATION: dict[str, dict[str, Any]] = {
    "draft model": {"drafts": 4},
    "draft model, asynchronous": {"drafts": 4, "is_async": True},
    "n-grams": {"drafts": 4, "draft_chance": 0.4, "acceptance": 0.5},
}
_PIPELINES = {
    "2 stages": (0.5,) * 2,
    "4 stages": (0.25,) * 4,
    "4 stages, the last 1.4 times as long": (5 / 22,) * 3 + (7 / 22,),
}
_FIGURES = (("ttft_ms", "p50"), ("tpot_ms", "p50"), ("e2e_ms", "p50"), ("e2e_ms", "p99"))


def with_long_prompts(requests: list[Request], every: int = 15, tokens: int = 8000) -> list[Request]:
    for number, request in enumerate(requests[every // 2 :: every]):
        request.prompt_token_ids = random.Random(number).choices(range(50_000), k=tokens)
    return requests


def fetched(requests: list[Request], fetch_ms: int) -> list[Request]:
    """As on the decode side of separate pools."""
    for request in requests:
        request.remote_tokens, request.fetch_ns = request.num_prompt_tokens, fetch_ms * MS
    return requests


def _open(simulation: SimulatedVllm, folder: Path) -> tracekit.Trace:
    return tracekit.open(simulation.write(folder / f"{next(_numbers)}.jsonl"))


def _causes(trace: tracekit.Trace) -> str:
    return ", ".join(finding.cause for finding in trace.diagnose().findings) or "none"


def _errors(trace: tracekit.Trace, rerun: tracekit.Trace, **settings: Any) -> str:
    try:
        predicted, real = trace.whatif(**settings).metrics, rerun.diagnose().metrics
    except tracekit.TracekitError as refusal:
        return str(refusal)
    return ", ".join(f"{predicted[name][p] / real[name][p] - 1:+.0%}" for name, p in _FIGURES)


def _speculation(folder: Path, seed: int) -> None:
    print("\n| Speculation | ITL p50 | Burst gap p50 | Unchanged | `max_seqs` 8 to 16 |\n" + "| --- " * 5 + "|")
    for name, settings in _SPECULATION.items():
        per_s = 12 if "draft_chance" not in settings else 7
        runs = (SimulatedVllm(max_seqs=slots, seed=seed, **settings).run(chat(200, per_s, seed)) for slots in (8, 16))
        trace, rerun = (_open(run, folder) for run in runs)
        metrics = trace.diagnose().metrics
        gaps = " | ".join(f"{metrics[m]['p50']:.1f} ms" if m in metrics else "-" for m in ("itl_ms", "burst_gap_ms"))
        print(f"| {name} | {gaps} | {_errors(trace, trace)} | {_errors(trace, rerun, max_seqs=16)} |")


def _pipelines(folder: Path, seed: int) -> None:
    print("\n| Pipeline | Load | Interference: true | Booked | Findings |\n" + "| --- " * 5 + "|")
    for name, shares in {"None": (1,), **_PIPELINES}.items():
        for load, budget in (("chat", 2048), ("long prompts", 8192), ("long prompts in chunks", 2048)):
            requests = chat(150, 6, seed) if load == "chat" else with_long_prompts(chat(150, 6, seed))
            run = SimulatedVllm(stage_shares=shares, token_budget=budget, seed=seed).run(requests)
            trace = _open(run, folder)
            times = trace.requests().interference_ns.sum() / run.interference_ns
            print(f"| {name} | {load} | {run.interference_ns / 1e9:.1f} s | {times:.2f} times | {_causes(trace)} |")


def _connector(folder: Path, seed: int) -> None:
    print("\n| Fetch | Cache hits | Unchanged | Findings |\n" + "| --- " * 4 + "|")
    for per_s, fetch_ms in ((6, 300), (0.3, 300)):
        trace = _open(SimulatedVllm(seed=seed).run(fetched(chat(100, per_s, seed, prompt=2000), fetch_ms)), folder)
        hits = trace.requests().cached_tokens.sum() / trace.requests().input_tokens.sum()
        print(f"| {fetch_ms} ms, {per_s} requests a second | {hits:.0%} | {_errors(trace, trace)} | {_causes(trace)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    seed = parser.parse_args().seed
    print("A replay's errors are in TTFT p50, TPOT p50, and end-to-end p50 and p99.")
    with tempfile.TemporaryDirectory() as folder:
        for table in (_speculation, _pipelines, _connector):
            table(Path(folder), seed)


if __name__ == "__main__":
    main()
