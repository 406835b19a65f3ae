"""Small batches on which a fast path must agree with the plain one before it may serve.

Each compares as few operations as it can, since in half precision the rounding of a whole network would hide a fault.
"""

from collections.abc import Iterable
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from instrumented_engine.attention.batch import Members, Segment, Tokens
from instrumented_engine.attention.encoder import BatchEncoder
from instrumented_engine.attention.interface import Backend, LayerOptions
from instrumented_engine.attention.kv_cache import KVCache, LayerShape
from instrumented_engine.attention.sdpa import SdpaAttention
from instrumented_engine.errors import Unavailable
from instrumented_engine.model.forward import attending, packed_logits

# Context and new tokens: a decode and a chunk that are each long enough to be split, and one of each that is not.
_ATTENTION_LENGTHS = ((5, 1), (300, 1), (1100, 7), (0, 19))
# The compiler tunes for the first size that it sees, and builds a step of one token apart.
_LAYER_PROMPT_TOKENS, _LAYER_SINGLES = 64, 5
# Compiled code rounds at other places. In bf16 that alone moves a real model's layer by 2%.
_LAYER_HALF_TOLERANCE = 0.1


def require_agreement(errors: Tensor, dtype: torch.dtype, *, half_tolerance: float = 0.05) -> None:
    """`errors` are relative to the plain path's result. NaN fails."""
    tolerance, worst = 1e-3 if dtype == torch.float32 else half_tolerance, errors.max().item()
    if not worst <= tolerance:
        raise Unavailable(f"it differs from the plain path by {worst:.2%}, where rounding explains {tolerance:.1%}")


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    return _lengths(actual.float() - expected) / _lengths(expected)


@torch.inference_mode()
def check_attention(
    backend: type[Backend],
    layers: Iterable[tuple[LayerShape, LayerOptions]],
    block_size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Once for each kind of layer, on random contents, against PyTorch's attention in fp32."""
    blocks = count()
    members = Members.of(
        *(
            Segment(context, [0] * new, list(islice(blocks, -(-(context + new) // block_size)))[::-1])
            for context, new in _ATTENTION_LENGTHS
        )
    )
    num_blocks, generator = next(blocks), torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device, dtype)

    for shape, options in set(layers):
        contents = noise(2, num_blocks + 1, shape.num_kv_heads, block_size, shape.head_dim)
        heads = shape.num_heads, shape.num_kv_heads, shape.num_kv_heads
        inputs = [noise(len(members.token_ids), number, shape.head_dim) for number in heads]
        outputs = []
        for kind, precision in ((backend, dtype), (SdpaAttention, torch.float32)):
            cache = KVCache([shape], num_blocks, block_size, precision, device)
            cache.keys[0][:], cache.values[0][:] = contents
            encoder = BatchEncoder(cache, kind, len(_ATTENTION_LENGTHS), num_blocks)
            query, key, value = (tensor.to(precision) for tensor in inputs)
            outputs.append(encoder.attention(encoder.build(members))(0, query, key, value, options).flatten(1))
        require_agreement(row_errors(*outputs), dtype)


def decoder_layers(network: Any) -> list[nn.Module]:
    layers: list[nn.Module] = [part for part in network.modules() if isinstance(part, GradientCheckpointingLayer)]
    if len(layers) != network.config.get_text_config().num_hidden_layers:
        raise Unavailable(f"the layers of {type(network).__name__} are not transformers' standard ones")
    return layers


class LayerCheck:
    """Notes what each layer is given and gives now. Call it after changing them, to see that they still give that."""

    def __init__(self, network: Any, max_context_tokens: int) -> None:
        self._dtype = network.dtype
        # A router's near tie can round either way, so a mixture of experts need only agree on most tokens.
        self._may_reroute = self._dtype != torch.float32 and any(hasattr(m, "experts") for m in network.modules())
        self._calls: dict[tuple[nn.Module, bool], list[tuple[Any, Any, Tensor]]] = {}
        hooks = [layer.register_forward_hook(self._note, with_kwargs=True) for layer in decoder_layers(network)]
        vocab_size, generator = network.get_input_embeddings().num_embeddings, torch.Generator().manual_seed(0)
        try:
            for length in (min(_LAYER_PROMPT_TOKENS, max_context_tokens), *[1] * _LAYER_SINGLES):
                tokens = Tokens.prompt(
                    torch.randint(vocab_size, [length], generator=generator).tolist(), network.device
                )
                # Off position 0, where a rotation does nothing.
                packed_logits(network, tokens._replace(positions=tokens.positions.clamp_min(1)), blend)
        finally:
            for hook in hooks:
                hook.remove()

    @torch.inference_mode()
    def __call__(self) -> None:
        worst = []
        with attending(blend):
            for (layer, _), calls in self._calls.items():
                errors = torch.cat([_layer_errors(layer, *call) for call in calls])
                worst.append(errors.median() if self._may_reroute else errors.max())
        require_agreement(torch.stack(worst), self._dtype, half_tolerance=_LAYER_HALF_TOLERANCE)

    def _note(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        hidden_states = _first(output)
        self._calls.setdefault((layer, hidden_states.shape[1] == 1), []).append((args, kwargs, hidden_states))


def blend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
    """Stands in for attention: it needs no cache, and shows a fault in any input without magnifying rounding."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    query, key = (torch.rms_norm(tensor.float(), tensor.shape[-1:]) for tensor in (query, key))
    return (value * (2 + query + 2 * key) / 3).to(value.dtype)


def _layer_errors(layer: nn.Module, args: Any, kwargs: Any, expected: Tensor) -> Tensor:
    actual, inputs = _first(layer(*args, **kwargs)), args[0] if args else kwargs["hidden_states"]
    # A late layer may cancel most of its input, and with it the output's precision.
    return (_lengths(actual.float() - expected) / torch.maximum(_lengths(expected), _lengths(inputs))).flatten()


def _lengths(rows: Tensor) -> Tensor:
    return rows.float().square().sum(-1).sqrt().clamp_min(1e-30)


def _first(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
