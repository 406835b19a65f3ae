import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

import instrumented_engine as ie
from benchmarks.gpu.rehearsal import mend_interpreter, prepare_as_for_cuda
from instrumented_engine.attention.cpu import CpuAttention
from instrumented_engine.model.forward import ATTENTION_NAME


@pytest.fixture(scope="session")
def triton_backend(device):
    """In Triton's interpreter, unless the tests were given a GPU."""
    pytest.importorskip("triton")
    from instrumented_engine.attention.triton_attention import TritonAttention

    if device == "cpu":
        mend_interpreter()
    return TritonAttention


@pytest.fixture
def load_as_for_cuda(triton_backend, device, request):
    """A CPU leaves out what costs most: Inductor, Triton's interpreter, and Dynamo unless the test is marked."""

    def load(folder, dtype=torch.float32):
        network = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation=ATTENTION_NAME)
        model = prepare_as_for_cuda(str(folder), network, None, torch.device(device))
        return dataclasses.replace(model, attention=CpuAttention) if device == "cpu" else model

    stance = {} if device != "cpu" else {"force_backend": "eager"}
    if stance and not (request.config.getoption("thorough") or request.node.get_closest_marker("dynamo")):
        stance = {"stance": "force_eager"}
    with torch.compiler.set_stance(**stance):
        yield load


@pytest.fixture(scope="session")
def load(device):
    """In fp32, where greedy output is comparable token for token."""
    return lambda name, **options: ie.load_model(name, **{"device": device, "dtype": "float32", **options})


@pytest.fixture
def several_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs a GPU: make test-gpu")
    return torch.device(device)
