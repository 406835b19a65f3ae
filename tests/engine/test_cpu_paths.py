"""Packed weights, fused modules and captured steps, each against the stock PyTorch that it replaces."""

from collections import Counter

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import instrumented_engine as ie
from instrumented_engine.cpu_kernels import build, ops
from instrumented_engine.errors import Unavailable
from instrumented_engine.model import device as devices
from instrumented_engine.model.capture import cpu_capture
from instrumented_engine.model.packed_linear import HalfWidthLinear, OneDnnLinear, pack
from tests.support.tiny_models import save_tiny

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def assert_near(actual, expected):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(actual.float(), expected.float(), atol=tolerance, rtol=tolerance)


def kinds_in(model):
    return Counter(type(module).__name__ for module in model.network.modules())


@pytest.mark.parametrize("rows", [0, 1, 7, 100])
@pytest.mark.parametrize(("stored_as", "kind"), [(torch.bfloat16, HalfWidthLinear), (torch.float32, OneDnnLinear)])
@torch.inference_mode()
def test_weights_are_narrowed_only_if_that_loses_nothing(rows, stored_as, kind):
    layers = [torch.nn.Linear(24, 45), torch.nn.Linear(24, 8, bias=False)]
    packed = pack(*(layer.to(stored_as).float() for layer in layers))
    inputs = torch.randn(1, rows, 24)
    assert isinstance(packed, kind)
    assert_near(packed(inputs), torch.cat([layer(inputs) for layer in layers], -1))


@DTYPES
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_each_kernel_at_each_vector_width(lanes, dtype, monkeypatch, several_threads):
    library = build.compile_library(f"-DLANES={lanes}", *(["-DBF16"] if dtype == torch.bfloat16 else []))
    monkeypatch.setattr(ops, "kernels", lambda _: library)
    for rows, width in ((1, 6), *((rows, 50) for rows in range(2, 14)), (250, 1400)):
        inputs, weight = torch.randn(rows, width).to(dtype), (torch.randn(37, width) / width).bfloat16().to(dtype)
        assert_near(ops.linear(inputs, ops.pack_weights(weight), 37), inputs.float() @ weight.float().T)
        scale = torch.randn(width)
        assert_near(ops.rms_norm(inputs, scale, 0.1), torch.rms_norm(inputs.float(), [width], scale, 0.1))
        gate, up = (40 * inputs).float().chunk(2, -1)
        assert_near(ops.gated_silu(40 * inputs), torch.nn.functional.silu(gate) * up)

        heads, (cos, sin) = torch.randn(rows, 3, width).to(dtype), torch.randn(2, rows, 1, width).to(dtype)
        expected, (front, back) = heads.float().clone(), heads[:, :2].float().chunk(2, -1)
        expected[:, :2] = expected[:, :2] * cos + torch.cat([-back, front], -1) * sin
        ops.rotate_(heads, 2, cos, sin)
        assert_near(heads, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_common_families_are_wholly_fused_and_replayed(tmp_path, model_type, dtype):
    model = ie.load_model(save_tiny(tmp_path, model_type), device="cpu", dtype=dtype)
    assert [kinds_in(model)[kind] for kind in ("FusedAttention", "FusedMlp", "FusedNorm")] == [2, 2, 5]
    assert model.attention.name == "c"
    assert model.graphs
    assert model.fast_paths.fallbacks == {}


def test_a_module_that_only_looks_familiar_is_left_alone(tmp_path, monkeypatch):
    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-10, 10))

    monkeypatch.setattr(LlamaMLP, "forward", clamped)
    model = ie.load_model(save_tiny(tmp_path, "llama"), device="cpu")
    assert (kinds_in(model)["LlamaMLP"], model.graphs) == (2, None)
    assert "LlamaMLP" in model.fast_paths.fallbacks["fused_modules"]


def test_packed_weights_that_multiply_wrongly_are_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(
        HalfWidthLinear, "forward", lambda self, x: 0.9 * ops.linear(x, self._panels, self._out_features)
    )
    model = ie.load_model(save_tiny(tmp_path, "llama"), device="cpu", dtype="float32")
    assert kinds_in(model)["HalfWidthLinear"] == 0
    assert model.fast_paths.fallbacks.keys() == {"fused_modules", "packed_weights"}


def test_without_a_compiler_the_engine_warns_and_gives_the_same_tokens(tmp_path, monkeypatch, caplog):
    def generate():
        model = ie.load_model(save_tiny(tmp_path, "llama"), device="cpu", dtype="float32")
        with ie.Engine(model) as engine:
            return model.attention.name, engine.submit([1, 2, 3], ie.SamplingParams(max_tokens=8)).result().token_ids

    _, tokens = generate()
    monkeypatch.setenv("CC", "no-such-compiler")
    build.build_once.cache_clear()
    try:
        assert generate() == ("sdpa", tokens)
    finally:
        build.build_once.cache_clear()
    assert caplog.text.count("need gcc") == len(caplog.records) == 1


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bf16_is_the_default_where_the_processor_has_it(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(devices, "cpu_has_bf16", lambda: has_bf16)
    assert devices.pick_dtype("auto", torch.device("cpu")) == dtype


@torch.inference_mode()
def test_a_captured_step_runs_again_on_new_contents():
    inputs, output, scale = torch.ones(2, 8), torch.zeros(8, 2), torch.ones(8)
    replay = cpu_capture(lambda: output.copy_(ops.rms_norm((inputs + 1).T.contiguous().T, scale, 0.0).T * 3))
    inputs.normal_()
    replay()
    assert_near(output, torch.rms_norm(inputs + 1, [8], eps=0.0).T * 3)


@pytest.mark.parametrize("peek", [lambda x: x.sum() > 0 and x, lambda x: x.nonzero(), lambda x: x[x > 0]])
@torch.inference_mode()
def test_work_that_depends_on_values_is_not_captured(peek):
    with pytest.raises(Unavailable):
        cpu_capture(lambda: peek(torch.ones(3)))
