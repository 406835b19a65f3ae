"""`tracekit plan`."""

from typing import Annotated

import typer

from tracekit.cli import options
from tracekit.cli.reports import show_latencies
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import say, show_json, show_list
from tracekit.prediction.goodput import ATTAINMENT
from tracekit.prediction.settings import Changes
from tracekit.present.predictions import plan_sentences


@with_selection
def plan(
    trace: options.TracePath,
    selection: Selection,
    rate: Annotated[float, typer.Option(help="The load to plan for, as a multiple of the recorded one.")] = 1,
    slo_ttft_ms: options.TtftTarget = None,
    slo_tpot_ms: options.TpotTarget = None,
    slo_itl_ms: options.ItlTarget = None,
    within_target: Annotated[
        float, typer.Option(help="The share of requests that must meet them.", rich_help_panel=options.TARGETS)
    ] = ATTAINMENT,
    settings: options.Settings = None,
    recorded: options.Recorded = None,
    as_json: options.AsJson = False,
) -> None:
    """Find the fewest replicas, and their settings, that sustain a multiple of this load within the targets."""
    fixed = dict(Changes(options.parse_settings(settings, "--set")).given)
    if "rate" in fixed:
        raise typer.BadParameter("give the rate as --rate", param_hint="--set")
    found = selection.open(trace).plan(
        rate=rate,
        slo_ttft_ms=slo_ttft_ms,
        slo_tpot_ms=slo_tpot_ms,
        slo_itl_ms=slo_itl_ms,
        within_target=within_target,
        recorded=options.parse_settings(recorded, "--recorded"),
        **fixed,
    )
    if as_json:
        show_json(found.to_dict())
        return
    answer, *details = plan_sentences(found)
    say(answer, "bold")
    for sentence in details:
        say(sentence)
    say()
    show_latencies(found.metrics)
    show_list("Read with care", found.warnings)
