"""Linear layers for the CPU, with their weights laid out once.

With plain fp32 weights, a step of two sequences can cost twice a step of one, which would bury
the cost of prompts under an artefact of the matrix library.
"""

import functools

import torch
from torch import Tensor, nn

from instrumented_engine.cpu_kernels import ops
from instrumented_engine.cpu_kernels.build import library
from instrumented_engine.model.device import cpu_has_bf16
from instrumented_engine.model.merging import side_by_side
from instrumented_engine.model.self_checks import require_agreement, row_errors

_TYPICAL_ROWS = 16


class HalfWidthLinear(nn.Module):
    """For weights that bf16 holds exactly, as those of most checkpoints. A decode then reads half as much."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.saved_bytes = weight.nbytes - 2 * weight.numel()
        self._panels = ops.pack_weights(weight)
        self._out_features = len(weight)
        self._bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        multiply = _opaque_linear if torch.compiler.is_compiling() else ops.linear
        output: Tensor = multiply(inputs, self._panels, self._out_features)
        return output if self._bias is None else output + self._bias


class OneDnnLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        self._out_features = len(weight)
        self._bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.numel() == 0:
            return inputs.new_empty((*inputs.shape[:-1], self._out_features))
        output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self._bias, "none", [], "")
        return output


def pack(*layers: nn.Linear) -> nn.Module:
    """One layer whose output is theirs side by side, in the fastest form that loses nothing."""
    weight, bias = side_by_side(list(layers))
    # Only oneDNN uses the processor's bf16 instructions.
    if weight.dtype == torch.bfloat16 and cpu_has_bf16() and _onednn_works(weight.dtype):
        return OneDnnLinear(weight, bias)
    if library(weight.dtype) and torch.equal(weight, weight.bfloat16().to(weight.dtype)):
        return HalfWidthLinear(weight, bias)
    if weight.dtype == torch.float32 and _onednn_works(weight.dtype):
        return OneDnnLinear(weight, bias)
    plain = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    plain.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True)
    return plain.requires_grad_(False)


def pack_linear_layers(network: nn.Module) -> None:
    """Stops at the first that differs from the stock layer."""
    generator = torch.Generator().manual_seed(0)
    for parent in list(network.modules()):
        # A router may read its layer's weight directly, so mixtures of experts are left alone.
        if hasattr(parent, "experts") or "Router" in type(parent).__name__:
            continue
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                packed = pack(child)
                inputs = torch.randn(3, child.in_features, generator=generator).to(child.weight.dtype)
                require_agreement(row_errors(packed(inputs), child(inputs)), inputs.dtype)
                setattr(parent, name, packed)


def saved_bytes(network: nn.Module) -> int:
    return sum(module.saved_bytes for module in network.modules() if isinstance(module, HalfWidthLinear))


@functools.cache
def _onednn_works(dtype: torch.dtype) -> bool:
    """Its operators are private to torch, so try them rather than trust a version number."""
    weight, inputs = torch.arange(64, dtype=dtype).view(8, 8) % 5, torch.ones(1, 3, 8, dtype=dtype)
    try:
        return torch.equal(OneDnnLinear(weight, None)(inputs), inputs @ weight.T)
    except (AttributeError, RuntimeError):
        return False


# torch.compile cannot see through a call of C, and must be told the shape of its result.
_opaque_linear = torch.library.custom_op("instrumented_engine::linear", ops.linear, mutates_args=())
_opaque_linear.register_fake(lambda inputs, _, out_features: inputs.new_empty((*inputs.shape[:-1], out_features)))
