"""How fast the walk opens and answers on a million spans, beside parsing the same file into pandas."""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import typer

import tracekit
from benchmarks.reporting import OUT, describe_machine, markdown_table
from benchmarks.simulation import Costs, Simulation, make_limits
from tracekit.experiments.traffic import Traffic, merged
from tracekit.views.catalog import VIEWS
from tracekit.widgets.walk import Walk

_REPEATS = 5
_FACTS = {
    "tracekit.device.peak_flops": 4e14,
    "tracekit.device.peak_bytes_per_s": 3e12,
    "tracekit.model.parameters": 8 * 10**9,
    "tracekit.model.weight_bytes": 16 * 10**9,
    "tracekit.model.kv_bytes_per_token": 2**17,
}


def main(requests: int = 4900) -> None:
    spans, store, report = (OUT / f"large-{requests}{ending}" for ending in (".jsonl", ".duckdb", ".html"))
    if not spans.exists():
        _simulate(requests, spans)
    store.unlink(missing_ok=True)
    num_spans = tracekit.ingest(spans, db=store)
    script_s = _seconds(partial(_parse_into_pandas, spans))
    timings = {
        "`json.loads` into pandas, for scale": script_s,
        "Open the walk from the store": _median_seconds(lambda: tracekit.open(store).walk()),
        **_clicks(tracekit.open(store)),
    }
    tracekit.open(store).report(report)
    body = ((name, f"{seconds:.2f}", f"{seconds / script_s:.3f}") for name, seconds in timings.items())
    print(f"{num_spans:,} spans on {describe_machine()}; the report is {report.stat().st_size / 1e6:.1f} MB\n")
    print(markdown_table(["", "seconds", "ratio to the first row"], body))


def _simulate(num_requests: int, path: Path) -> None:
    traffic = Traffic(Costs().calibration(), seed=0)
    chats = traffic.chats(traffic.arrivals(num_requests, 10), (100, 300))
    documents = traffic.documents(traffic.arrivals(num_requests // 100, 1000), 60)
    path.parent.mkdir(parents=True, exist_ok=True)
    simulation = Simulation(make_limits(chunked_prefill=False, max_seqs=256)).run(merged(chats, documents))
    simulation.write(path, detail="full", facts=_FACTS)


def _parse_into_pandas(path: Path) -> pd.DataFrame:
    with path.open() as file:
        return pd.DataFrame(
            {**span, "attributes": {item["key"]: item["value"] for item in span["attributes"]}}
            for line in file
            for resource in json.loads(line)["resourceSpans"]
            for scope in resource["scopeSpans"]
            for span in scope["spans"]
        )


def _clicks(trace: tracekit.Trace) -> dict[str, float]:
    """From the click reaching the kernel to the new page being ready to send."""
    culprit_no = trace.blame().request_no[0]
    step_no = trace.sql("SELECT arg_max(step_no, busy_ns) AS worst FROM steps").worst[0]
    walk = trace.walk()

    def click(view: str, action: str) -> float:
        def once() -> float:
            walk._reset()
            _open(walk, view)
            return _seconds(partial(walk._act, action))

        return statistics.median(once() for _ in range(_REPEATS))

    timings = {
        "Click a gap": click("request", f"step:{step_no}"),
        "Click a culprit": click("request", f"request:{culprit_no}"),
        "Click a cohort": click("cohorts", "cohort:64:64"),
        "Brush a window, with step 4 open": click("streams", "window:100:160"),
    }
    walk._reset()
    for name in walk._names:
        timings[f"Open “{VIEWS[name].title}”"] = _median_seconds(partial(_open, walk, name))
    return timings


def _open(walk: Walk, view: str) -> None:
    walk._select(walk._selection, view)


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _median_seconds(work: Callable[[], object]) -> float:
    return statistics.median(_seconds(work) for _ in range(_REPEATS))


if __name__ == "__main__":
    typer.run(main)
