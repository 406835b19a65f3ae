"""Stage 2: tokens a second beside `generate` and vLLM, each step beside its floor, and the cost of tracing."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import instrumented_engine as ie
from benchmarks import contenders, step_floors, tracing_cost
from benchmarks.engine_speed import Contender, random_prompts
from benchmarks.gpu.report import Report
from benchmarks.gpu.rig import (
    DEVICE,
    IS_REHEARSAL,
    describe_rig,
    load_and_list_fast_paths,
    log_whole_errors,
    model_config,
)
from benchmarks.reporting import markdown_table
from benchmarks.step_floors import StepLoad
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.model.loading import Model
from instrumented_engine.model.memory import release_cached

Load = tuple[int, int]
"""Prompts, and the tokens in each."""
Rates = dict[Load, float]

_ROUNDS = 1 if IS_REHEARSAL else 3
_MOST_SEQS, _TOKEN_BUDGET = (4, 32) if IS_REHEARSAL else (256, 2048)
_LOADS: list[Load] = [(2, 16)] if IS_REHEARSAL else [(1, 512), (32, 256), (256, 256)]
_STEPS = [StepLoad(2, 16, 0), StepLoad(0, 0, 24), StepLoad(2, 16, 6)]
if not IS_REHEARSAL:
    _STEPS = [
        *(StepLoad(decodes, context, 0) for decodes, context in ((1, 512), (1, 16_384), (32, 1024), (256, 512))),
        *(StepLoad(0, 0, prompt) for prompt in (512, 2048)),
        *(StepLoad(32, 1024, prompt) for prompt in (32, 224, 992)),
    ]


def main(path: Path) -> bool:
    report = Report(path, "Stage 2: speed")
    report.add(describe_rig())
    log_whole_errors()
    rates = _measure_in_this_process(report)
    with report.part("vLLM"):
        if python := os.environ.get("VLLM_PYTHON"):
            release_cached(DEVICE)
            _show_rates(report, rates | {"vLLM": _vllm_rates(python)})
        else:
            report.add("Not run: `VLLM_PYTHON` is not set.")
    return not report.has_failed


def _measure_in_this_process(report: Report) -> dict[str, Rates]:
    rates: dict[str, Rates] = {}
    twins = load_and_list_fast_paths(report)
    if twins is None:
        return rates
    with report.part("Tokens a second"):
        rates["tracekit, tracing on"] = _our_rates(twins.ours)
        try:
            rates["`generate`"] = _rates(partial(_seconds, contenders.generating_with(twins.stock)))
        finally:
            _show_rates(report, rates)
    with report.part("Each step beside its floor"):
        report.add(step_floors.measure(twins.ours, _STEPS, repeats=3 if IS_REHEARSAL else 20))
    with report.part("The cost of tracing"):
        limits = twins.ours.limits(ie.EngineConfig(max_seqs=_MOST_SEQS, num_blocks=16 * _MOST_SEQS))
        num_steps, rounds = (4, 2) if IS_REHEARSAL else (200, 6)
        with closing(ModelExecutor(twins.ours, limits)) as executor:
            row = tracing_cost.compare(f"{_MOST_SEQS} sequences", limits, executor, num_steps, rounds, "full")
        report.add(tracing_cost.as_table([row]))
    return rates


def _our_rates(model: Model) -> Rates:
    config = ie.EngineConfig(max_seqs=_MOST_SEQS, token_budget=_TOKEN_BUDGET, num_blocks=24 * _MOST_SEQS)
    with (
        tempfile.TemporaryDirectory() as folder,
        ie.Engine(model, config, trace=ie.TraceConfig(Path(folder) / "speed.jsonl")) as engine,
    ):
        return _rates(partial(_seconds, contenders.generating_on(engine)))


def _vllm_rates(python: str) -> Rates:
    """It makes random weights of its own, and has the card to itself."""
    options = {"load_format": "dummy", "max_num_seqs": _MOST_SEQS, "max_num_batched_tokens": max(_TOKEN_BUDGET, 1024)}
    options |= {} if IS_REHEARSAL else {"gpu_memory_utilization": 0.6}
    with tempfile.TemporaryDirectory() as folder:
        model_config(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
        with closing(Contender("vLLM compiled", python, folder, "bfloat16", options, pauses=False)) as vllm:
            return _rates(vllm.seconds)


def _rates(seconds: Callable[[list[list[int]]], float]) -> Rates:
    """The median round, after one to warm up. Each has new prompts, so that no prefix cache helps."""
    vocab_size, rates = model_config().vocab_size, {}
    for load in _LOADS:
        timings = [seconds(random_prompts(*load, vocab_size, seed=turn + 10 * load[0])) for turn in range(_ROUNDS + 1)]
        rates[load] = load[0] * contenders.OUTPUT_TOKENS / statistics.median(timings[1:])
    return rates


def _seconds(generate: contenders.Generate, prompts: list[list[int]]) -> float:
    start_s = time.perf_counter()
    assert {len(output) for output in generate(prompts)} == {contenders.OUTPUT_TOKENS}
    return time.perf_counter() - start_s


def _show_rates(report: Report, rates: dict[str, Rates]) -> None:
    ours = next(iter(rates.values()))
    body = [
        [name, *(cell for load in _LOADS for cell in (f"{own[load]:,.1f}", f"{ours[load] / own[load]:.2f}"))]
        for name, own in rates.items()
    ]
    headers = [text for count, tokens in _LOADS for text in (f"{count} of {tokens}: tokens/s", "ours / this")]
    report.add(markdown_table([f"{contenders.OUTPUT_TOKENS} tokens out", *headers], body))


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1])))
