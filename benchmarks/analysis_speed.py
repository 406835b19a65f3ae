"""`ingest` and `diagnose` on one and ten million spans, beside parsing the same file into pandas."""

import json
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import typer

from benchmarks.large_traces import REQUESTS_PER_MILLION_SPANS, large_trace
from benchmarks.reporting import OUT, describe_machine, markdown_table

_SCRIPT = "import sys, pathlib, benchmarks.large_traces as t; t.parse_into_pandas(pathlib.Path(sys.argv[1]))"
# Linux reports this for the program alone; the usual figure includes whatever started it.
_PEAK = "import atexit, sys; atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); "
_COMMAND = "import tracekit.cli; tracekit.cli.main()"


class Cost(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def main(rounds: int = 3, millions: int = 10) -> None:
    """Each figure is a whole new process, imports included."""
    size = REQUESTS_PER_MILLION_SPANS
    with ProcessPoolExecutor(1) as pool:  # Gives the simulation's memory back.
        plain, backlog, large = pool.map(large_trace, (size, size, millions * size), (256, 4, 256))
    turns = [(_run(_SCRIPT, plain), *_ingest_and_diagnose(plain)) for _ in range(rounds)]
    script, ingest, diagnose = (sorted(costs)[len(costs) // 2] for costs in zip(*turns, strict=True))
    costs = {"`json.loads` into pandas": script, "`ingest`": ingest, "`diagnose` from the store": diagnose}
    costs["That script with the garbage collector off"] = _run(f"import gc; gc.disable(); {_SCRIPT}", plain)
    for label, path in (("thousands queued", backlog), (f"{millions} times the spans", large)):
        costs |= zip((f"`ingest`, {label}", f"`diagnose`, {label}"), _ingest_and_diagnose(path), strict=True)

    spans = json.loads(ingest.output)["spans"]
    print(f"{spans:,} spans in {plain.stat().st_size / 1e6:.0f} MB, on {describe_machine()}\n")
    body = ((n, f"{c.seconds:.1f}", f"{c.seconds / script.seconds:.2f}", f"{c.peak_gb:.2f}") for n, c in costs.items())
    print(markdown_table(["", "seconds", "ratio to the first row", "peak GB"], body))


def _ingest_and_diagnose(spans: Path) -> tuple[Cost, Cost]:
    store = OUT / "analysis.duckdb"
    store.unlink(missing_ok=True)
    return _run(_COMMAND, "ingest", spans, "--db", store, "--json"), _run(_COMMAND, "diagnose", store, "--json")


def _run(program: str, *arguments: str | Path) -> Cost:
    start_s = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _PEAK + program, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    peak_kib = int(done.stderr.split("VmHWM:")[1].split()[0])
    return Cost(time.perf_counter() - start_s, peak_kib * 1024 / 1e9, done.stdout)


if __name__ == "__main__":
    typer.run(main)
