"""`tracekit demo`: a stall, its culprit, the fix, and the price of the fix."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import instrumented_engine as ie
import tracekit
from instrumented_engine.config import DEFAULT_MODEL, TINY_MODEL
from instrumented_engine.errors import ModelUnavailable
from tracekit.cli.diagnosis_report import show_finding
from tracekit.cli.engine_setup import calibrate_aloud, load_quietly, showing_progress
from tracekit.cli.fleet_demo import tell_fleet_story
from tracekit.cli.run import INTERRUPTED, as_flags
from tracekit.cli.terminal import heading, say, show_command, show_json, show_list, show_table, warn
from tracekit.experiments.fleet.faults import FAULTS
from tracekit.experiments.replay import replay
from tracekit.experiments.scenarios import balanced, prefill_interference
from tracekit.experiments.traffic import Traffic
from tracekit.formats.workloads.jsonl_layout import write_workload
from tracekit.formats.workloads.request import Workload
from tracekit.prediction.headlines import HEADLINES, figure
from tracekit.present.numbers import amount, count, duration
from tracekit.store.database import row, value
from tracekit.trace import connection

if TYPE_CHECKING:
    from instrumented_engine.model.loading import Model


def demo(
    model: Annotated[str | None, typer.Option(help=f"Default: {DEFAULT_MODEL}.")] = None,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the traces go.")] = Path("tracekit-demo"),
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document instead of the story.")] = False,
    fleet: Annotated[bool, typer.Option("--fleet", help="Find a fault among replicas behind a router.")] = False,
    fault: Annotated[str | None, typer.Option(help=f"With --fleet: {', '.join(FAULTS)}. Default: the first.")] = None,
) -> None:
    """Watch a long prompt stall a real model's streams, find the culprit, and fix it."""
    if fault is not None and not fleet:
        raise tracekit.TracekitError("--fault needs --fleet")
    if fleet and model not in (None, TINY_MODEL):
        raise tracekit.TracekitError(f"--fleet runs {TINY_MODEL}, so that its replicas fit any machine; omit --model")
    if fleet:
        tell_fleet_story(next(iter(FAULTS)) if fault is None else fault, out, as_json=as_json)
        return
    tell_story(load_quietly(model) if model else _default_or_tiny(), out, out / "report.html", as_json=as_json)


def tell_story(loaded: "Model", out: Path, report_path: Path | None, *, as_json: bool = False) -> tracekit.Diagnosis:
    """Writes unchunked.jsonl and chunked.jsonl in `out`, and returns the diagnosis of the first."""
    traffic = Traffic(calibrate_aloud(loaded), seed=0)
    scenario = prefill_interference(traffic)
    before_path, after_path = out / "unchunked.jsonl", out / "chunked.jsonl"
    write_workload(scenario.workload, out / "workload.jsonl")
    narrate = warn if as_json else heading

    narrate(f"1. Long prompts arrive among streaming chats on {loaded.name}, with chunked prefill off")
    before = _record(loaded, scenario.settings, scenario.workload, before_path)
    diagnosis = before.diagnose()
    if not as_json:
        _show_verdict(diagnosis)

    fix = _fix(diagnosis, traffic)
    prediction = before.whatif(**fix)
    narrate(f"2. The same load again, with {as_flags(fix)}")
    after = _record(loaded, scenario.settings | fix, scenario.workload, after_path)
    comparison = before.compare(after)
    if report_path:
        before.report(report_path)
    if as_json:
        traces = {"report": str(report_path), "before": str(before_path), "after": str(after_path)}
        results: dict[str, Any] = {"diagnosis": diagnosis, "comparison": comparison, "prediction": prediction}
        show_json({"model": loaded.name, **traces, **{name: result.to_dict() for name, result in results.items()}})
        return diagnosis
    _show_trade(before, after)
    show_list("Read with care", comparison.caveats)
    if report_path:
        _show_next(before, before_path, after_path, report_path)
    _show_prediction(prediction, comparison)
    return diagnosis


