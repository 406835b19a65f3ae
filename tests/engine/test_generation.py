"""Greedy output equals transformers' own `generate`, token for token, however it was scheduled."""

import dataclasses
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

import instrumented_engine as ie
from instrumented_engine.loop import EngineLoop
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from tests.support.tiny_models import ARCHITECTURES, save_tiny

OUTPUT_TOKENS = 14
POLICIES = ("decode_first", "prefill_first", "static")


def stock_outputs(name, prompts):
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    stock.generation_config.eos_token_id = None
    return [
        stock.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            max_new_tokens=OUTPUT_TOKENS,
            do_sample=False,
        )[0, len(prompt) :].tolist()
        for prompt in prompts
    ]


def engine_outputs(model, prompts, **settings):
    """On this thread, so that the schedule is the same every time. Also says which mechanisms were met."""
    limits = model.limits(ie.EngineConfig(block_size=4, **settings))
    records = []
    loop = EngineLoop(Scheduler(limits), ModelExecutor(model, limits), lambda: 0, records.append)
    params = ie.SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    seqs = [Sequence(key, prompt, params) for key, prompt in enumerate(prompts)]
    for seq in seqs:
        loop.scheduler.add(seq)
    steps = []
    while loop.has_work:
        advanced = loop.step()
        steps.append(records[-1])
        for seq in advanced:
            if seq.finish_reason:
                loop.retire(seq)
    met = {
        "chunking": any(0 in step.output_tokens for step in steps),
        "hits": any(seq.num_cached_tokens for seq in seqs),
        "preemption": any(step.preemptions for step in steps),
        "recompute": any("recompute" in step.kinds for step in steps),
    }
    return [seq.output for seq in seqs], {name for name, happened in met.items() if happened}


def tight_pool(prompts):
    """Enough for the longest request and a little more, so that the others get preempted."""
    return (max(map(len, prompts)) + OUTPUT_TOKENS) // 4 + 3


@pytest.fixture(scope="module", params=ARCHITECTURES)
def tiny_case(request, tmp_path_factory, load):
    folder = save_tiny(tmp_path_factory.mktemp(request.param), request.param)
    rng = random.Random(0)
    shared = rng.choices(range(128), k=13)
    prompts = [shared + rng.choices(range(128), k=length) for length in (9, 1, 4)] + [[5], shared[:12]]
    expected = stock_outputs(folder, prompts)
    assert len({token for output in expected for token in output}) > 10, "too dull a model to prove anything"
    return load(folder), prompts, expected


@pytest.mark.parametrize("policy", POLICIES)
def test_tiny_models_with_every_mechanism_at_once(tiny_case, policy):
    model, prompts, expected = tiny_case
    outputs, met = engine_outputs(model, prompts, policy=policy, token_budget=7, num_blocks=tight_pool(prompts))
    assert met == {"chunking", "hits", "preemption", "recompute"}
    assert outputs == expected


def test_tiny_models_with_none(tiny_case):
    model, prompts, expected = tiny_case
    outputs, met = engine_outputs(model, prompts, chunked_prefill=False, prefix_caching=False, num_blocks=100)
    assert met == set()
    assert outputs == expected


def test_tiny_models_with_no_fast_path(tiny_case, load):
    model, prompts, expected = tiny_case
    plain = load(model.name, fast_paths=False)
    assert (plain.attention.name, plain.can_replay) == ("sdpa", False)
    assert engine_outputs(plain, prompts, token_budget=7, num_blocks=tight_pool(prompts))[0] == expected


@pytest.mark.parametrize("tiny_case", ["llama", "gemma2"], indirect=True)
def test_tiny_models_through_the_triton_kernel(tiny_case, triton_backend, monkeypatch):
    monkeypatch.setattr("instrumented_engine.attention.triton_kernel._MAX_SPLITS", 2)  # The interpreter is slow.
    model, prompts, expected = tiny_case
    model = dataclasses.replace(model, attention=triton_backend, can_replay=False)
    outputs, met = engine_outputs(model, prompts, token_budget=7, num_blocks=tight_pool(prompts))
    assert met == {"chunking", "hits", "preemption", "recompute"}
    assert outputs == expected


@pytest.fixture(scope="module")
def default_case(default_model):
    opening = "The lighthouse keeper climbed the stairs every evening, and "
    texts = [f"{opening}from the top he could see", f"{opening}one night", "def fibonacci(n):"]
    prompts = [default_model.text.encode(text) for text in texts]
    return prompts, stock_outputs(default_model.name, prompts)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_default_model_with_every_mechanism_at_once(default_model, default_case, policy):
    prompts, expected = default_case
    settings = {"policy": policy, "token_budget": 7, "num_blocks": tight_pool(prompts)}
    outputs, met = engine_outputs(default_model, prompts, **settings)
    assert met == {"chunking", "hits", "preemption", "recompute"}
    assert outputs == expected


def test_the_default_model_chats_and_stops_by_itself(default_model):
    with ie.Engine(default_model, ie.EngineConfig(num_blocks=32)) as engine:
        answer = engine.submit([{"role": "user", "content": "What is the capital of France?"}]).result()
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
