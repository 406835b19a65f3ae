"""`ingest` and `diagnose` on one and ten million spans, beside parsing the same file into pandas."""

import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import typer

from benchmarks.large_traces import REQUESTS_PER_MILLION_SPANS, large_trace
from benchmarks.processes import TRACEKIT, Cost, cost_of
from benchmarks.reporting import OUT, describe_machine, markdown_table

_SCRIPT = "import sys, pathlib, benchmarks.large_traces as t; t.parse_into_pandas(pathlib.Path(sys.argv[1]))"


def main(rounds: int = 3, millions: int = 10) -> None:
    """Each figure is a whole new process, imports included."""
    size = REQUESTS_PER_MILLION_SPANS
    with ProcessPoolExecutor(1) as pool:  # Gives the simulation's memory back.
        plain, backlog, large = pool.map(large_trace, (size, size, millions * size), (256, 4, 256))
    turns = [(cost_of(_SCRIPT, plain), *_ingest_and_diagnose(plain)) for _ in range(rounds)]
    script, ingest, diagnose = (sorted(costs)[len(costs) // 2] for costs in zip(*turns, strict=True))
    costs = {"`json.loads` into pandas": script, "`ingest`": ingest, "`diagnose` from the store": diagnose}
    costs["That script with the garbage collector off"] = cost_of(f"import gc; gc.disable(); {_SCRIPT}", plain)
    for label, path in (("thousands queued", backlog), (f"{millions} times the spans", large)):
        costs |= zip((f"`ingest`, {label}", f"`diagnose`, {label}"), _ingest_and_diagnose(path), strict=True)

    spans = json.loads(ingest.output)["spans"]
    print(f"{spans:,} spans in {plain.stat().st_size / 1e6:.0f} MB, on {describe_machine()}\n")
    body = (
        (n, f"{c.seconds:.1f}", f"{c.seconds / script.seconds:.2f}", f"{c.peak_mb / 1e3:.2f}") for n, c in costs.items()
    )
    print(markdown_table(["", "seconds", "ratio to the first row", "peak GB"], body))


def _ingest_and_diagnose(spans: Path) -> tuple[Cost, Cost]:
    store = OUT / "analysis.duckdb"
    store.unlink(missing_ok=True)
    return cost_of(TRACEKIT, "ingest", spans, "--db", store, "--json"), cost_of(TRACEKIT, "diagnose", store, "--json")


if __name__ == "__main__":
    typer.run(main)
