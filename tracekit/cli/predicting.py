"""`tracekit whatif` and `tracekit sweep`."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import instrumented_engine as ie
import tracekit
from tracekit.cli import engine_options as flags
from tracekit.cli import options
from tracekit.cli.engine_setup import load_quietly, showing_progress
from tracekit.cli.run import INTERRUPTED
from tracekit.cli.selection import Selection, with_selection
from tracekit.cli.terminal import heading, say, show_command, show_json, show_list, show_table, warn
from tracekit.diagnosis.targets import Targets
from tracekit.errors import TracekitError
from tracekit.experiments.rerun import require_runnable, rerun
from tracekit.prediction import sweep as sweeps
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.prediction.incident import Incident
from tracekit.prediction.settings import Changes, spelled
from tracekit.present.numbers import amount, count, percent
from tracekit.present.predictions import prediction_rows
from tracekit.store.files import is_trace
from tracekit.trace import predictor

_REAL = "Real runs"
_SWEEP_COLUMNS = ("ttft_p50_ms", "ttft_p99_ms", "itl_p50_ms", "itl_p99_ms", "worst_gap_p99_ms")
_RANGE = re.compile(r"(\d+\.?\d*):(\d+\.?\d*):(\d{1,3})")


@with_selection
def whatif(
    trace: options.TracePath,
    selection: Selection,
    settings: options.Settings = None,
    recorded: options.Recorded = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the prediction as a trace.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """Predict a recorded load under other settings, by replaying it through the scheduler."""
    changes = Changes(options.parse_settings(settings, "--set"))
    if out:
        ie.TraceConfig(out)
        _refuse_to_overwrite_a_recording(out)
    measured = selection.open(trace)
    prediction = predictor(measured, options.parse_settings(recorded, "--recorded")).predict(
        changes.given, will_save=out is not None
    )
    if out:
        prediction.save(out)
    if as_json:
        show_json({**prediction.to_dict(), "trace": out and str(out)})
        return
    say(f"Predicted, not measured: {spelled(changes.given) or 'no change'}", "bold")
    warnings = list(prediction.warnings)
    if "refused" in prediction.metrics["statuses"]:
        say(warnings.pop(0), "yellow")
    source = "earlier prediction" if prediction.measured["predicted"] else "measured"
    show_table(["", source, "replay's error", "predicted", "range", ""], prediction_rows(prediction), left=(0, 5))
    say("The replay's error is with nothing changed. A figure is better or worse only if its whole range is.", "dim")
    show_list("Read with care", warnings)
    if out:
        heading(f"Wrote {out}. Next:")
        show_command(f"tracekit compare {shlex.join([trace, str(out)])}")


@with_selection
def sweep(
    trace: options.TracePath,
    selection: Selection,
    vary: Annotated[
        list[str],
        typer.Option(metavar="NAME=VALUES", help="A list, as 32,64,128, or FROM:TO:COUNT in equal ratios. Repeatable."),
    ],
    settings: options.Settings = None,
    recorded: options.Recorded = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the frontier in this HTML file.")] = None,
    slo_ttft_ms: options.TtftTarget = None,
    slo_tpot_ms: options.TpotTarget = None,
    slo_itl_ms: options.ItlTarget = None,
    real: Annotated[
        Path | None, flags.option(_REAL, "Run the engine, and keep the traces here.", metavar="FOLDER")
    ] = None,
    model: Annotated[str | None, flags.option(_REAL, "Default: the trace's.")] = None,
    device: Annotated[str, flags.option(_REAL, "auto, cpu, cuda or cuda:N.")] = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Try settings or rates over a range, predicted or for real: the frontier, the best within targets, and goodput."""
    varied = {name: _values(name, text) for name, text in options.split_pairs(vary, "--vary").items()}
    combinations = sweeps.grid(varied, options.parse_settings(settings, "--set"))
    targets = Targets(slo_ttft_ms, slo_tpot_ms, slo_itl_ms)
    if out and out.is_file() and is_trace(out):
        raise TracekitError(f"{out} is a trace; the chart would overwrite it")
    source = predictor(selection.open(trace), options.parse_settings(recorded, "--recorded"))
    if real:
        result = _run_all(source.incident, combinations, targets, real, model, device)
    else:
        result = sweeps.predicted_sweep(source, combinations, targets)
    if out:
        from tracekit.present.report.build import write_page  # Altair is slow to import.
        from tracekit.present.views.prediction import sweep_page

        write_page(sweep_page(result), f"Sweep of {source.incident.run}", out)
    if as_json:
        show_json(result.to_dict())
    else:
        _show_sweep(result, list(varied), out)


