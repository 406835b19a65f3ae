"""Greedy output from the engine and from transformers' own `generate`, to be compared."""

import random
from typing import Any

import torch

import instrumented_engine as ie
from instrumented_engine.loop import EngineLoop
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.model.loading import Model
from instrumented_engine.records import Record, Step
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence

OUTPUT_TOKENS = 14
MECHANISMS = {"chunking", "hits", "preemption", "recompute"}

Prompts = list[list[int]]


def overlapping_prompts(vocab_size: int, scale: int = 1) -> Prompts:
    rng = random.Random(0)
    shared = rng.choices(range(vocab_size), k=13 * scale)
    return [shared + rng.choices(range(vocab_size), k=n) for n in (9 * scale, 1, 4)] + [[5], shared[: 12 * scale]]


def tight_pool(prompts: Prompts, block_size: int = 4) -> int:
    """Enough for the longest request and a little more, so that the others get preempted."""
    return (max(map(len, prompts)) + OUTPUT_TOKENS) // block_size + 3


def stock_outputs(stock: Any, prompts: Prompts) -> Prompts:
    stock.generation_config.eos_token_id = None
    outputs = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=stock.device)
        whole = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=OUTPUT_TOKENS, do_sample=False)
        outputs.append(whole[0, len(prompt) :].tolist())
    return outputs


def engine_outputs(model: Model, prompts: Prompts, **settings: Any) -> tuple[Prompts, set[str], list[Step]]:
    """On this thread, so that the schedule is the same every time. Also gives the mechanisms met, and the steps."""
    limits = model.limits(ie.EngineConfig(**{"block_size": 4, **settings}))
    records: list[Record] = []
    executor = ModelExecutor(model, limits)
    loop = EngineLoop(Scheduler(limits), executor, lambda: 0, records.append)
    params = ie.SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    seqs = [Sequence(key, prompt, params) for key, prompt in enumerate(prompts)]
    for seq in seqs:
        loop.scheduler.add(seq)
    while loop.has_work:
        for seq in loop.step():
            if seq.finish_reason:
                loop.retire(seq)
    executor.close()
    steps = [record for record in records if isinstance(record, Step)]
    met = {
        "chunking": any(0 in step.output_tokens for step in steps),
        "hits": any(seq.num_cached_tokens for seq in seqs),
        "preemption": any(step.preemptions for step in steps),
        "recompute": any("recompute" in step.kinds for step in steps),
    }
    return [seq.output for seq in seqs], {name for name, happened in met.items() if happened}, steps
