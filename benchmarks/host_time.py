"""Prints the host's time to prepare a decode step of 256 sequences of a given length. It may run on an earlier commit.

That is all that the executor does before it replays a graph. No model runs.
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import instrumented_engine as ie
from instrumented_engine.model import graphs
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.scheduling.limits import Limits
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence

SEQS = 256
_STEPS = 200
# Llama 3.1 8B's heads, which decide how attention is divided. Nothing else of a model bears on this.
_MODEL = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 2, "hidden_size": 64, "num_hidden_layers": 1}


class _Ready(Exception):
    pass


def median_ns(context_tokens: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("llama", max_position_embeddings=2 * context_tokens, vocab_size=8, **_MODEL)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        model = ie.load_model(folder, device="cpu", dtype="bfloat16", fast_paths=False)
    tokens = SEQS * (context_tokens + 3 * _STEPS)
    limits = model.limits(ie.EngineConfig(max_seqs=SEQS, token_budget=tokens, num_blocks=tokens // 16))
    executor: Any = ModelExecutor(model, limits)
    _give_graphs(executor, limits)
    scheduler = Scheduler(limits)
    for key in range(SEQS):  # Staggered, so that every step starts some blocks.
        scheduler.add(Sequence(key, [key] * (context_tokens + key % 16), ie.SamplingParams(max_tokens=3 * _STEPS)))
    scheduler.update(scheduler.schedule(), [0] * SEQS)
    ready_ns = []

    def stop() -> None:
        ready_ns.append(time.perf_counter_ns())
        raise _Ready

    def step_ns(reorders: bool) -> int:
        if reorders:
            scheduler.running.append(scheduler.running.pop(0))
        plan, start_ns = scheduler.schedule(), time.perf_counter_ns()
        with suppress(_Ready):
            executor(plan)
        scheduler.update(plan, [0] * SEQS)
        return ready_ns.pop() - start_ns

    executor._timer.start = stop
    cases = {"same members": False, "members change": True}
    return {name: statistics.median(step_ns(reorders) for _ in range(_STEPS)) for name, reorders in cases.items()}


@torch.inference_mode()
def _give_graphs(executor: Any, limits: Limits) -> None:
    """As on an H100, but they hold no work."""
    nothing: tuple[Any, Any] = lambda _: torch.empty(SEQS, 1), lambda work: work
    if not hasattr(graphs, "StepGraphs"):  # The release's.
        vars(graphs)["_SIZES"]["cpu"] = (SEQS,)
        executor._graphs = vars(graphs)["DecodeGraphs"](*nothing, limits, limits.num_blocks, torch.device("cpu"))
        return
    from instrumented_engine.attention.batch import Shape
    from instrumented_engine.attention.triton_attention import TritonAttention

    TritonAttention.multiprocessors_without_gpu = 132
    executor._encoder.backend = TritonAttention
    executor._graphs = [graphs.StepGraphs(nothing[0], executor._encoder, nothing[1], [Shape(SEQS, SEQS, SEQS, 0)])]


if __name__ == "__main__":
    print(json.dumps(median_ns(int(sys.argv[1]))))
