"""The flags that `run` and `serve` share. Each command hands its arguments back here by name."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any

import typer

from instrumented_engine import EngineConfig


def option(panel: str, help_text: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=panel, **others)


ModelName = Annotated[str, option("Model", "A Hugging Face name, a folder, or tiny-random.")]
Device = Annotated[str, option("Model", "auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, option("Model", "auto, float32, bfloat16 or float16.")]
TrustRemoteCode = Annotated[bool, option("Model", "Run the model's own code.", "--trust-remote-code")]
Compile = Annotated[bool, option("Model", "Pass the layers through torch.compile.", "--compile")]
FastPaths = Annotated[bool, option("Model", "Use our kernels and graphs, not only stock PyTorch.")]
Policy = Annotated[str | None, option("Engine", "decode_first (default), prefill_first or static.")]
TokenBudget = Annotated[int | None, option("Engine", "Tokens a step: 512, or any prompt if unchunked.")]
MaxSeqs = Annotated[int | None, option("Engine", "Requests running at once: 64.")]
BlockSize = Annotated[int | None, option("Engine", "Tokens in a KV block: 16.")]
NumBlocks = Annotated[int | None, option("Engine", "KV blocks: by default, from free memory.")]
ChunkedPrefill = Annotated[bool | None, option("Engine", "Split prompts to fit the budget: on.")]
PrefixCaching = Annotated[bool | None, option("Engine", "Reuse the KV of shared prefixes: on.")]
Detail = Annotated[str, typer.Option(help="full, or steps for no per-token spans.")]
RunName = Annotated[str | None, typer.Option(help="Default: the trace's file name.")]


def chosen_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those fields of `EngineConfig` that were given, once they are known to be valid."""
    chosen = {field.name: arguments[field.name] for field in fields(EngineConfig) if arguments[field.name] is not None}
    EngineConfig(**chosen)
    return chosen


def load_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in ("device", "dtype", "trust_remote_code", "compile", "fast_paths")}
