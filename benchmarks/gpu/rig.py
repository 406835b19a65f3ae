"""What the stages run on: a GPU and Llama 3.1 8B's shape, or in a rehearsal, a CPU and a tiny one."""

import copy
import os
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.rehearsal import prepare_as_for_cuda
from benchmarks.models import llama_8b_config
from benchmarks.reporting import describe_machine
from instrumented_engine.model.loading import Model
from instrumented_engine.model.random_weights import random_network

IS_REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if IS_REHEARSAL else "cuda")

_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 16_384}
_TINY_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 1}


class Twins(NamedTuple):
    """One set of weights, twice."""

    ours: Model
    stock: Any


def model_config(**changes: Any) -> Any:
    tiny = _TINY | _TINY_HEADS | {"initializer_range": 0.15} if IS_REHEARSAL else {}
    return llama_8b_config(**changes | tiny)


def load_twins(dtype: torch.dtype = torch.bfloat16, **changes: Any) -> Twins:
    network = random_network(model_config(**changes), dtype, DEVICE).eval()
    stock = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    stock.set_attn_implementation("sdpa")
    name = "random weights, tiny" if IS_REHEARSAL else "random weights in Llama-3.1-8B's shape"
    return Twins(prepare_as_for_cuda(name, network, None, DEVICE), stock)


def describe_rig() -> str:
    note = " **A rehearsal in Triton's interpreter: no time here says anything of a GPU.**" * IS_REHEARSAL
    return f"{describe_machine()}, triton {version('triton')}.{note}"
