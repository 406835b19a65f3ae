"""What the stages run on: a GPU and Llama 3.1 8B's shape, or in a rehearsal, a CPU and a tiny one."""

import copy
import logging
import os
from contextlib import closing
from importlib.metadata import version
from typing import Any, NamedTuple

import torch

import instrumented_engine as ie
from benchmarks.gpu.rehearsal import prepare_as_for_cuda
from benchmarks.gpu.report import Report
from benchmarks.models import llama_8b_config
from benchmarks.reporting import describe_machine
from instrumented_engine.model import fast_paths
from instrumented_engine.model.executor import ModelExecutor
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


def log_whole_errors() -> None:
    """A warning quotes one line of a compiler's error, and there may be no second run to get the rest."""
    logging.basicConfig()
    logging.getLogger(fast_paths.__name__).setLevel(logging.DEBUG)


def describe_fast_paths(model: Model) -> tuple[str, bool]:
    """And whether none was given up."""
    with closing(ModelExecutor(model, model.limits(ie.EngineConfig(num_blocks=256)))) as executor:
        paths = executor.fast_paths
    given_up = "".join(f" Given up: {path}, as {reason}." for path, reason in paths.fallbacks.items())
    return f"In use: {', '.join(paths.in_use)}.{given_up}", not given_up


def load_and_list_fast_paths(report: Report) -> Twins | None:
    twins = None
    with report.part("Fast paths in bf16"):
        twins = load_twins()
        paths, is_whole = describe_fast_paths(twins.ours)
        report.add(paths)
        assert is_whole, "what follows is not of the whole tuned path"
    return twins


def describe_rig() -> str:
    note = " **A rehearsal in Triton's interpreter: no time here says anything of a GPU.**" * IS_REHEARSAL
    return f"{describe_machine()}, triton {version('triton')}.{note}"