def _run_all(
    incident: Incident,
    combinations: list[dict[str, Any]],
    targets: Targets,
    folder: Path,
    name: str | None,
    device: str,
) -> tracekit.Sweep:
    paths = [folder / f"{spelled(settings).replace(' ', ',')}.jsonl" for settings in combinations]
    for settings, path in zip(combinations, paths, strict=True):
        require_runnable(incident, settings)
        _refuse_to_overwrite_a_recording(path)
    facts = incident.deployments[0].facts
    if not (name := name or facts.get("gen_ai.request.model")):
        raise TracekitError("the trace does not name its model, so give --model")
    model = load_quietly(name, device=device, dtype=facts.get("tracekit.model.dtype", "auto"))
    points, warnings = [], []
    for settings, path in zip(combinations, paths, strict=True):
        warn(f"Running {spelled(settings)}")
        with showing_progress(len(incident.requests) * Changes(settings).repeat) as progress:
            outcome = rerun(model, incident, settings, path, workers=({"device": device},) * 2, progress=progress)
        if outcome.failure:
            raise TracekitError(outcome.failure)
        if outcome.interrupted:
            raise typer.Exit(INTERRUPTED)
        slos = {f"slo_{latency}_ms": ms for latency, ms in targets.given.items()}
        (point,) = tracekit.recorded_sweep([tracekit.open(path)], **slos).points
        points.append(replace(point, settings=settings))
        if point.devices > 1 and model.device.type == "cpu":
            warnings = [
                "On a CPU each worker gets half of the cores, so two workers are no more hardware than one engine."
            ]
    if others := len(incident.deployments[0].requests) - len(incident.requests):
        warnings.append(f"These runs and their figures include {count(others, 'request')} from outside the selection.")
    return sweeps.sweep_of(points, targets, warnings)


def _refuse_to_overwrite_a_recording(path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        try:
            is_prediction = bool(tracekit.open(path).sql("SELECT bool_and(is_predicted) FROM instances").iloc[0, 0])
        except TracekitError:
            is_prediction = False
        if not is_prediction:
            raise TracekitError(f"{path} exists and is not a prediction, so it was left as it is")


def _values(name: str, text: str) -> list[Any]:
    if ":" not in text:
        return [options.parse_value(item.strip()) for item in text.split(",")]
    found = _RANGE.fullmatch(text)
    if not found or not all(float(number) > 0 for number in found.groups()):
        raise TracekitError(f"a range is FROM:TO:COUNT, all above 0, not {text!r}")
    spaced = np.geomspace(float(found[1]), float(found[2]), int(found[3]))
    is_whole = name not in ("rate", "link_gbit_per_s")
    return list(dict.fromkeys(round(number) if is_whole else float(f"{number:.3g}") for number in spaced))


def _show_sweep(result: tracekit.Sweep, varied: list[str], out: Path | None) -> None:
    say(sweeps.verdict(result), "bold")
    body = (
        (
            spelled({name: point.settings[name] for name in varied}),
            *(amount(name, figure(point.metrics, name)) for name in _SWEEP_COLUMNS),
            "" if point.attainment is None else percent(point.attainment),
            {True: "yes", False: "no", None: ""}[point.is_sustained],
            f"{refused:,} refused" if (refused := sweeps.refused(point)) else "frontier" * point.is_on_frontier,
        )
        for point in result.points
    )
    judged = ["in target" * bool(result.targets_ms), "sustained" * (result.points[0].is_sustained is not None)]
    headers = ["", *(HEADLINES[name] for name in _SWEEP_COLUMNS), *judged, ""]
    show_table(headers, body)
    if result.goodput:
        heading("Goodput: the most requests a second, per device, with 90% of them within target")
        show_table(["", ""], sweeps.goodput_rows(result))
    show_list("Read with care", result.warnings)
    if out:
        say(f"Wrote {out}.")
