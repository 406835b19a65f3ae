"""Decides whether a model gives right answers on a packed batch, and finds its KV shape."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from instrumented_engine.attention.batch import Members, Segment, Tokens
from instrumented_engine.attention.encoder import BatchEncoder
from instrumented_engine.attention.interface import LayerOptions
from instrumented_engine.attention.kv_cache import KVCache, LayerShape
from instrumented_engine.attention.sdpa import SdpaAttention
from instrumented_engine.errors import EngineError, first_line
from instrumented_engine.model.forward import UnsupportedAttention, packed_logits

_UNSTATED_CONTEXT_TOKENS = 2048


class Anatomy(NamedTuple):
    layers: list[LayerShape]
    layer_options: list[LayerOptions]
    max_context_tokens: int


def check_config(config: Any) -> None:
    """Refuse what the config alone rules out, before any weights are fetched."""
    if config.is_encoder_decoder:
        raise _unsupported(config, "it is an encoder-decoder model")
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if not model_class.is_backend_compatible():
            raise _unsupported(config, "it does not use transformers' attention interface")
    elif "AutoModelForCausalLM" not in getattr(config, "auto_map", {}):
        raise _unsupported(config, "it is not a causal language model")
    text = config.get_text_config()
    other_layers = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if other_layers:
        raise _unsupported(config, f"it has {', '.join(sorted(other_layers))} layers")
    if getattr(text, "kv_lora_rank", None):
        raise _unsupported(config, "it uses latent attention")


def examine(network: Any) -> Anatomy:
    """Watch a few tokens go through the loaded model, and refuse it if packing changes its output."""
    config = network.config.get_text_config()
    calls: list[tuple[int, LayerShape, LayerOptions]] = []

    def watch(layer: int, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        calls.append((layer, LayerShape(query.shape[1], key.shape[1], key.shape[2]), options))
        return torch.zeros_like(query)

    try:
        packed_logits(network, Tokens.prompt([0], network.device), watch)
        if [layer for layer, _, _ in calls] != list(range(config.num_hidden_layers)):
            raise UnsupportedAttention("it does not call attention once in every layer")
        layers = [shape for _, shape, _ in calls]
        _check_packing(network, layers)
    except (UnsupportedAttention, RuntimeError, TypeError, ValueError) as error:
        raise _unsupported(network.config, first_line(error)) from error
    layer_options = [options for _, _, options in calls]
    return Anatomy(layers, layer_options, _exact_context_tokens(config, any(o.window for o in layer_options)))


def _check_packing(network: Any, layers: list[LayerShape]) -> None:
    """A prompt must end in the same logits whether it runs whole, or in two chunks behind another."""
    cache = KVCache(layers, num_blocks=3, block_size=8, dtype=network.dtype, device=network.device)
    encoder, prompt = BatchEncoder(cache, SdpaAttention, max_seqs=2, longest_table=1), [1, 2, 3, 4, 5, 6]

    def last_logits(*segments: Segment) -> Tensor:
        batch = encoder.build(Members.of(*segments))
        return packed_logits(network, batch.tokens, encoder.attention(batch))[-1].float()

    whole = last_logits(Segment(0, prompt, [0]))
    last_logits(Segment(0, prompt[:5], [1]))
    chunked = last_logits(Segment(0, [7, 0], [2]), Segment(5, prompt[5:], [1]))
    tolerance = 1e-3 if network.dtype == torch.float32 else 0.2
    if not (whole - chunked).norm() <= tolerance * whole.norm():
        raise UnsupportedAttention("its output changes when a prompt is split or shares a batch")


def _exact_context_tokens(config: Any, passes_window: bool) -> int:
    """The longest sequence for which a packed batch equals the model run alone."""
    limits = [getattr(config, "max_position_embeddings", None) or _UNSTATED_CONTEXT_TOKENS]
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        # Past this length, the frequencies would depend on the longest sequence in the batch.
        if parameters.get("rope_type") == "longrope":
            limits.append(parameters["original_max_position_embeddings"])
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(config, "sliding_window", None) and not passes_window:
        # This model applies its window through a mask, which we never see.
        limits.append(config.sliding_window)
    return int(min(limits))


def _unsupported(config: Any, reason: str) -> EngineError:
    name = (getattr(config, "architectures", None) or [config.model_type])[0]
    return EngineError(f"the architecture {name} is not supported: {reason}")
