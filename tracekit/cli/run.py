"""`tracekit run`: a scenario or a workload file, through the engine, into a trace."""

import shlex
import signal
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

import instrumented_engine as ie
from instrumented_engine.config import DEFAULT_MODEL
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.prefix_hashes import PrefixHasher
from tracekit.cli import engine_options as flags
from tracekit.cli import workload_options as load_flags
from tracekit.cli.engine_setup import calibrate_aloud, load_quietly, quieten_libraries, showing_progress
from tracekit.cli.options import AsJson
from tracekit.cli.terminal import say, show_command, show_json, show_table, warn
from tracekit.experiments.replay import replay
from tracekit.experiments.scenarios import SCENARIOS

INTERRUPTED = 130


def run(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The trace to write: .jsonl or .jsonl.gz.")],
    scenario: load_flags.ScenarioName = None,
    workload: load_flags.WorkloadFile = None,
    seed: load_flags.Seed = 0,
    first: load_flags.First = None,
    time_scale: load_flags.TimeScale = 1.0,
    length_scale: load_flags.LengthScale = 1.0,
    output_scale: load_flags.OutputScale = None,
    turns: load_flags.Turns = 1,
    turn_gap_s: load_flags.TurnGap = 2.0,
    tenants: load_flags.Tenants = None,
    noisy_tenant: load_flags.NoisyTenant = None,
    save_workload: load_flags.SaveWorkload = None,
    model: flags.ModelName = DEFAULT_MODEL,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    trust_remote_code: flags.TrustRemoteCode = False,
    compile: flags.Compile = False,
    fast_paths: flags.FastPaths = True,
    policy: flags.Policy = None,
    token_budget: flags.TokenBudget = None,
    max_seqs: flags.MaxSeqs = None,
    block_size: flags.BlockSize = None,
    num_blocks: flags.NumBlocks = None,
    chunked_prefill: flags.ChunkedPrefill = None,
    prefix_caching: flags.PrefixCaching = None,
    disaggregate: flags.Disaggregate = None,
    prefill: flags.WorkerSettings = None,
    decode: flags.WorkerSettings = None,
    link_gbit_per_s: flags.LinkRate = None,
    detail: flags.Detail = "full",
    run_name: flags.RunName = None,
    as_json: AsJson = False,
) -> None:
    """Run the engine on a scenario or a workload file, and record its spans."""
    arguments = dict(locals())
    # Everything that can be wrong without a model is found before one is loaded.
    chosen = flags.chosen_settings(arguments)
    trace = ie.TraceConfig(out, run_name, detail)  # type: ignore[arg-type]  # It checks `detail` itself.
    OtlpSettings.from_environment()
    PrefixHasher.from_environment()
    choice = load_flags.WorkloadChoice(arguments)
    flags.chosen_pools(arguments, ie.Pools() if scenario else None)

    load = cache(lambda: load_quietly(model, **flags.load_options(arguments)))
    plan = choice.plan(lambda: calibrate_aloud(load()))
    pools = flags.chosen_pools(arguments, plan.pools)
    if pools:
        load.cache_clear()  # Each worker loads its own.
        quieten_libraries(model)
    loaded = model if pools else load()
    requests, settings = plan.workload, _combine(plan.settings, chosen)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with showing_progress(len(requests)) as progress:
        config = ie.EngineConfig(**settings)
        outcome = replay(loaded, config, requests, trace, pools=pools, gc_pause_ns=plan.gc_pause_ns, progress=progress)

    if outcome.first_refusal:
        warn(f"warning: {outcome.statuses['refused']:,} refused; for the first, {outcome.first_refusal}")
    if as_json:
        report = {"statuses": outcome.statuses, "interrupted": outcome.interrupted, "settings": settings}
        show_json({"trace": str(out), **report, "targets": plan.targets_ms})
    else:
        show_outcome(outcome.statuses, outcome.interrupted, out, plan.targets_ms)
        if save_workload:
            say("To run the same load again, with settings to vary:")
            replay_flags = {"model": model, "workload": save_workload, **settings}
            if pools:
                replay_flags |= {"disaggregate": True, "link_gbit_per_s": pools.link_gbit_per_s}
            show_command(f"tracekit run {as_flags(replay_flags)} --out again.jsonl")
    if outcome.failure:
        raise ie.EngineError(f"{outcome.failure}; the trace holds what came before")
    if outcome.interrupted:
        raise typer.Exit(INTERRUPTED)


def scenarios() -> None:
    """List the scenarios that `run` and `load` take."""
    body = ((name, (build.__doc__ or "").replace("`", "")) for name, build in SCENARIOS.items())
    show_table(["scenario", "load"], body, left=(0, 1))


def as_flags(settings: dict[str, Any]) -> str:
    words = []
    for name, setting in settings.items():
        if setting is None:
            continue
        flag = name.replace("_", "-")
        words += (
            [f"--{flag}" if setting else f"--no-{flag}"] if isinstance(setting, bool) else [f"--{flag}", str(setting)]
        )
    return shlex.join(words)


def _combine(scenario_settings: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """A scenario's budget was set for its own chunking mode, and would defeat a switch to the other."""
    settings = dict(scenario_settings)
    scenario_chunks = settings.get("chunked_prefill", True)
    if chosen.get("chunked_prefill", scenario_chunks) != scenario_chunks:
        settings.pop("token_budget", None)
    return settings | chosen


def show_outcome(statuses: Mapping[str, int], interrupted: bool, out: Path, targets_ms: dict[str, float]) -> None:
    counts = ", ".join(f"{number:,} {status}" for status, number in statuses.items()) or "no requests"
    say(f"{'Interrupted. ' * interrupted}Wrote {out} ({counts}). Next:")
    show_command(f"tracekit diagnose {shlex.quote(str(out))} {as_flags(targets_ms)}".rstrip())
