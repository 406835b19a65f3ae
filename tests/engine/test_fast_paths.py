"""A GPU's fast paths: which models get them, and what happens when one fails. On a CPU they are rehearsed."""

import dataclasses
import json
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

import instrumented_engine as ie
import tracekit
from benchmarks.gpu import rehearsal
from instrumented_engine.attention.batch import Members, Segment, Tokens
from instrumented_engine.attention.cpu import CpuAttention
from instrumented_engine.errors import Unavailable
from instrumented_engine.model import capture, forward, merging, repeatable
from instrumented_engine.model.executor import ModelExecutor
from instrumented_engine.model.graphs import StepGraphs
from instrumented_engine.model.self_checks import blend
from tests.support.tiny_models import ARCHITECTURES, MIXTURES, save_tiny
from tests.support.traces import query

ALL = ["merged_projections", "compiled_layers", "attention_kernel", "decode_graphs", "prompt_graphs"]
SMALL = ie.EngineConfig(num_blocks=20, token_budget=8, max_seqs=2)


def paths_of(model):
    return ModelExecutor(model, model.limits(SMALL)).fast_paths


def serve(model, trace=None):
    with ie.Engine(model, SMALL, trace=trace) as engine:
        return [done.token_ids for done in engine.generate([[3] * 11, [1, 2]], ie.SamplingParams(max_tokens=3))]


@pytest.mark.parametrize("model_type", sorted(ARCHITECTURES.keys() - MIXTURES))
def test_every_dense_architecture_gets_every_fast_path(load_as_for_cuda, tmp_path, model_type):
    paths = paths_of(load_as_for_cuda(save_tiny(tmp_path, model_type), torch.bfloat16))
    assert (paths.in_use, paths.fallbacks) == (ALL, {})


@pytest.mark.parametrize("model_type", sorted(MIXTURES))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_mixture_gets_graphs_only_where_its_experts_are_one_kernel(
    load_as_for_cuda, tmp_path, monkeypatch, device, model_type, dtype
):
    capability = (9, 0) if device == "cpu" else torch.cuda.get_device_capability()
    monkeypatch.setattr(repeatable, "_capability", lambda _: capability)
    paths = paths_of(load_as_for_cuda(save_tiny(tmp_path, model_type), dtype))
    if dtype == torch.bfloat16 and capability[0] in (9, 10):
        assert paths.in_use == ALL
    else:
        assert paths.in_use == ALL[:3]
        assert "_grouped_mm" in paths.fallbacks["decode_graphs"]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_no_architecture_moves_a_value_between_host_and_device_in_a_step(tmp_path, monkeypatch, model_type):
    """On a CPU such a copy is no copy, so this runs on the meta device."""
    monkeypatch.setattr(repeatable, "_capability", lambda _: (9, 0))
    options = {"dtype": torch.bfloat16, "attn_implementation": forward.ATTENTION_NAME}
    network = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path, model_type), **options).to("meta")
    step = partial(forward.packed_logits, network, Tokens.prompt([1, 2, 3], network.device), blend)
    repeatable.require_repeatable(step)
    network.register_forward_hook(lambda *_: torch.ones(3).to("meta"))
    with pytest.raises(Unavailable):
        repeatable.require_repeatable(step)


def test_experts_are_not_one_kernel_before_hopper_or_in_fp16():
    cases = [((9, 0), torch.bfloat16), ((8, 9), torch.bfloat16), ((9, 0), torch.float16), (None, torch.bfloat16)]
    assert [repeatable.groups_on_device(*case) for case in cases] == [True, False, False, False]


@pytest.mark.parametrize(
    "peek",
    [
        lambda x: x.sum() > 0 and x,
        lambda x: torch.where(x > 0),
        lambda x: x[x > 0],
        lambda x: x.index_put((x > 0,), x),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: torch.dropout(x, 0.5, train=True),
        lambda x: x.to("meta"),
    ],
)
@torch.inference_mode()
def test_the_guard_refuses_what_a_replay_would_get_wrong(peek, device):
    with pytest.raises(Unavailable, match="the model calls aten"):
        repeatable.require_repeatable(partial(peek, torch.ones(3, device=device)))


