"""Runs a stock transformers model on a packed batch, with our attention in place of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from instrumented_engine.attention.interface import LayerOptions

ATTENTION_NAME = "instrumented_engine"

Attend = Callable[[int, Tensor, Tensor, Tensor, LayerOptions], Tensor]
"""(layer, query, key, value, options) to output; every tensor is (tokens, heads, dim)."""


class UnsupportedAttention(Exception):
    """The model asked its attention function for something that ours does not do."""


@torch.inference_mode()
def packed_logits(
    network: nn.Module, token_ids: list[int], positions: list[int], rows: list[int], attend: Attend
) -> Tensor:
    """Logits as (len(rows), vocabulary), for those rows of the batch alone."""
    device = next(network.parameters()).device
    output = network(
        input_ids=torch.tensor([token_ids], device=device),
        position_ids=torch.tensor([positions], device=device),
        logits_to_keep=torch.tensor(rows, dtype=torch.long, device=device),
        use_cache=False,
        attend=attend,
    )
    logits: Tensor = output.logits[0]
    return logits


def _attention_hook(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers passes (1, heads, tokens, dim) and expects (1, tokens, heads, dim)."""
    if "attend" not in kwargs or getattr(module, "layer_idx", None) is None:
        raise UnsupportedAttention("its layers do not pass step metadata on to attention")
    if kwargs.get("s_aux") is not None:
        raise UnsupportedAttention("it uses attention sinks")
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise UnsupportedAttention("its attention is not plainly causal")
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = LayerOptions(scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    by_token = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return kwargs["attend"](module.layer_idx, *by_token, options)[None], None


AttentionInterface.register(ATTENTION_NAME, _attention_hook)
