"""Whole steps, the host's work included, beside the least that the device's bandwidth or arithmetic allows."""

import itertools
import random
import statistics
from contextlib import closing
from typing import NamedTuple

import instrumented_engine as ie
from benchmarks.reporting import markdown_table
from instrumented_engine.clock import now_ns
from instrumented_engine.loop import EngineLoop
from instrumented_engine.model.device import Peaks, measure_peaks
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.model.loading import Model
from instrumented_engine.records import Record, Step
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence

_MOST_DECODE_RATIO, _LEAST_PREFILL_SHARE = 1.4, 0.55
_HEADERS = ["decodes", "their context", "prompt tokens", "replayed", "ms", "on the device", "floor"]
_HEADERS += ["ms / floor", "of peak FLOP/s", "aim"]


class StepLoad(NamedTuple):
    decodes: int
    context_tokens: int
    prompt_tokens: int


def measure(model: Model, loads: list[StepLoad], repeats: int) -> str:
    peaks = measure_peaks(model.device, model.dtype)
    budget = max(load.decodes + load.prompt_tokens for load in loads)
    # Streams that are ready first go on decoding while the others' prompts run.
    tokens = max(2 * load.decodes * (load.context_tokens + repeats + 16) + budget for load in loads)
    config = ie.EngineConfig(
        token_budget=budget, max_seqs=max(load.decodes for load in loads) + 1, num_blocks=tokens // 16
    )
    limits = model.limits(config)
    with closing(ModelExecutor(model, limits)) as executor:
        body = [_describe(model, peaks, load, _run(model, executor, limits, load, repeats)) for load in loads]
    ceilings = f"{peaks.flops / 1e12:.3g} TFLOP/s and {peaks.bytes_per_s / 1e9:,.0f} GB/s"
    return f"Medians of {repeats} steps, against measured peaks of {ceilings}.\n\n{markdown_table(_HEADERS, body)}"


def flop_and_bytes(model: Model, step: Step) -> tuple[float, float]:
    """The least that a step must compute and read. The embedding table is only looked up."""
    members = list(zip(step.context_tokens, step.new_tokens, strict=True))
    pairs = sum(new * (context + (new + 1) / 2) for context, new in members)
    products = model.num_layer_parameters * sum(step.new_tokens) + model.num_head_parameters * sum(step.output_tokens)
    attention_width = sum(layer.num_heads * layer.head_dim for layer in model.layers)
    weight_bytes = model.weight_bytes * (model.num_layer_parameters + model.num_head_parameters) / model.num_parameters
    return 2 * products + 4 * attention_width * pairs, weight_bytes + model.kv_bytes_per_token * sum(map(sum, members))


def _run(model: Model, executor: ModelExecutor, limits: Limits, load: StepLoad, repeats: int) -> list[Step]:
    records: list[Record] = []
    loop, keys, rng = (
        EngineLoop(Scheduler(limits), executor, now_ns, records.append),
        itertools.count(),
        random.Random(0),
    )

    def add(prompt_tokens: int, max_tokens: int) -> None:
        prompt = rng.choices(range(model.vocab_size), k=prompt_tokens)
        loop.scheduler.add(Sequence(next(keys), prompt, ie.SamplingParams(max_tokens=max_tokens)))

    for _ in range(load.decodes):
        add(load.context_tokens, load.context_tokens + repeats)
    while loop.scheduler.waiting or any(seq.kind != "decode" for seq in loop.scheduler.running):
        loop.step()
    records.clear()
    for _ in range(repeats):
        if load.prompt_tokens:
            add(load.prompt_tokens, 1)
        for seq in loop.step():
            if seq.finish_reason:
                loop.retire(seq)
    steps = [record for record in records if isinstance(record, Step)]
    assert {sum(step.new_tokens) for step in steps} == {load.decodes + load.prompt_tokens}
    return steps


def _describe(model: Model, peaks: Peaks, load: StepLoad, steps: list[Step]) -> list[object]:
    middle = steps[len(steps) // 2]
    step_s = statistics.median(step.end_ns - step.start_ns for step in steps) / 1e9
    device_s = statistics.median(step.times.device_ns or 0 for step in steps) / 1e9
    flop, num_bytes = flop_and_bytes(model, middle)
    floor_s = max(flop / peaks.flops, num_bytes / peaks.bytes_per_s)
    ratio, share = step_s / floor_s, flop / step_s / peaks.flops
    aim = ""
    if not load.prompt_tokens:
        aim = f"{_MOST_DECODE_RATIO} times the floor: {'met' if ratio <= _MOST_DECODE_RATIO else 'missed'}"
    elif not load.decodes:
        aim = f"{_LEAST_PREFILL_SHARE:.0%} of peak: {'met' if share >= _LEAST_PREFILL_SHARE else 'missed'}"
    context = round(statistics.mean(middle.context_tokens[: load.decodes] or [0]))
    times = (f"{1e3 * seconds:.2f}" for seconds in (step_s, device_s, floor_s))
    replayed = "yes" if all(step.times.replayed for step in steps) else "no"
    return [load.decodes, context, load.prompt_tokens, replayed, *times, f"{ratio:.2f}", f"{share:.0%}", aim]
