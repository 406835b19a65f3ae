"""Graphs, timing and memory, on whichever device the tests were given."""

import dataclasses
import gc
import random
import warnings
import weakref
from contextlib import suppress

import pytest
import torch

import instrumented_engine as ie
from instrumented_engine.attention.batch import Members, Segment
from instrumented_engine.attention.kv_cache import KVCache
from instrumented_engine.model import executor as executors
from instrumented_engine.model import memory
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from tests.support.tiny_models import save_tiny
from tests.support.traces import query


def logits_by_step(model, monkeypatch, num_seqs, **settings):
    """Requests end one after another, so every batch size occurs, on blocks that others have used."""
    limits = model.limits(ie.EngineConfig(block_size=4, num_blocks=20 * num_seqs, max_seqs=num_seqs, **settings))
    executor, scheduler, rng = ModelExecutor(model, limits), Scheduler(limits), random.Random(0)
    for key in range(num_seqs):
        prompt = rng.choices(range(128), k=rng.randint(1, 30))
        scheduler.add(Sequence(key, prompt, ie.SamplingParams(max_tokens=key + 2)))
    replayed, seen, sample = {}, [], executors.sample
    with monkeypatch.context() as patch:
        patch.setattr(executors, "sample", lambda logits, seqs: seen.append(logits.clone()) or sample(logits, seqs))
        while scheduler.running or scheduler.waiting:
            plan = scheduler.schedule()
            token_ids, times = executor(plan)
            replayed[tuple(plan.new_tokens)] = times.replayed
            for seq in scheduler.update(plan, token_ids):
                if seq.finish_reason:
                    scheduler.remove(seq)
    return replayed, seen


def assert_graphs_equal_eager(model, monkeypatch, num_seqs, **settings):
    """Returns whether each batch, as its members' new tokens, was replayed."""
    replayed, actual = logits_by_step(model, monkeypatch, num_seqs, **settings)
    never, expected = logits_by_step(dataclasses.replace(model, graphs=None), monkeypatch, num_seqs, **settings)
    assert not any(never.values())
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    return replayed


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3"])
def test_padded_graphs_give_the_eager_logits(load, tmp_path, monkeypatch, model_type):
    replayed = assert_graphs_equal_eager(load(save_tiny(tmp_path, model_type)), monkeypatch, num_seqs=19)
    assert replayed[(1,) * 9], "nine decodes are padded on any device"


def test_steps_with_a_prompt_chunk_are_replayed_too(load_as_for_cuda, tmp_path, monkeypatch):
    model = load_as_for_cuda(save_tiny(tmp_path, "gemma2"))
    replayed = assert_graphs_equal_eager(model, monkeypatch, num_seqs=5, token_budget=20)
    assert all(replayed.values())
    assert any(1 in batch and max(batch) > 1 and sum(batch) < 20 for batch in replayed), "no mixed step was padded"


def test_a_step_that_no_graph_holds_runs_without_one(load_as_for_cuda, tmp_path):
    model = load_as_for_cuda(save_tiny(tmp_path, "llama"))
    model = dataclasses.replace(model, graphs=model.graphs._replace(decode_tokens=(1,), prompt_tokens=(80,)))
    executor = ModelExecutor(model, model.limits(ie.EngineConfig(num_blocks=99)))

    def is_replayed(*lengths):
        return executor.load(Members.of(*(Segment(0, [0] * length, [0] * 6) for length in lengths)))[1]

    assert is_replayed(80)
    assert not is_replayed(81)
    assert is_replayed(*[2] * 32)
    assert not is_replayed(*[2] * 33)


@pytest.mark.parametrize(
    "settings",
    [{"num_blocks": 1, "block_size": 1}, {"num_blocks": 2, "block_size": 2}, {"token_budget": 1}, {"max_seqs": 1}],
    ids=str,
)
def test_the_smallest_settings_keep_every_fast_path(load_as_for_cuda, tmp_path, settings):
    model = load_as_for_cuda(save_tiny(tmp_path, "llama"))
    assert ModelExecutor(model, model.limits(ie.EngineConfig(**settings))).fast_paths.fallbacks == {}


