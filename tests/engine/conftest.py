import pytest
import torch

import instrumented_engine as ie


@pytest.fixture(scope="session")
def triton_backend(device):
    """In Triton's interpreter, unless the tests were given a GPU."""
    pytest.importorskip("triton")
    from instrumented_engine.attention.triton_kernel import TritonAttention

    return TritonAttention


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
