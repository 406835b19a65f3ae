"""Loads a model by hub name or folder, and says in one line why when it cannot."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from instrumented_engine.attention.interface import Backend, LayerOptions
from instrumented_engine.attention.kv_cache import LayerShape
from instrumented_engine.config import DEFAULT_MODEL, TINY_MODEL, EngineConfig
from instrumented_engine.errors import EngineError, ModelUnavailable, first_line
from instrumented_engine.model.allocator import keep_freed_memory
from instrumented_engine.model.compilation import outlast_compiling_threads
from instrumented_engine.model.device import off_thread, pick_device, pick_dtype, using_device
from instrumented_engine.model.fast_paths import FastPaths
from instrumented_engine.model.forward import ATTENTION_NAME
from instrumented_engine.model.graphs import GraphSizes
from instrumented_engine.model.memory import explaining_shortage, release_cached, spare_kv_bytes, step_bytes
from instrumented_engine.model.packed_linear import saved_bytes
from instrumented_engine.model.random_weights import byte_tokenizer, tiny_network
from instrumented_engine.model.support import check_config, examine
from instrumented_engine.model.text import TextCodec
from instrumented_engine.model.tuning import Tune, choose_tune
from instrumented_engine.scheduling.limits import Limits

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, repr=False)
class Model:
    """Loaded weights, which any number of engines can share. Callers treat it as opaque."""

    name: str
    network: torch.nn.Module
    text: TextCodec
    device: torch.device
    dtype: torch.dtype
    attention: type[Backend]
    graphs: GraphSizes | None
    """Which of its steps to try capturing."""
    fast_paths: FastPaths
    layers: list[LayerShape]
    layer_options: list[LayerOptions]
    widest_layer: int
    max_context_tokens: int
    vocab_size: int
    eos_token_ids: frozenset[int]
    num_parameters: int
    num_layer_parameters: int
    num_head_parameters: int
    weight_bytes: int

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(2 * layer.num_kv_heads * layer.head_dim for layer in self.layers) * self.dtype.itemsize

    def limits(self, config: EngineConfig) -> Limits:
        resolve = partial(Limits.resolve, config, max_context_tokens=self.max_context_tokens)
        tokens, seqs = resolve(spare_kv_tokens=0).token_budget, config.max_seqs
        largest_step = step_bytes(tokens=tokens, widest_layer=self.widest_layer, seqs=seqs, vocab_size=self.vocab_size)
        return resolve(spare_kv_tokens=spare_kv_bytes(self.device, largest_step) // self.kv_bytes_per_token)

    def describe(self) -> dict[str, str | int]:
        return {
            "gen_ai.request.model": self.name,
            "tracekit.model.dtype": str(self.dtype).removeprefix("torch."),
            "tracekit.model.parameters": self.num_parameters,
            "tracekit.model.layer_parameters": self.num_layer_parameters,
            "tracekit.model.head_parameters": self.num_head_parameters,
            "tracekit.model.weight_bytes": self.weight_bytes,
            "tracekit.model.attention": self.attention.name,
            "tracekit.model.kv_bytes_per_token": self.kv_bytes_per_token,
            "tracekit.model.attention_width": sum(layer.num_heads * layer.head_dim for layer in self.layers),
        }


def load_model(
    name: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    compile: bool = False,
    fast_paths: bool = True,
) -> Model:
    """Load a Hugging Face decoder, or `tiny-random`. `auto` is CUDA if present, and bf16 if the device has it.

    Without `fast_paths`, only stock PyTorch runs. `compile` passes the layers through torch.compile, which on CUDA
    the fast paths do anyway.
    """
    name = os.fspath(name)
    target = pick_device(device)
    precision = pick_dtype(dtype, target)
    prepare = partial(
        prepare_model, name, device=target, tune=choose_tune(target, fast_paths=fast_paths, compile=compile)
    )
    if target.type == "cpu":
        keep_freed_memory()
    if compile:
        outlast_compiling_threads()
    if name == TINY_MODEL:
        return prepare(off_thread(tiny_network)(precision), byte_tokenizer())
    return _from_hub_or_folder(name, trust_remote_code, lambda options: prepare(*_read(name, precision, options)))


def load_codec(name: str, vocab_size: int, *, trust_remote_code: bool) -> TextCodec:
    """The tokenizer alone, for a process that does not run the model."""
    if name == TINY_MODEL:
        return TextCodec(byte_tokenizer(), vocab_size)
    return TextCodec(_from_hub_or_folder(name, trust_remote_code, partial(_load_tokenizer, name)), vocab_size)


def _from_hub_or_folder(name: str, trust_remote_code: bool, read: Callable[[dict[str, Any]], T]) -> T:
    with _explaining_failures(name):
        options = {"trust_remote_code": trust_remote_code}
        # With no network, asking the hub about a model that is already here takes minutes of retries.
        if not Path(name).is_dir() and isinstance(try_to_load_from_cache(name, "tokenizer.json"), str):
            with suppress(OSError):
                return read({**options, "local_files_only": True})
        return read(options)


def _read(name: str, dtype: torch.dtype, options: dict[str, Any]) -> tuple[Any, Any]:
    """The network and its tokenizer."""
    config = AutoConfig.from_pretrained(name, **options)
    check_config(config)
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name, config=config, dtype=dtype, attn_implementation=ATTENTION_NAME, output_loading_info=True, **options
    )
    network, report = loaded
    if report["missing_keys"]:
        raise EngineError(f"the checkpoint {name} has no weights for {min(report['missing_keys'])}")
    return network, _load_tokenizer(name, options)


@off_thread
def prepare_model(name: str, network: Any, tokenizer: Any, *, device: torch.device, tune: Tune) -> Model:
    release_cached(device)
    with explaining_shortage(device, f"loading {name}", "choose a narrower dtype, a smaller model or another device"):
        network.to(device).eval().requires_grad_(False)
    vocab_size = network.get_input_embeddings().num_embeddings
    head = network.get_output_embeddings().weight
    tables = [module.weight for module in network.modules() if isinstance(module, torch.nn.Embedding)]
    num_parameters = network.num_parameters()
    num_table_parameters = sum(table.numel() for table in {head, *tables})
    widest_layer = max(max(weight.shape, default=1) for weight in set(network.parameters()) - {head, *tables})
    paths = FastPaths()
    with using_device(device):
        anatomy = examine(network)
        tuning = tune(network, anatomy, paths)
    eos = network.generation_config.eos_token_id
    return Model(
        name=name,
        network=network,
        text=TextCodec(tokenizer, vocab_size),
        device=device,
        dtype=network.dtype,
        attention=tuning.attention,
        graphs=tuning.graphs,
        fast_paths=paths,
        layers=anatomy.layers,
        layer_options=anatomy.layer_options,
        widest_layer=widest_layer,
        max_context_tokens=anatomy.max_context_tokens,
        vocab_size=vocab_size,
        eos_token_ids=frozenset([eos] if isinstance(eos, int) else eos or ()),
        num_parameters=num_parameters,
        num_layer_parameters=num_parameters - num_table_parameters,
        num_head_parameters=head.numel(),
        weight_bytes=num_parameters * network.dtype.itemsize - saved_bytes(network),
    )


def _load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    # Given a folder with no vocabulary, transformers would build an empty tokenizer without a word.
    folder = Path(name)
    if folder.is_dir() and not any([*folder.glob("tokenizer*"), *folder.glob("vocab*")]):
        return None
    return AutoTokenizer.from_pretrained(name, **options)


@contextmanager
def _explaining_failures(name: str) -> Iterator[None]:
    is_folder = Path(name).is_dir()
    if is_folder and not (Path(name) / "config.json").is_file():
        raise EngineError(f"the folder {name} is not a model: it has no config.json")
    if not is_folder and (Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise EngineError(f"the model {name} is neither a folder nor a Hugging Face name")
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # The hub, safetensors and transformers each raise their own kinds.
        if "trust_remote_code" in str(error):
            raise EngineError(
                f"the model {name} needs its own code to run; if you trust it, pass --trust-remote-code"
            ) from error
        if isinstance(error, OSError) and not is_folder:
            raise ModelUnavailable(
                f"the model {name} is not a folder, is not cached, and could not be fetched from "
                f"Hugging Face: {first_line(error)}"
            ) from error
        raise EngineError(f"the model {name} could not be loaded: {first_line(error)}") from error