def test_each_step_records_its_times_and_whether_it_was_replayed(load, device, tmp_path):
    config, trace = ie.EngineConfig(num_blocks=99, token_budget=8), ie.TraceConfig(tmp_path / "t.jsonl")
    with ie.Engine(load("tiny-random"), config, trace=trace) as engine:
        engine.submit([1] * 20, ie.SamplingParams(max_tokens=5, temperature=1)).result()
    steps = query(trace.path, "FROM steps ORDER BY step_id")
    for step in steps:
        assert min(step["schedule_ns"], step["device_ns"], step["sample_ns"]) > 0
        assert step["schedule_ns"] + step["device_ns"] < step["end_ns"] - step["start_ns"]
        assert (step["launch_ns"] is None) == (device == "cpu")
    assert [step["is_replayed"] for step in steps] == [device != "cpu"] * 3 + [True] * 4


@pytest.mark.parametrize("ending", ["close", "failed step", "failed start"])
def test_the_pool_is_freed_at_once_though_the_engine_or_its_error_is_kept(tiny_model, monkeypatch, tmp_path, ending):
    def watched_cache(*arguments):
        cache = KVCache(*arguments)
        pools.append(weakref.ref(cache.keys[0]))
        return cache

    pools, config = [], ie.EngineConfig(num_blocks=99)
    monkeypatch.setattr(executors, "KVCache", watched_cache)
    gc.disable()
    try:
        if ending == "failed start":
            (tmp_path / "taken.jsonl").mkdir()
            with pytest.raises(ie.EngineError) as kept:
                ie.Engine(tiny_model, config, trace=ie.TraceConfig(tmp_path / "taken.jsonl"))
        else:
            with ie.Engine(tiny_model, config) as kept, suppress(ie.EngineError):
                if ending == "failed step":
                    monkeypatch.setattr(executors, "sample", None)
                assert pools[0]() is not None
                kept.submit("hello", ie.SamplingParams(max_tokens=3)).result()
        assert [pool() for pool in pools] == [None]
    finally:
        gc.enable()


@pytest.mark.whole_gpu
def test_a_second_engine_gets_as_large_a_pool_as_the_first(gpu, load):
    model, config = load("tiny-random", dtype="auto"), ie.EngineConfig(max_seqs=10_000)
    alone = model.limits(config).num_blocks
    with ie.Engine(model, config) as engine:
        engine.submit("hello").result()
    assert model.limits(config).num_blocks > 0.97 * alone


def test_a_step_waits_for_the_gpu_once(gpu, load):
    model = load("tiny-random", dtype="auto")
    limits = model.limits(ie.EngineConfig(num_blocks=99))
    executor, scheduler = ModelExecutor(model, limits), Scheduler(limits)
    assert (model.attention.name, executor.fast_paths.fallbacks) == ("triton", {})
    for key in range(3):
        scheduler.add(Sequence(key, [1] * 20, ie.SamplingParams(temperature=key, top_p=1 if key == 1 else 0.9)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(5):
                plan = scheduler.schedule()
                scheduler.update(plan, executor(plan).token_ids)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 5


@pytest.mark.whole_gpu
def test_the_default_pool_leaves_a_gpu_room_for_its_largest_step(gpu, load):
    with ie.Engine(load("tiny-random", dtype="auto"), ie.EngineConfig(max_seqs=4096, token_budget=8192)) as engine:
        params = ie.SamplingParams(max_tokens=3, temperature=1)
        assert len(engine.generate([[1] * 8000, *[[2, 3]] * 4000], params)) == 4001


def test_a_gpus_pool_is_its_free_memory_less_room_for_a_step(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1000)
    assert [memory.spare_kv_bytes(torch.device("cuda"), step) for step in (100, 10**6)] == [800, 400]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
def test_running_out_of_memory_names_the_settings_to_lower(tiny_model, monkeypatch, error):
    def fail(*_):
        raise error

    config = ie.EngineConfig(num_blocks=9, token_budget=77)
    advice = r"lower num_blocks \(now 9\).*token_budget \(now 77\)"
    with ie.Engine(tiny_model, config) as engine:
        monkeypatch.setattr(executors, "sample", fail)
        with pytest.raises(ie.EngineError, match=f"ran out of memory in a step: {advice}"):
            engine.submit("hello").result()
    with pytest.raises(ie.EngineError, match=f"while warming up: {advice}"):
        ie.Engine(tiny_model, config)
