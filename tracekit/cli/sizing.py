"""The commands for planning capacity."""

from pathlib import Path
from typing import Annotated, Any

import typer

from instrumented_engine.config import DEFAULT_MODEL
from tracekit.analysis.capacity.demand import workload_capacity
from tracekit.analysis.capacity.kv_size import kv_size
from tracekit.analysis.capacity.model_config import read_model_config
from tracekit.analysis.capacity.supply import headroom_labels
from tracekit.cli.options import AsJson
from tracekit.cli.reports import show_latencies
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import heading, say, show_json, show_list, show_table
from tracekit.diagnosis.facts import PREDICTED
from tracekit.errors import TracekitError
from tracekit.formats.workloads.files import read_workload
from tracekit.present.numbers import count, duration, percent, period, size
from tracekit.present.sentences import word
from tracekit.store.files import is_trace

# Below this share of both peaks, neither arithmetic nor memory is what limits a step.
_NEAR_ROOF_SHARE = 0.5


@with_selection
def capacity(
    source: Annotated[str, typer.Argument(metavar="TRACE_OR_WORKLOAD", help="A trace, or a workload file.")],
    selection: Selection,
    as_json: AsJson = False,
) -> None:
    """Show the load in tokens, overall and over time, and the headroom of prefill and of decode."""
    if is_trace(Path(source)):
        report = selection.open(source).capacity()
    elif selection.flags:
        raise TracekitError(f"{source} is not a trace, so {selection.flags[0]} does not apply")
    else:
        report = workload_capacity(read_workload(Path(source)))
    if as_json:
        show_json(report)
        return
    if report.get("predicted"):
        say(word(PREDICTED), "bold")
    _show_demand(report)
    if report["source"] == "trace":
        _show_supply(report)
    _show_windows(report)
    show_list("This cannot tell", report["cannot_tell"])


def kv(
    model: Annotated[
        str, typer.Option(help="A Hugging Face name, a model's folder, or its config.json.")
    ] = DEFAULT_MODEL,
    context: Annotated[int | None, typer.Option(help="Tokens in a sequence. Default: the model's most.")] = None,
    memory_gib: Annotated[float | None, typer.Option(help="Memory left for KV after the weights.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16, float16, fp8 or int8. Default: the config's.")
    ] = None,
    block_size: Annotated[int, typer.Option(help="Tokens in a block.")] = 16,
    as_json: AsJson = False,
) -> None:
    """Work out KV bytes per token, and how many sequences fit, without loading weights."""
    report = kv_size(
        read_model_config(model), dtype=dtype, context_tokens=context, memory_gib=memory_gib, block_size=block_size
    )
    if as_json:
        show_json({"model": model, **report})
        return
    say(
        f"{model} keeps {size(report['bytes_per_token'])} of KV a token, "
        f"in {report['dtype']} over {report['layers']} layers.",
        "bold",
    )
    say(f"A sequence of {report['context_tokens']:,} tokens takes {size(report['bytes_per_sequence'])}.")
    if memory_gib is None:
        say("Add --memory-gib to see how many fit.", "dim")
    else:
        say(
            f"{memory_gib:g} GiB holds {count(report['sequences'], 'such sequence')}: "
            f"{report['num_blocks']:,} blocks of {block_size}."
        )
    if report["bytes_per_sequence"] < report["bytes_per_sequence_without_windows"]:
        fitting = "" if memory_gib is None else f", and fits {report['sequences_without_windows']:,}"
        say(
            f"That counts on {report['sliding_layers']} layers keeping only their "
            f"window of {report['sliding_window']:,} "
            f"tokens. An engine that keeps everything, as ours does, needs "
            f"{size(report['bytes_per_sequence_without_windows'])} a sequence{fitting}."
        )


def _number(value: float | None, decimals: int = 1) -> str:
    return "unknown" if value is None else f"{value:,.{decimals}f}"


def _share(value: float | None) -> str:
    return "unknown" if value is None else percent(value)


def _show_demand(report: dict[str, Any]) -> None:
    covered = period(report["duration_s"] - report["idle_s"], report["idle_s"])
    rate = f"{covered}: {_number(report['requests_per_s'], 2)} a second"
    say(f"{count(report['requests'], 'request')} {rate if report['duration_s'] else 'at one moment'}", "bold")
    columns = ("total", "min", "p50", "p90", "p99", "max")
    body = (
        (
            side,
            _number(report[f"{side}_tokens_per_s"]),
            *(_number((report[f"{side}_tokens"] or {}).get(column), 0) for column in columns),
        )
        for side in ("input", "output")
    )
    show_table(["tokens", "per second", *columns], body)
    if reuse := report.get("prefix_reuse"):
        say(
            f"An unbounded prefix cache could supply {reuse['reusable_tokens']:,} input tokens "
            f"({percent(reuse['reusable_share'])})."
        )


def _show_supply(report: dict[str, Any]) -> None:
    heading(f"Served: {_number(report['served_output_tokens_per_s'])} output tokens/s")
    show_latencies(report)
    say(
        f"Concurrent decodes: mean {_number(report['mean_decodes'])}, peak {_number(report['peak_decodes'], 0)}. "
        f"KV use: mean {_share(report['mean_kv_share'])}, peak {_share(report['peak_kv_share'])}."
    )
    headroom = report["headroom"]
    heading("Headroom, estimated")
    body = (
        (label, _number(one["needed_tokens_per_s"]), _number(one["top_tokens_per_s"]), _share(one["engine_share"]))
        for phase, label in headroom_labels(headroom).items()
        if (one := headroom[phase])
    )
    show_table(["", "tokens/s needed", "with the engine to itself", "share of the engine"], body)
    say("Prefill and decode share one engine: as their shares near 100% together, the queue grows.", "dim")
    if report["roofline"]:
        heading("The median step against the device's measured peaks")
        show_table(
            ["step", "GFLOP/s", "of peak", "GB/s", "of peak", "bound by"],
            map(_roofline_row, report["roofline"]),
            left=(0, 5),
        )


def _roofline_row(kind: dict[str, Any]) -> tuple[str, ...]:
    is_near = max(kind["compute_share"], kind["bandwidth_share"]) >= _NEAR_ROOF_SHARE
    return (
        kind["kind"],
        _number(kind["flops"] / 1e9),
        percent(kind["compute_share"]),
        _number(kind["bytes_per_s"] / 1e9),
        percent(kind["bandwidth_share"]),
        kind["nearer_roof"] if is_near else f"overhead, then {kind['nearer_roof']}",
    )


def _show_windows(report: dict[str, Any]) -> None:
    def cells(window: dict[str, Any]) -> list[str]:
        demand = [_number(window[f"{name}_per_s"]) for name in ("requests", "input_tokens", "output_tokens")]
        if report["source"] != "trace":
            return demand
        latencies = [duration(window[name]["p99"] * 1e6) if window[name] else "-" for name in ("ttft_ms", "itl_ms")]
        if window["peak_decodes"] is None:
            return [*demand, "-", "-", *latencies]
        return [*demand, str(window["peak_decodes"]), _share(window["peak_kv_share"]), *latencies]

    if report["duration_s"]:
        heading("Over time")
        engine = ["decodes", "KV", "TTFT p99", "ITL p99"] if report["source"] == "trace" else []
        body = ([f"{window['start_s']:,.1f} s", *cells(window)] for window in report["windows"])
        show_table(["from", "requests/s", "in/s", "out/s", *engine], body, left=())
