"""The flags that `run` and `serve` share. Each command hands its arguments back here by name."""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any

import typer

from instrumented_engine import EngineConfig, Pools
from instrumented_engine.config import LOAD_OPTIONS
from tracekit.cli.options import parse_settings
from tracekit.errors import TracekitError


def option(panel: str, help_text: str, *names: str, **others: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=panel, **others)


ModelName = Annotated[str, option("Model", "A Hugging Face name, a folder, or tiny-random.")]
Device = Annotated[str, option("Model", "auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, option("Model", "auto, float32, bfloat16 or float16.")]
TrustRemoteCode = Annotated[bool, option("Model", "Run the model's own code.", "--trust-remote-code")]
Compile = Annotated[bool, option("Model", "Pass the layers through torch.compile, as CUDA does anyway.", "--compile")]
FastPaths = Annotated[bool, option("Model", "Use our kernels and graphs, not only stock PyTorch.")]
Policy = Annotated[str | None, option("Engine", "decode_first (default), prefill_first or static.")]
TokenBudget = Annotated[int | None, option("Engine", "Tokens a step: 512, or any prompt if unchunked.")]
MaxSeqs = Annotated[int | None, option("Engine", "Requests running at once: 64.")]
BlockSize = Annotated[int | None, option("Engine", "Tokens in a KV block: 16.")]
NumBlocks = Annotated[int | None, option("Engine", "KV blocks: by default, from free memory.")]
ChunkedPrefill = Annotated[bool | None, option("Engine", "Split prompts to fit the budget: on.")]
PrefixCaching = Annotated[bool | None, option("Engine", "Reuse the KV of shared prefixes: on.")]
Disaggregate = Annotated[bool | None, option("Pools", "Run prefill and decode in a process each: off.")]
WorkerSettings = Annotated[
    list[str] | None, option("Pools", "This worker's own setting, device or cores. Repeatable.", metavar="NAME=VALUE")
]
LinkRate = Annotated[float | None, option("Pools", "Hold the link between them to this rate.")]
Detail = Annotated[str, typer.Option(help="full; steps for no per-token spans; changes for the smallest.")]
RunName = Annotated[str | None, typer.Option(help="Default: the trace's file name.")]
RotateMib = Annotated[float | None, option("Files", "Start a new file at this size.")]
RotateMinutes = Annotated[float | None, option("Files", "Start a new file at this age.")]
KeepGib = Annotated[float | None, option("Files", "Delete the oldest files beyond this size in all.")]
KeepHours = Annotated[
    float | None, option("Files", "Delete files this long after their last write; in a lake, by the spans' times.")
]
Compress = Annotated[bool, option("Files", "Write them with gzip.", "--compress")]


def chosen_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those fields of `EngineConfig` that were given, once they are known to be valid."""
    chosen = {field.name: arguments[field.name] for field in fields(EngineConfig) if arguments[field.name] is not None}
    EngineConfig(**chosen)
    return chosen


def load_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in LOAD_OPTIONS}


def chosen_pools(arguments: Mapping[str, Any], scenario_pools: Pools | None = None) -> Pools | None:
    """The flags, over whatever a scenario asks for."""
    base = scenario_pools or Pools()
    if not (bool(scenario_pools) if arguments["disaggregate"] is None else arguments["disaggregate"]):
        if arguments["prefill"] or arguments["decode"] or arguments["link_gbit_per_s"] is not None:
            raise TracekitError("--prefill, --decode and --link-gbit-per-s need --disaggregate")
        return None
    own = {}
    for role in ("prefill", "decode"):
        own[role] = {**load_options(arguments), **getattr(base, role), **parse_settings(arguments[role], f"--{role}")}
        if "cores" in own[role]:
            own[role]["cores"] = _cores(str(own[role]["cores"]))
    rate = base.link_gbit_per_s if arguments["link_gbit_per_s"] is None else arguments["link_gbit_per_s"]
    return Pools(prefill=own["prefill"], decode=own["decode"], link_gbit_per_s=rate)


def _cores(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*", text):
        raise TracekitError(f"cores must be like 0-3,8, not {text!r}")
    ranges = (list(map(int, part.split("-"))) for part in text.split(","))
    return [core for ends in ranges for core in range(ends[0], ends[-1] + 1)]
