"""The attention kernel for a device. Each function raises `Unavailable` if its kernel cannot serve the model."""

from importlib.util import find_spec

import torch

from instrumented_engine.attention.cpu import DIM_MULTIPLE, MAX_DIM, CpuAttention
from instrumented_engine.attention.interface import Backend
from instrumented_engine.attention.kv_cache import LayerShape
from instrumented_engine.errors import Unavailable

_TRITON_MIN_CAPABILITY = (8, 0)
_TRITON_MAX_DIM = 256


def c_kernel(layers: list[LayerShape], device: torch.device) -> type[Backend]:
    if any(layer.head_dim % DIM_MULTIPLE or layer.head_dim > MAX_DIM for layer in layers):
        raise Unavailable(f"it needs heads of a multiple of {DIM_MULTIPLE}, and at most {MAX_DIM}")
    return CpuAttention


def triton_kernel(layers: list[LayerShape], device: torch.device) -> type[Backend]:
    if not find_spec("triton"):
        raise Unavailable("Triton is not installed")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _TRITON_MIN_CAPABILITY:
        raise Unavailable("it needs a GPU of sm_80 or later")
    if any(layer.head_dim > _TRITON_MAX_DIM for layer in layers):
        raise Unavailable(f"it needs heads of at most {_TRITON_MAX_DIM}")
    from instrumented_engine.attention.triton_attention import TritonAttention

    return TritonAttention
