"""Swaps common modules of a stock model for fused ones on the CPU.

A stock layer is some fifty small operations, which together cost more than reading its weights.
A fused module takes a stock one's place only if both give the same output here and now.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from instrumented_engine.attention.interface import LayerOptions
from instrumented_engine.cpu_kernels import ops
from instrumented_engine.errors import Unavailable
from instrumented_engine.model.packed_linear import pack

# By name, because others look the same and differ where no probe would see it, such as at far positions.
_PLAIN_ATTENTION = {"LlamaAttention", "MistralAttention", "MixtralAttention", "Qwen2Attention", "Qwen3Attention"}
_GATED_MLP_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
# A small row shows a norm's epsilon, and a large one any clamp.
_PROBE_SCALES = (1e-3, 1.0, 50.0)


class FusedNorm(nn.Module):
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self._weight = weight.float().contiguous()
        self._epsilon = epsilon

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.rms_norm(hidden_states, self._weight, self._epsilon)


class FusedMlp(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.gate_and_up = pack(stock.gate_proj, stock.up_proj)
        self.down = pack(stock.down_proj)

    def forward(self, hidden_states: Tensor) -> Any:
        return self.down.forward(ops.gated_silu(self.gate_and_up.forward(hidden_states)))


class FusedAttention(nn.Module):
    def __init__(self, stock: Any, options: LayerOptions) -> None:
        super().__init__()
        self.query_key_value = pack(stock.q_proj, stock.k_proj, stock.v_proj)
        self.output = pack(stock.o_proj)
        self._head_norms = (stock.q_norm, stock.k_norm) if hasattr(stock, "q_norm") else None
        self._layer, self._dim, self._options = stock.layer_idx, stock.head_dim, options
        self._heads = [part.out_features // stock.head_dim for part in (stock.q_proj, stock.k_proj, stock.v_proj)]

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *, attend: Any, **_: Any
    ) -> tuple[Tensor, None]:
        num_tokens = hidden_states.shape[1]
        heads = self.query_key_value.forward(hidden_states).view(num_tokens, -1, self._dim)
        query, key, value = heads.split_with_sizes(self._heads, 1)
        if self._head_norms:
            query.copy_(self._head_norms[0](query))
            key.copy_(self._head_norms[1](key))
        ops.rotate_(heads, self._heads[0] + self._heads[1], *position_embeddings)
        mixed = attend(self._layer, query, key, value, self._options)
        return self.output.forward(mixed.reshape(1, num_tokens, -1)), None


def fuse_modules(network: nn.Module, dtype: torch.dtype) -> None:
    """Fuses all that it can, and then raises `Unavailable` if any had to be left as it was."""
    if left := set(_fuse_children(network, dtype)):
        raise Unavailable(f"ours differ from this model's {', '.join(sorted(left))}")


def _fuse_children(module: nn.Module, dtype: torch.dtype) -> Iterator[str]:
    for name, child in module.named_children():
        yield from _fuse_children(child, dtype)
        candidates = list(_candidates(child, dtype))
        if agreeing := [fused for fused, arguments in candidates if _agree(child, fused, arguments)]:
            setattr(module, name, agreeing[0])
        elif candidates:
            yield type(child).__name__


def is_wholly_fused(network: Any) -> bool:
    kinds = Counter(type(module) for module in network.modules())
    return bool(kinds[FusedAttention] == kinds[FusedMlp] == network.config.get_text_config().num_hidden_layers)


def _candidates(stock: Any, dtype: torch.dtype) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """Fused modules that may equal `stock`, each with arguments to try both on."""
    generator = torch.Generator().manual_seed(0)

    def noise(width: int, scales: tuple[float, ...] = _PROBE_SCALES) -> Tensor:
        return (torch.randn(1, len(scales), width, generator=generator) * torch.tensor(scales)[:, None]).to(dtype)

    kind, parts = type(stock).__name__, dict(stock.named_children())
    if kind.endswith("RMSNorm") and isinstance(getattr(stock, "weight", None), Tensor) and stock.weight.dim() == 1:
        epsilon = getattr(stock, "variance_epsilon", None) or getattr(stock, "eps", None) or 0.0
        for weight in (stock.weight, 1 + stock.weight.float()):
            yield FusedNorm(weight, epsilon), {"hidden_states": noise(len(weight))}
    elif not all(type(part) is nn.Linear for name, part in parts.items() if name.endswith("_proj")):
        return
    elif parts.keys() == _GATED_MLP_PARTS and "silu" in type(stock.act_fn).__name__.lower():
        yield FusedMlp(stock), {"hidden_states": noise(stock.gate_proj.in_features)}
    elif kind in _PLAIN_ATTENTION:
        seen: list[LayerOptions] = []

        def blend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            seen.append(options)
            return query + (key + 2 * value).repeat_interleave(query.shape[1] // key.shape[1], dim=1)

        arguments = {
            "hidden_states": noise(stock.q_proj.in_features),
            "position_embeddings": (noise(stock.head_dim, (1, 1, 1)), noise(stock.head_dim, (1, 1, 1))),
            "attention_mask": None,
            "attend": blend,
        }
        stock(**arguments)
        yield FusedAttention(stock, seen[0]), arguments


def _agree(stock: nn.Module, fused: nn.Module, arguments: dict[str, Any]) -> bool:
    hidden_states, others = arguments["hidden_states"], {k: v for k, v in arguments.items() if k != "hidden_states"}
    try:
        expected, actual = (module(hidden_states, **others)[0].float() for module in (stock, fused))
    except (RuntimeError, TypeError):
        return False
    tolerance = 1e-4 if hidden_states.dtype == torch.float32 else 2e-2
    return bool(((expected - actual).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())
