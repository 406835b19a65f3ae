"""How fast the walk opens and answers on a million spans, beside parsing the same file into pandas."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import typer

import tracekit
from benchmarks.large_traces import REQUESTS_PER_MILLION_SPANS, large_trace, parse_into_pandas
from benchmarks.reporting import OUT, describe_machine, markdown_table
from tracekit.present.views.catalog import VIEWS
from tracekit.present.widgets.walk import Walk

_REPEATS = 5


def main(requests: int = REQUESTS_PER_MILLION_SPANS) -> None:
    spans, store, report = large_trace(requests), OUT / "walk.duckdb", OUT / "walk.html"
    store.unlink(missing_ok=True)
    num_spans = tracekit.ingest(spans, db=store)
    script_s = _seconds(partial(parse_into_pandas, spans))
    timings = {
        "`json.loads` into pandas, for scale": script_s,
        "Open the walk from the store": _median_seconds(lambda: tracekit.open(store).walk()),
        **_clicks(tracekit.open(store)),
    }
    tracekit.open(store).report(report)
    body = ((name, f"{seconds:.2f}", f"{seconds / script_s:.3f}") for name, seconds in timings.items())
    print(f"{num_spans:,} spans on {describe_machine()}; the report is {report.stat().st_size / 1e6:.1f} MB\n")
    print(markdown_table(["", "seconds", "ratio to the first row"], body))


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
