"""The kernels that stand in for a model's own operations, on tensors."""

import torch
from torch import Tensor

from instrumented_engine.cpu_kernels.build import kernels


def pack_weights(weight: Tensor) -> Tensor:
    """(outputs, inputs) to the bf16 panels that linear.c describes."""
    lanes = kernels(weight.dtype).lanes()
    padded = torch.nn.functional.pad(weight.bfloat16(), (0, 0, 0, -len(weight) % (2 * lanes)))
    return padded.view(-1, 2, lanes, weight.shape[1]).permute(0, 3, 2, 1).contiguous()


def linear(inputs: Tensor, panels: Tensor, out_features: int) -> Tensor:
    *leading, in_features = inputs.shape
    assert in_features == panels.shape[1]
    output = inputs.new_empty((*leading, out_features))
    wide = inputs.float().contiguous()
    kernels(inputs.dtype).linear(
        output.data_ptr(), wide.data_ptr(), panels.data_ptr(), wide.numel() // in_features, in_features, out_features
    )
    return output


def rms_norm(inputs: Tensor, weight_fp32: Tensor, epsilon: float) -> Tensor:
    inputs, width = inputs.contiguous(), weight_fp32.numel()
    assert inputs.shape[-1] == width
    output = torch.empty_like(inputs)
    kernels(inputs.dtype).rms_norm(
        output.data_ptr(), inputs.data_ptr(), weight_fp32.data_ptr(), inputs.numel() // width, width, epsilon
    )
    return output


def gated_silu(gate_and_up: Tensor) -> Tensor:
    gate_and_up = gate_and_up.contiguous()
    *leading, both = gate_and_up.shape
    output = gate_and_up.new_empty((*leading, both // 2))
    kernels(output.dtype).gated_silu(output.data_ptr(), gate_and_up.data_ptr(), gate_and_up.numel() // both, both // 2)
    return output


def rotate_(heads: Tensor, num_rotated: int, cos: Tensor, sin: Tensor) -> None:
    """Applies RoPE to the first `num_rotated` of (tokens, heads, dim)."""
    tokens, num_heads, dim = heads.shape
    cos, sin = cos.contiguous(), sin.contiguous()
    assert heads.is_contiguous() and cos.numel() == tokens * dim and cos.dtype == heads.dtype
    kernels(heads.dtype).rotate(
        heads.data_ptr(), cos.data_ptr(), sin.data_ptr(), tokens, num_heads * dim, num_rotated, dim
    )
