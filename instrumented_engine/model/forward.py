"""Runs a stock transformers model on a packed batch, with our attention in place of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from instrumented_engine.attention.batch import Tokens
from instrumented_engine.attention.interface import LayerOptions

ATTENTION_NAME = "instrumented_engine"

Attend = Callable[[int, Tensor, Tensor, Tensor, LayerOptions], Tensor]
"""(layer, query, key, value, options) to output; every tensor is (tokens, heads, dim)."""

# Compiled layers share their code, so they can be told neither the step nor which layer they are.
_current_step: ContextVar[tuple[Attend, "count[int]"]] = ContextVar("current_step")


class UnsupportedAttention(Exception):
    """The model asked its attention function for something that ours does not do."""


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Compiled layers that run inside this call `attend`, as layer 0, 1 and so on."""
    before = _current_step.set((attend, count()))
    try:
        yield
    finally:
        _current_step.reset(before)


@torch.inference_mode()
def packed_logits(network: nn.Module, tokens: Tokens, attend: Attend) -> Tensor:
    """Logits as (sampled rows, vocabulary)."""
    with attending(attend):
        output = network(
            input_ids=tokens.ids[None],
            position_ids=tokens.positions[None],
            logits_to_keep=tokens.sampled_rows,
            use_cache=False,
            attend=attend,
        )
    logits: Tensor = output.logits[0]
    return logits


def _attention_hook(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """transformers passes (1, heads, tokens, dim) and expects (1, tokens, heads, dim)."""
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    options = LayerOptions(scale, kwargs.get("sliding_window"), kwargs.get("softcap"))
    by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    if torch.compiler.is_compiling():
        return _attend_in_next_layer(*by_token, *options)[None], None
    if "attend" not in kwargs or getattr(module, "layer_idx", None) is None:
        raise UnsupportedAttention("its layers do not pass step metadata on to attention")
    if kwargs.get("s_aux") is not None:
        raise UnsupportedAttention("it uses attention sinks")
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise UnsupportedAttention("its attention is not plainly causal")
    return kwargs["attend"](module.layer_idx, *by_token, options)[None], None


@torch.library.custom_op("instrumented_engine::attend", mutates_args=())
def _attend_in_next_layer(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    attend, layers = _current_step.get()
    return attend(next(layers), query, key, value, LayerOptions(scale, window, softcap)).contiguous()


_attend_in_next_layer.register_fake(lambda query, *_: query.new_empty(query.shape))
AttentionInterface.register(ATTENTION_NAME, _attention_hook)