def _fix(diagnosis: tracekit.Diagnosis, traffic: Traffic) -> dict[str, Any]:
    for finding in diagnosis.findings:
        if finding.cause == "prefill_interference" and finding.settings:  # More replicas are no setting of one engine.
            return finding.settings
    return {"chunked_prefill": True, "token_budget": balanced(traffic)["token_budget"]}


def _show_prediction(prediction: tracekit.Prediction, comparison: tracekit.Comparison) -> None:
    heading("3. What the first trace alone predicted, next to the real rerun")
    if comparison.caveats:
        say('The errors include what "Read with care" lists above, which the first trace could not know.')
    body = []
    for change in (change for name in HEADLINES for change in comparison.metrics if change.metric == name):
        predicted = figure(prediction.metrics, change.metric)
        error = f"{predicted / change.after - 1:+.0%}" if predicted and change.after else ""
        body.append(
            (change.label, *(amount(change.metric, n) for n in (change.before, predicted, change.after)), error)
        )
    show_table(["", "before", "predicted", "real rerun", "error"], body)


def _default_or_tiny() -> "Model":
    try:
        return load_quietly(DEFAULT_MODEL)
    except ModelUnavailable:
        warn(
            f"{DEFAULT_MODEL} is not cached and could not be downloaded. Falling back to a tiny model with "
            "random weights: its text is noise, but its timings are real."
        )
        return load_quietly(TINY_MODEL)


def _record(model: "Model", settings: dict[str, Any], workload: Workload, path: Path) -> tracekit.Trace:
    with showing_progress(len(workload)) as progress:
        outcome = replay(model, ie.EngineConfig(**settings), workload, ie.TraceConfig(path), progress=progress)
    if outcome.interrupted:
        warn(f"Interrupted. The spans so far are in {path}.")
        raise typer.Exit(INTERRUPTED)
    return tracekit.open(path)


def _show_verdict(diagnosis: tracekit.Diagnosis) -> None:
    if not diagnosis.findings:
        say(diagnosis.verdict)
        return
    first, *others = diagnosis.findings
    say(f"Verdict: {first.cause}. {first.summary}", "yellow")
    show_finding(first, with_summary=False)
    for finding in others:
        say(f"Also {finding.cause}: {finding.summary}")


def _show_trade(before: tracekit.Trace, after: tracekit.Trace) -> None:
    query = """
        SELECT
            max(worst_gap_ns) AS worst_gap_ns,
            max(input_tokens) AS tokens,
            arg_max(ttft_ns, input_tokens) AS ttft_ns,
            (SELECT count(gap_ns) FROM tokens JOIN steps USING (step_no) WHERE prompt_tokens > 0) AS mixed_gaps
        FROM requests
    """
    old, new = row(connection(before), query), row(connection(after), query)
    for what, name in (
        ("the worst freeze of a stream", "worst_gap_ns"),
        (f"the TTFT of the {old['tokens']:,}-token prompt", "ttft_ns"),
    ):
        verdict, style = ("Better", "green") if new[name] < old[name] else ("Worse", "red")
        say(f"{verdict}: {what} went from {duration(old[name])} to {duration(new[name])}.", style)
    say(
        f"The prompts' work is spread out, not removed: {count(new['mixed_gaps'], 'token')} shared a step with a "
        f"prompt, against {old['mixed_gaps']:,} before."
    )


def _show_next(before: tracekit.Trace, before_path: Path, after_path: Path, report_path: Path) -> None:
    victim = value(connection(before), "SELECT request_id FROM requests ORDER BY worst_gap_ns DESC NULLS LAST LIMIT 1")
    old, new = shlex.quote(str(before_path)), shlex.quote(str(after_path))
    heading("What to open next")
    say(f"{report_path} in a browser, for the stall in charts. Or:")
    for command in (
        f"lab {old}",
        f"diagnose {old}",
        f"requests {old} --id {victim}",
        f"blame {old}",
        f"compare {old} {new}",
        f"sweep {old} --set chunked_prefill=true --vary token_budget=16:256:5",
        "scenarios",
    ):
        show_command(f"tracekit {command}")
