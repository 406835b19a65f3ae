"""The fastest backend that can serve a model on a device."""

import logging
from importlib.util import find_spec

import torch

from instrumented_engine.attention.cpu import CpuAttention
from instrumented_engine.attention.interface import Backend
from instrumented_engine.attention.kv_cache import LayerShape
from instrumented_engine.attention.sdpa import SdpaAttention

_TRITON_MIN_CAPABILITY = (8, 0)

_logger = logging.getLogger(__name__)


def fastest_backend(layers: list[LayerShape], device: torch.device, dtype: torch.dtype) -> type[Backend]:
    if device.type == "cpu":
        return CpuAttention if all(CpuAttention.supports(layer.head_dim, dtype) for layer in layers) else SdpaAttention
    if find_spec("triton") and torch.cuda.get_device_capability(device) >= _TRITON_MIN_CAPABILITY:
        from instrumented_engine.attention.triton_kernel import TritonAttention

        if all(TritonAttention.supports(layer.head_dim) for layer in layers):
            return TritonAttention
    _logger.warning("steps will be slower: the attention kernel needs Triton, sm_80 or later, and heads of at most 256")
    return SdpaAttention
