"""Tiny random models of several architectures, saved as a user's folder would be."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
_MIXED_LAYERS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": _COMMON,
    "qwen2": _COMMON,
    "qwen3": _COMMON,
    "mistral": {**_COMMON, "sliding_window": 6},
    "mixtral": {**_COMMON, "num_local_experts": 4},
    "gemma": _COMMON,
    "gemma2": {**_COMMON, **_MIXED_LAYERS, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gemma3_text": {**_COMMON, **_MIXED_LAYERS},
    "gpt2": {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "phi3": _COMMON,
    "gpt_neox": {name: size for name, size in _COMMON.items() if name not in ("num_key_value_heads", "head_dim")},
    "starcoder2": _COMMON,
    "olmo2": _COMMON,
    "granite": {**_COMMON, "attention_multiplier": 0.3, "residual_multiplier": 0.5},
    "smollm3": {**_COMMON, "no_rope_layer_interval": 2},
    "qwen3_moe": {**_COMMON, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
MIXTURES = {"mixtral", "qwen3_moe"}


def save_tiny(folder, model_type, **overrides):
    # Large, untied weights make the output depend on context instead of repeating one token.
    settings = {**ARCHITECTURES.get(model_type, _COMMON), "initializer_range": 0.3, "tie_word_embeddings": False}
    settings |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None} | overrides
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    for name, weight in network.named_parameters():
        if "norm" in name or "bias" in name:  # They start as all ones or zeros, which would hide their misuse.
            weight.data += 0.2 * torch.randn_like(weight)
    # Qwen 2 stays in fp32, for the path of weights that cannot be narrowed.
    network.to(torch.float32 if model_type == "qwen2" else torch.bfloat16).save_pretrained(folder)
    return folder