def test_a_model_that_reads_its_own_values_runs_without_graphs(load, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    paths = paths_of(load(save_tiny(tmp_path, "llama", rope_parameters=rope)))
    assert list(paths.fallbacks) == ["decode_graphs"]


def test_projections_of_one_input_are_one_product_and_are_not_held_twice(load_as_for_cuda, tmp_path):
    layer = load_as_for_cuda(save_tiny(tmp_path, "qwen2")).network.model.layers[0]
    attention, mlp = layer.self_attn, layer.mlp
    for parts in ([attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]):
        assert len({part.weight.untyped_storage().data_ptr() for part in parts}) == 1
        inputs = torch.ones(1, 32, device=parts[0].weight.device)
        with torch.inference_mode():
            assert len({part(inputs).untyped_storage().data_ptr() for part in parts}) == 1


@pytest.mark.thorough
def test_compiled_code_still_runs_after_the_guard_and_a_late_compilation_is_a_pause(device, tmp_path):
    """Through Inductor itself, on any device."""
    folder, trace = save_tiny(tmp_path, "mistral"), ie.TraceConfig(tmp_path / "t.jsonl")
    expected = serve(ie.load_model(folder, device=device, dtype="float32", fast_paths=False))
    model = ie.load_model(folder, device=device, dtype="float32", compile=True)
    graphs = rehearsal.GRAPHS if device == "cpu" else model.graphs
    model = dataclasses.replace(model, graphs=graphs._replace(prompt_tokens=()))
    assert serve(model) == expected
    with ie.Engine(model, SMALL, trace=trace) as engine:
        with mock.patch.object(forward, "_current_step", wraps=forward._current_step) as current_step:
            engine.submit([1] * 7, ie.SamplingParams(max_tokens=1)).result()
        assert current_step.get.call_count == 2, "only a compiled layer asks which step it is in"
        forgot_ns = engine.now_ns()
        torch._dynamo.reset_code_caches()
        engine.submit([2, 3], ie.SamplingParams(max_tokens=1)).result()
    pauses = query(trace.path, "FROM pauses WHERE reason = 'compile'")
    assert min(pause["start_ns"] for pause in pauses) > forgot_ns


def raising(*_, **__):
    raise RuntimeError("planted\nand a second line")


def skewing(function):
    return lambda *args, **kwargs: function(*args, **kwargs).flip(-1)


def compiling_with(backend):
    return lambda patch, _: patch.setattr(torch, "compile", partial(torch.compile, backend=backend))


def stale_inputs(patch, _):
    """Every replay sees the same step."""
    write = StepGraphs._write
    patch.setattr(StepGraphs, "_write", lambda self, _, shape: write(self, Members.of(Segment(0, [0], [0])), shape))


def failing_capture_of_prompts(patch, _):
    set_up = StepGraphs.__init__
    patch.setattr(StepGraphs, "__init__", lambda *given: raising() if given[-1][0].chunks else set_up(*given))


FAULTS = {
    "wrong merge": (
        lambda patch, _: patch.setattr(merging.ProjectionShare, "forward", skewing(merging.ProjectionShare.forward)),
        "merged_projections: it differs",
    ),
    "compiler fails": (compiling_with(raising), "compiled_layers: BackendCompilerFailed"),
    "wrong compilation": (
        compiling_with(lambda graph, _: lambda *inputs: [1.1 * output for output in graph(*inputs)]),
        "compiled_layers: it differs",
    ),
    "kernel fails": (
        lambda patch, kernel: patch.setattr(kernel, "store", raising),
        "attention_kernel: RuntimeError: planted",
    ),
    "wrong kernel": (
        lambda patch, kernel: patch.setattr(kernel, "attend", skewing(kernel.attend)),
        "attention_kernel: it differs",
    ),
    "stale replay": (stale_inputs, "decode_graphs: it differs"),
    "capture fails": (failing_capture_of_prompts, "prompt_graphs: RuntimeError: planted"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fast_path_that_fails_is_one_warning_and_a_record_and_the_same_tokens(
    load_as_for_cuda, load, triton_backend, device, tmp_path, monkeypatch, caplog, fault
):
    folder, trace = save_tiny(tmp_path, "llama"), ie.TraceConfig(tmp_path / "t.jsonl")
    expected = serve(load(folder, fast_paths=False))
    plant, words = FAULTS[fault]
    plant(monkeypatch, CpuAttention if device == "cpu" else triton_backend)
    with torch.compiler.set_stance() if "compil" in fault else nullcontext():
        model = load_as_for_cuda(folder)
        assert serve(model) == serve(model, trace) == expected

    (warning,) = (record.message for record in caplog.records if "without the fast path" in record.message)
    assert words in warning
    attributes = json.loads(trace.path.read_text().splitlines()[0])["resourceSpans"][0]["resource"]["attributes"]
    resource = {attribute["key"]: json.dumps(attribute["value"]) for attribute in attributes}
    assert words in resource["tracekit.engine.fallbacks"]
    assert words.split(":")[0] not in resource["tracekit.engine.fast_paths"]
    assert ("sdpa" in resource["tracekit.model.attention"]) == ("kernel" in fault)
    assert any(words in check.summary for check in tracekit.open(trace.path).diagnose(test_advice=False).checks)


@pytest.mark.dynamo
def test_a_compilation_that_fails_while_serving_costs_no_request(load_as_for_cuda, tmp_path, caplog):
    model = dataclasses.replace(load_as_for_cuda(save_tiny(tmp_path, "llama")), graphs=None)
    expected = serve(model)
    torch._dynamo.reset_code_caches()
    with torch.compiler.set_stance(force_backend=raising):
        assert serve(model) == expected
    assert list(model.fast_paths.fallbacks) == ["compiled_layers"]
    assert caplog.text.count("without the fast path") == 1


def test_a_capture_that_breaks_off_is_unwound(monkeypatch):
    cuda, work = mock.MagicMock(), mock.Mock(side_effect=[None, None, None, RuntimeError("invalidated")])
    cuda.CUDAGraph().capture_end.side_effect = [RuntimeError("a previous error"), None]
    monkeypatch.setattr(capture, "torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr(capture, "require_no_wait", lambda work: work())
    cuda.stream().__exit__.return_value = False
    with pytest.raises(RuntimeError, match="invalidated"):
        capture.CudaCapture()(work)
    assert cuda.CUDAGraph().capture_begin.call_count == cuda.CUDAGraph().capture_end.call_count == 2
    assert capture.torch._C._cuda_endAllocateToPool.call_count == 1
    assert cuda.stream().__exit__.call_count == 1


def test_a_wait_inside_a_kernel_is_seen_before_capturing(gpu):
    numbers = torch.ones(4, device=gpu)
    repeatable.require_no_wait(numbers.sum)
    with pytest.raises(Unavailable, match="waits for the GPU"):
        repeatable.require_no_wait(partial(torch.histc, numbers))


@pytest.mark.whole_gpu
def test_the_engine_serves_after_cuda_itself_refuses_a_capture(gpu, load, tmp_path, monkeypatch):
    model = load(save_tiny(tmp_path, "llama"))
    expected = serve(model)
    monkeypatch.setattr(capture, "require_no_wait", lambda _: None)
    model.network.register_forward_hook(lambda *_: torch.cuda.current_stream().synchronize())
    assert list(paths_of(model).fallbacks) == ["decode_graphs"]
    assert serve(model) == expected
    assert torch.randn(9, device=gpu).std() > 0
