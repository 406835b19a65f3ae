"""Greedy output equals transformers' own `generate`, token for token, however it was scheduled."""

import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

import instrumented_engine as ie
from benchmarks import same_tokens
from benchmarks.same_tokens import MECHANISMS, engine_outputs, overlapping_prompts, tight_pool
from tests.support.tiny_models import ARCHITECTURES, save_tiny

POLICIES = ("decode_first", "prefill_first", "static")


def stock_outputs(name, prompts):
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return same_tokens.stock_outputs(stock, prompts)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def tiny_case(request, tmp_path_factory, load):
    folder = save_tiny(tmp_path_factory.mktemp(request.param), request.param)
    prompts = overlapping_prompts(128)
    expected = stock_outputs(folder, prompts)
    assert len({token for output in expected for token in output}) > 10, "too dull a model to prove anything"
    return load(folder), prompts, expected


@pytest.mark.parametrize("policy", POLICIES)
def test_tiny_models_with_every_mechanism_at_once(tiny_case, policy):
    model, prompts, expected = tiny_case
    outputs, met, _ = engine_outputs(model, prompts, policy=policy, token_budget=7, num_blocks=tight_pool(prompts))
    assert met == MECHANISMS
    assert outputs == expected


def test_tiny_models_with_none(tiny_case):
    model, prompts, expected = tiny_case
    outputs, met, _ = engine_outputs(model, prompts, chunked_prefill=False, prefix_caching=False, num_blocks=100)
    assert met == set()
    assert outputs == expected


def test_tiny_models_with_no_fast_path(tiny_case, load):
    model, prompts, expected = tiny_case
    plain = load(model.name, fast_paths=False)
    assert (plain.attention.name, plain.graphs, plain.fast_paths.in_use) == ("sdpa", None, [])
    assert engine_outputs(plain, prompts, token_budget=7, num_blocks=tight_pool(prompts))[0] == expected


@pytest.mark.parametrize("tiny_case", ["gemma2"], indirect=True)
@pytest.mark.dynamo
def test_tiny_models_on_the_whole_path_of_a_gpu(tiny_case, load_as_for_cuda, triton_backend):
    model, prompts, expected = tiny_case
    model = dataclasses.replace(load_as_for_cuda(model.name), attention=triton_backend)
    outputs, met, steps = engine_outputs(model, prompts, token_budget=7, num_blocks=tight_pool(prompts))
    assert met == MECHANISMS
    assert all(step.times.replayed for step in steps)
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
    outputs, met, _ = engine_outputs(default_model, prompts, **settings)
    assert met == MECHANISMS
    assert outputs == expected


def test_the_default_model_chats_and_stops_by_itself(default_model):
    with ie.Engine(default_model, ie.EngineConfig(num_blocks=32)) as engine:
        answer = engine.submit([{"role": "user", "content": "What is the capital of France?"}]).result()
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
