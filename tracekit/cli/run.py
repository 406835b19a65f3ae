"""`tracekit run`: a scenario or a workload file, through the engine, into a trace."""

import shlex
import signal
from pathlib import Path
from typing import Annotated, Any

import typer

import instrumented_engine as ie
from instrumented_engine.config import DEFAULT_MODEL
from tracekit.cli.engine_setup import calibrate_aloud, load_quietly, showing_progress
from tracekit.cli.options import AsJson
from tracekit.cli.terminal import say, show_command, show_json, show_table, warn
from tracekit.errors import TracekitError
from tracekit.experiments.replay import Outcome, replay
from tracekit.experiments.scenarios import SCENARIOS, Scenario
from tracekit.experiments.traffic import Traffic
from tracekit.workloads.files import read_workload
from tracekit.workloads.jsonl_layout import write_workload
from tracekit.workloads.request import reshape

_INTERRUPTED = 130


def _option(panel: str, help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel=panel)


def run(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The trace to write: .jsonl or .jsonl.gz.")],
    scenario: Annotated[str | None, _option("Load", "A name from: tracekit scenarios.")] = None,
    workload: Annotated[Path | None, _option("Load", "Azure CSV, Mooncake JSONL, or JSONL of prompts.")] = None,
    seed: Annotated[int, _option("Load", "Varies a scenario's lengths and arrivals.")] = 0,
    first: Annotated[int | None, _option("Load", "Take only the first N requests.")] = None,
    time_scale: Annotated[float, _option("Load", "Multiply arrival times; 2 halves the rate.")] = 1.0,
    length_scale: Annotated[float, _option("Load", "Multiply prompt and output lengths.")] = 1.0,
    output_scale: Annotated[float | None, _option("Load", "Multiply output lengths by this instead.")] = None,
    save_workload: Annotated[Path | None, _option("Load", "Write the resulting workload, to replay it.")] = None,
    model: Annotated[str, _option("Model", "A Hugging Face name, a folder, or tiny-random.")] = DEFAULT_MODEL,
    device: Annotated[str, _option("Model", "auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str, _option("Model", "auto, float32, bfloat16 or float16.")] = "auto",
    trust_remote_code: Annotated[bool, _option("Model", "Run the model's own code.", "--trust-remote-code")] = False,
    policy: Annotated[str | None, _option("Engine", "decode_first (default), prefill_first or static.")] = None,
    token_budget: Annotated[int | None, _option("Engine", "Tokens a step: 512, or any prompt if unchunked.")] = None,
    max_seqs: Annotated[int | None, _option("Engine", "Requests running at once: 64.")] = None,
    block_size: Annotated[int | None, _option("Engine", "Tokens in a KV block: 16.")] = None,
    num_blocks: Annotated[int | None, _option("Engine", "KV blocks: by default, from free memory.")] = None,
    chunked_prefill: Annotated[bool | None, _option("Engine", "Split prompts to fit the budget: on.")] = None,
    prefix_caching: Annotated[bool | None, _option("Engine", "Reuse the KV of shared prefixes: on.")] = None,
    detail: Annotated[str, typer.Option(help="full, or steps for no per-token spans.")] = "full",
    run_name: Annotated[str | None, typer.Option(help="Default: the trace's file name.")] = None,
    as_json: AsJson = False,
) -> None:
    """Run the engine on a scenario or a workload file, and record its spans."""
    flags: dict[str, Any] = {
        "policy": policy,
        "token_budget": token_budget,
        "max_seqs": max_seqs,
        "block_size": block_size,
        "num_blocks": num_blocks,
        "chunked_prefill": chunked_prefill,
        "prefix_caching": prefix_caching,
    }
    chosen = {name: setting for name, setting in flags.items() if setting is not None}
    shape: dict[str, Any] = {
        "first": first,
        "time_scale": time_scale,
        "input_scale": length_scale,
        "output_scale": length_scale if output_scale is None else output_scale,
    }
    # Everything that can be wrong without a model is found before one is loaded.
    ie.EngineConfig(**chosen)
    trace = ie.TraceConfig(out, run_name, detail)  # type: ignore[arg-type]  # It checks `detail` itself.
    _check_sources(scenario, workload, out, save_workload)
    from_file = reshape(read_workload(workload) if workload else [], **shape)

    loaded = load_quietly(model, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    plan = SCENARIOS[scenario](Traffic(calibrate_aloud(loaded), seed)) if scenario else Scenario(from_file, {})
    requests = reshape(plan.workload, **shape) if scenario else from_file
    settings = _combine(plan.settings, chosen)
    if save_workload:
        write_workload(requests, save_workload)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with showing_progress(len(requests)) as progress:
        config = ie.EngineConfig(**settings)
        outcome = replay(loaded, config, requests, trace, gc_pause_ns=plan.gc_pause_ns, progress=progress)

    if outcome.first_refusal:
        warn(f"warning: {outcome.statuses['refused']:,} refused; for the first, {outcome.first_refusal}")
    if as_json:
        report = {"statuses": outcome.statuses, "interrupted": outcome.interrupted, "settings": settings}
        show_json({"trace": str(out), **report, "targets": plan.targets_ms})
    else:
        _show_outcome(outcome, out, plan.targets_ms)
        if save_workload:
            say("To run the same load again, with settings to vary:")
            replay_flags = {"model": model, "workload": save_workload, **settings}
            show_command(f"tracekit run {as_flags(replay_flags)} --out again.jsonl")
    if outcome.interrupted:
        raise typer.Exit(_INTERRUPTED)


def scenarios() -> None:
    """List the scenarios that `run` takes."""
    body = ((name, (build.__doc__ or "").replace("`", "")) for name, build in SCENARIOS.items())
    show_table(["scenario", "load"], body, left=(0, 1))


def as_flags(settings: dict[str, Any]) -> str:
    words = []
    for name, setting in settings.items():
        flag = name.replace("_", "-")
        words += (
            [f"--{flag}" if setting else f"--no-{flag}"] if isinstance(setting, bool) else [f"--{flag}", str(setting)]
        )
    return shlex.join(words)


def _check_sources(scenario: str | None, workload: Path | None, out: Path, save_workload: Path | None) -> None:
    if (scenario is None) == (workload is None):
        raise TracekitError("give either --scenario or --workload; for the scenarios, run: tracekit scenarios")
    if scenario is not None and scenario not in SCENARIOS:
        raise TracekitError(f"there is no scenario {scenario!r}; there are {', '.join(SCENARIOS)}")
    paths = [path.resolve() for path in (workload, out, save_workload) if path]
    if len(set(paths)) < len(paths):
        raise TracekitError("--workload, --out and --save-workload must be different files")


def _combine(scenario_settings: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """A scenario's budget was set for its own chunking mode, and would defeat a switch to the other."""
    settings = dict(scenario_settings)
    scenario_chunks = settings.get("chunked_prefill", True)
    if chosen.get("chunked_prefill", scenario_chunks) != scenario_chunks:
        settings.pop("token_budget", None)
    return settings | chosen


def _show_outcome(outcome: Outcome, out: Path, targets_ms: dict[str, float]) -> None:
    statuses = ", ".join(f"{number:,} {status}" for status, number in outcome.statuses.items()) or "no requests"
    say(f"{'Interrupted. ' * outcome.interrupted}Wrote {out} ({statuses}). Next:")
    show_command(f"tracekit diagnose {shlex.quote(str(out))} {as_flags(targets_ms)}".rstrip())
