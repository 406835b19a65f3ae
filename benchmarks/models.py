"""The model to benchmark, on machines that may have no network."""

import sys
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from benchmarks.reporting import OUT
from instrumented_engine.config import DEFAULT_MODEL


def llama_8b_config(**changes: Any) -> Any:
    """Llama 3.1 8B's shape, with no token that ends a text."""
    rope = {"rope_type": "llama3", "rope_theta": 500_000.0, "factor": 8.0, "low_freq_factor": 1.0}
    settings = {
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {**rope, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return AutoConfig.for_model("llama", **settings | changes)


def model_or_its_shape(name: str) -> str:
    """If the default model cannot be had, a folder with random weights of its shape, which cost the same to run."""
    if name != DEFAULT_MODEL:
        return name
    try:
        AutoConfig.from_pretrained(name)
    except OSError:
        print(f"{name} cannot be downloaded, so random weights stand in for it", file=sys.stderr)
    else:
        return name
    config = LlamaConfig(
        vocab_size=49_152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    folder = OUT / "random-135M"
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
