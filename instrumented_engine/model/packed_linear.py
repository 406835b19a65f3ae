"""Linear layers with weights laid out once for oneDNN.

With plain fp32 weights, a CPU step of two sequences can cost twice a step of one, which would
bury the cost of prompts under an artefact of the matrix library.
"""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 16


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _TYPICAL_ROWS)
        self._out_features = linear.out_features
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.numel() == 0:
            return inputs.new_empty((*inputs.shape[:-1], self._out_features))
        output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._packed, self.bias, "none", [], "")
        return output


def pack_linear_layers(network: nn.Module) -> None:
    """Swap layers in place, for fp32 on a CPU whose torch has the operators."""
    weight = next(network.parameters())
    if weight.device.type != "cpu" or weight.dtype != torch.float32 or not _operators_work():
        return
    for parent in list(network.modules()):
        # A router may read its layer's weight directly, so mixtures of experts are left alone.
        if hasattr(parent, "experts") or "Router" in type(parent).__name__:
            continue
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, PackedLinear(child))


@torch.inference_mode()
def _operators_work() -> bool:
    """They are private to torch, so try them rather than trust a version number."""
    linear, inputs = nn.Linear(8, 8), torch.ones(1, 3, 8)
    try:
        return torch.allclose(PackedLinear(linear)(inputs), linear(inputs), atol=1e-5)
    except (AttributeError, RuntimeError):
        return False
