"""Prints the host's time to prepare a decode step of 256 sequences of 8k tokens. It may run on an earlier commit.

That is all that the executor does before it can launch anything. No model runs.
"""

import statistics
import tempfile
import time
from contextlib import suppress
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

import instrumented_engine as ie
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence

SEQS, CONTEXT_TOKENS = 256, 8192
_STEPS = 320
# Llama 3.1 8B's heads, which decide how attention is divided. Nothing else of a model bears on this.
_MODEL = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 2, "hidden_size": 64, "num_hidden_layers": 1}


class _Ready(Exception):
    pass


def median_ns() -> float:
    with tempfile.TemporaryDirectory() as folder:
        config = AutoConfig.for_model("llama", max_position_embeddings=2 * CONTEXT_TOKENS, vocab_size=8, **_MODEL)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        model = ie.load_model(folder, device="cpu", dtype="bfloat16", fast_paths=False)
    tokens = SEQS * (CONTEXT_TOKENS + 2 * _STEPS)
    limits = model.limits(ie.EngineConfig(max_seqs=SEQS, token_budget=tokens, num_blocks=tokens // 16))
    executor: Any = ModelExecutor(model, limits)
    _lay_out_as_for_an_h100(executor)
    scheduler, times_ns = Scheduler(limits), []
    for key in range(SEQS):  # Staggered, so that every step starts some blocks.
        scheduler.add(Sequence(key, [key] * (CONTEXT_TOKENS + key % 16), ie.SamplingParams(max_tokens=_STEPS + 2)))
    scheduler.update(scheduler.schedule(), [0] * SEQS)

    def stop() -> None:
        times_ns.append(time.perf_counter_ns() - start_ns)
        raise _Ready

    executor._timer.start = stop
    for _ in range(_STEPS):
        plan = scheduler.schedule()
        start_ns = time.perf_counter_ns()
        with suppress(_Ready):
            executor(plan)
        scheduler.update(plan, [0] * SEQS)
    return statistics.median(times_ns)


def _lay_out_as_for_an_h100(executor: Any) -> None:
    if hasattr(executor, "_encoder"):  # Before it had one, every backend was told the same.
        from instrumented_engine.attention.triton_attention import TritonAttention

        TritonAttention.multiprocessors_without_gpu = 132
        executor._encoder.backend = TritonAttention


if __name__ == "__main__":
    print(median_ns())
