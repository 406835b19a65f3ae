"""What a model's KV cache costs, from its config alone."""

import math
from typing import Any

from tracekit.errors import TracekitError

_ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "int8": 1}
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "float8": "fp8"}
_NAMES = {
    "layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "heads": ("num_attention_heads", "n_head"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "head_dim": ("head_dim",),
    "context": ("max_position_embeddings", "n_positions"),
    "window": ("sliding_window",),
}
_CACHELESS_LAYERS = {"linear_attention", "mamba", "conv"}


def kv_size(
    config: dict[str, Any], *, dtype: str | None, context_tokens: int | None, memory_gib: float | None, block_size: int
) -> dict[str, Any]:
    """`memory_gib` is what is left for KV once the weights are loaded."""
    text = config.get("text_config") or config
    dtype = dtype or text.get("dtype") or text.get("torch_dtype") or config.get("dtype") or config.get("torch_dtype")
    dtype = _DTYPE_ALIASES.get(str(dtype), str(dtype or "float32"))
    if dtype not in _ELEMENT_BYTES:
        raise TracekitError(f"--dtype must be one of {', '.join(_ELEMENT_BYTES)}, not {dtype!r}")
    if config.get("is_encoder_decoder") or text.get("num_kv_shared_layers"):
        raise TracekitError("models with an encoder, or with layers that share KV, are not supported")
    context_tokens = _required(text, "context") if context_tokens is None else context_tokens
    for flag, number in (("--context", context_tokens), ("--block-size", block_size), ("--memory-gib", memory_gib)):
        if number is not None and not 0 < number < math.inf:
            raise TracekitError(f"{flag} must be above 0, not {number}")

    layer_bytes = _elements_per_layer(text) * _ELEMENT_BYTES[dtype]
    windows = _windows(text)

    def sequence_bytes(spans: list[int]) -> int:
        return sum(-(-tokens // block_size) * block_size for tokens in spans) * layer_bytes

    def fitting(per_sequence_bytes: int) -> int | None:
        return None if memory_gib is None else int(memory_gib * 2**30 // per_sequence_bytes)

    windowed_bytes = sequence_bytes([min(window or context_tokens, context_tokens) for window in windows])
    whole_bytes = sequence_bytes([context_tokens] * len(windows))
    return {
        "dtype": dtype,
        "layers": len(windows),
        "sliding_layers": sum(window is not None for window in windows),
        "sliding_window": max((window for window in windows if window), default=None),
        "bytes_per_token": layer_bytes * len(windows),
        "context_tokens": context_tokens,
        "bytes_per_sequence": windowed_bytes,
        "bytes_per_sequence_without_windows": whole_bytes,
        "memory_gib": memory_gib,
        "num_blocks": fitting(sequence_bytes([block_size] * len(windows))),
        "sequences": fitting(windowed_bytes),
        "sequences_without_windows": fitting(whole_bytes),
    }


def _elements_per_layer(config: dict[str, Any]) -> int:
    if config.get("kv_lora_rank"):
        # Latent attention keeps one compressed vector and one positional key, shared by all heads.
        return int(config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0))
    heads = _required(config, "heads")
    is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if is_multi_query else _optional(config, "kv_heads") or heads
    return 2 * kv_heads * (_optional(config, "head_dim") or _required(config, "hidden") // heads)


def _windows(config: dict[str, Any]) -> list[int | None]:
    """For each layer that keeps KV, its window, or None if it attends to everything."""
    window = _optional(config, "window") if config.get("use_sliding_window", True) else None
    if kinds := config.get("layer_types"):
        if unknown := set(kinds) - {"full_attention", "attention", "sliding_attention"} - _CACHELESS_LAYERS:
            raise TracekitError(f"layers of type {min(unknown)} are not supported")
        if set(kinds) <= _CACHELESS_LAYERS:
            raise TracekitError("no layer of this model keeps a KV cache")
        return [window if kind == "sliding_attention" else None for kind in kinds if kind not in _CACHELESS_LAYERS]
    if any("mamba" in name or "ssm" in name for name in config):
        raise TracekitError("this model has recurrent layers, and its config does not list which")
    layers = range(_required(config, "layers"))
    period = config.get("sliding_window_pattern") or {"gemma2": 2, "gemma3_text": 6}.get(config.get("model_type", ""))
    if period:
        return [window if (layer + 1) % period else None for layer in layers]
    return [window if layer >= config.get("max_window_layers", 0) else None for layer in layers]


def _optional(config: dict[str, Any], what: str) -> int | None:
    for name in _NAMES[what]:
        if config.get(name):
            if type(config[name]) is not int or config[name] < 1:
                raise TracekitError(f"the config's {name} must be a whole number above 0, not {config[name]!r}")
            return int(config[name])
    return None


def _required(config: dict[str, Any], what: str) -> int:
    found = _optional(config, what)
    if found is None:
        raise TracekitError(f"the config has no {_NAMES[what][0]}")
    return found
