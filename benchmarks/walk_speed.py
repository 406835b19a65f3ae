"""What a report and a click cost on a busy replica's trace, beside a shorter trace and an earlier version."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import tracekit
from benchmarks.processes import cost_of
from benchmarks.reporting import OUT, describe_machine, markdown_table
from benchmarks.steady_loads import num_requests_in, write_load
from tracekit.present.widgets.screen import Screen

_SEQS, _REPEATS = 256, 5
_INGEST = "import sys, tracekit; tracekit.ingest(sys.argv[1], db=sys.argv[2])"
_REPORT = "import sys, tracekit; tracekit.open(sys.argv[1]).report(sys.argv[2])"
_DIAGNOSE = "import sys, tracekit; tracekit.open(sys.argv[1]).diagnose()"


def main(
    minutes: float = 10,
    earlier: Annotated[Path | None, typer.Option(help="A checkout of the version to compare with.")] = None,
) -> None:
    OUT.mkdir(exist_ok=True)
    report, costs, clicks = OUT / "walk.html", {}, {}
    for length in (1, minutes):
        spans = OUT / "walk.jsonl"
        spans.unlink(missing_ok=True)
        write_load(spans, "tracekit", num_requests_in(length, _SEQS), _SEQS)
        with tracekit.open(store := _store(spans, "walk", None)) as trace:
            clicks[length] = _clicks(trace)
    if earlier:
        old_store = _store(spans, "walk-earlier", earlier)
        costs["`report`, earlier version"] = cost_of(_REPORT, old_store, report, code=earlier)
    costs |= {"`report`": cost_of(_REPORT, store, report), "`diagnose` alone": cost_of(_DIAGNOSE, store)}
    spans.unlink()

    print(f"{minutes:g} minutes on {describe_machine()}; the report is {report.stat().st_size / 1e6:.1f} MB\n")
    first_s = next(iter(costs.values())).cpu_s
    body = ((name, f"{cost.cpu_s:.1f}", f"{cost.cpu_s / first_s:.2f}") for name, cost in costs.items())
    print(markdown_table(["From a store", "CPU seconds", "ratio to the first row"], body), end="\n\n")
    pairs = ((name, short_s, clicks[minutes][name]) for name, short_s in clicks[1].items())
    lines = ((name, f"{short_s:.2f}", f"{long_s:.2f}", f"{long_s / short_s:.1f}") for name, short_s, long_s in pairs)
    print(markdown_table(["CPU seconds", "1 minute", f"{minutes:g} minutes", "ratio"], lines))


def _store(spans: Path, name: str, code: Path | None) -> Path:
    (store := OUT / f"{name}.duckdb").unlink(missing_ok=True)
    cost_of(_INGEST, spans, store, code=code)
    return store


def _clicks(trace: tracekit.Trace) -> dict[str, float]:
    """The kernel's side: all the questions that the page asks after each click."""
    screen: Screen = trace.walk().widget.children[1]
    request = trace.sql("SELECT *, (start_ns - (FROM _origin)) / 1e6 AS at_ms FROM requests").iloc[2000]
    number, at_ms = int(request.request_no), float(request.at_ms)
    step_no = int(trace.sql("SELECT min(step_no) AS step_no FROM tokens WHERE request_no = ?", [number]).step_no[0])
    close_up = ("of_window", [request.instance], at_ms, at_ms + 500)
    opening = [("of_request", number), close_up]
    questions: dict[str, list[tuple[Any, ...]]] = {
        "Click a request": [*opening, ("view", {"view": "request", "request": number})],
        "Click a gap": [("step", step_no), close_up],
        "Click a cohort": [*opening, ("view", {"view": "cohorts", "cohort": [64, 64]})],
        "Drag over ten seconds, with step 4 open": [*opening, ("view", {"view": "streams", "window": [2e4, 3e4]})],
    }
    for name in ("cohorts", "load", "streams", "kv", "pools", "time", "capacity", "roofline"):
        questions[f"Open `{name}` on the whole trace"] = [("view", {"view": name})]

    def cost_s(asked: list[tuple[Any, ...]]) -> float:
        return _median_cpu_s(lambda: [screen.answer(question, details) for question, *details in asked])

    return {click: cost_s(asked) for click, asked in questions.items()}


def _median_cpu_s(work: Callable[[], object]) -> float:
    def once() -> float:
        start_s = time.process_time()
        work()
        return time.process_time() - start_s

    return statistics.median(once() for _ in range(_REPEATS))


if __name__ == "__main__":
    typer.run(main)
