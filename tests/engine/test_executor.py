"""Graphs, compilation, timing and memory, on whichever device the tests were given."""

import dataclasses
import random
import warnings

import pytest
import torch

import instrumented_engine as ie
import tracekit
from instrumented_engine.model import executor as executors
from instrumented_engine.model import memory
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.model.graphs import graph_sizes
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from tests.support.tiny_models import save_tiny


def logits_by_step(model, monkeypatch, num_seqs, **params):
    """Requests end one after another, so every batch size occurs, on blocks that others have used."""
    limits = model.limits(ie.EngineConfig(block_size=4, num_blocks=20 * num_seqs, max_seqs=num_seqs))
    executor, scheduler, rng = ModelExecutor(model, limits), Scheduler(limits), random.Random(0)
    for key in range(num_seqs):
        prompt = rng.choices(range(128), k=rng.randint(1, 30))
        scheduler.add(Sequence(key, prompt, ie.SamplingParams(max_tokens=key + 2, **params)))
    seen, sample = [], executors.sample
    with monkeypatch.context() as patch:
        patch.setattr(executors, "sample", lambda logits, seqs: seen.append(logits.clone()) or sample(logits, seqs))
        while scheduler.running or scheduler.waiting:
            plan = scheduler.schedule()
            for seq in scheduler.update(plan, executor(plan).token_ids):
                if seq.finish_reason:
                    scheduler.remove(seq)
    return executor, seen


def assert_graphs_equal_eager(model, monkeypatch, num_seqs):
    replaying, replayed = logits_by_step(model, monkeypatch, num_seqs)
    eager, expected = logits_by_step(dataclasses.replace(model, can_replay=False), monkeypatch, num_seqs)
    assert (replaying.uses_graphs, eager.uses_graphs) == (True, False)
    assert {len(logits) for logits in replayed} - set(graph_sizes(replaying._limits, model.device)), "none was padded"
    torch.testing.assert_close(replayed, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3"])
def test_padded_graphs_give_the_eager_logits(load, tmp_path, monkeypatch, model_type):
    assert_graphs_equal_eager(load(save_tiny(tmp_path, model_type)), monkeypatch, num_seqs=19)


def test_the_triton_kernel_reads_a_graphs_buffers_not_the_step_that_was_captured(
    triton_backend, load, tmp_path, monkeypatch
):
    # On a CPU, a replay calls the model again with the very batch object that it was captured with.
    monkeypatch.setattr(executors, "cpu_capture", lambda work: work)
    monkeypatch.setattr("instrumented_engine.model.graphs._SIZES", dict.fromkeys(["cpu", "cuda"], (1, 4)))
    monkeypatch.setattr("instrumented_engine.attention.triton_kernel._MAX_SPLITS", 2)
    model = dataclasses.replace(load(save_tiny(tmp_path, "gemma2")), attention=triton_backend, can_replay=True)
    assert_graphs_equal_eager(model, monkeypatch, num_seqs=4)


def test_a_model_that_reads_its_own_values_runs_without_graphs(load, tmp_path, monkeypatch, caplog):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    executor, logits = logits_by_step(load(save_tiny(tmp_path, "llama", rope_parameters=rope)), monkeypatch, 2)
    assert (executor.uses_graphs, len(logits)) == (False, 3)
    assert "cannot be replayed" in caplog.text


def test_compiled_layers_give_the_eager_logits_and_a_late_compilation_is_a_pause(load, tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, "mistral")
    compiled = load(folder, compile=True)
    (_, actual), (_, expected) = (logits_by_step(model, monkeypatch, 5) for model in (compiled, load(folder)))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)

    with ie.Engine(compiled, ie.EngineConfig(num_blocks=99), trace=ie.TraceConfig(tmp_path / "t.jsonl")) as engine:
        engine.generate([[1] * length for length in (1, 2, 8, 32, 100)], ie.SamplingParams(max_tokens=4))
        forgot_ns = engine.now_ns()
        torch._dynamo.reset_code_caches()
        engine.submit([2, 3], ie.SamplingParams(max_tokens=1)).result()
    pauses = tracekit.open(tmp_path / "t.jsonl").sql("FROM pauses WHERE reason = 'compile'")
    assert len(pauses) > 0
    assert pauses.start_ns.min() > forgot_ns


def test_each_step_records_its_time_on_the_host_and_the_device(load, device, tmp_path):
    config, trace = ie.EngineConfig(num_blocks=99, token_budget=8), ie.TraceConfig(tmp_path / "t.jsonl")
    with ie.Engine(load("tiny-random"), config, trace=trace) as engine:
        engine.submit([1] * 20, ie.SamplingParams(max_tokens=5, temperature=1)).result()
    steps = tracekit.open(trace.path).sql("FROM steps")
    assert (steps[["schedule_ns", "device_ns", "sample_ns"]] > 0).all(axis=None)
    assert (steps.schedule_ns + steps.device_ns < steps.end_ns - steps.start_ns).all()
    assert list(steps.launch_ns.notna()) == [device != "cpu"] * 7


def test_a_step_waits_for_the_gpu_once(gpu, load):
    model = load("tiny-random", dtype="auto")
    limits = model.limits(ie.EngineConfig(num_blocks=99))
    executor, scheduler = ModelExecutor(model, limits), Scheduler(limits)
    assert (model.attention.name, executor.uses_graphs) == ("triton", True)
    for key in range(3):
        scheduler.add(Sequence(key, [1] * 20, ie.SamplingParams(temperature=key, top_p=0.9)))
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
        monkeypatch.setattr(executors, "packed_logits", fail)
        with pytest.raises(ie.EngineError, match=f"ran out of memory in a step: {advice}"):
            engine.submit("hello").result()
    with pytest.raises(ie.EngineError, match=f"while warming up: {advice}"):
        ie.Engine(tiny_model, config)
