"""Models with random weights, for machines with no network. Their work is real; their text is noise."""

from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from instrumented_engine.model.forward import ATTENTION_NAME


def tiny_network(dtype: torch.dtype) -> Any:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        bos_token_id=None,
        eos_token_id=None,
    )
    return random_network(config, dtype, torch.device("cpu"))


def random_network(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Made on the device itself, where drawing billions of numbers takes a second."""
    with torch.random.fork_rng(devices=[device] * (device.type == "cuda")), device:
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.manual_seed(0)
        network = AutoModelForCausalLM.from_config(config, attn_implementation=ATTENTION_NAME, dtype=dtype)
    for weight in network.parameters():
        weight.data.copy_(weight.bfloat16())  # Like a real checkpoint's, so that it takes the same paths.
    return network


def byte_tokenizer() -> Any:
    """One token per byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
