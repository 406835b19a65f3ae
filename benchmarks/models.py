"""The model to benchmark, on machines that may have no network."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from benchmarks.reporting import OUT
from instrumented_engine.config import DEFAULT_MODEL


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
