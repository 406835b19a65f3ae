"""What a lake of 16 busy replicas costs to fill and to ask, beside a tenth of it."""

import json
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import typer

from benchmarks.processes import TRACEKIT, Cost, cost_of
from benchmarks.reporting import OUT, markdown_table
from benchmarks.steady_loads import STEP_NS, num_requests_in, simulate

_REPLICAS = 16
_SLOWDOWN, _SLOW_STEPS = 2, 1500
_ID = re.compile(rb'("(?:traceId|spanId|parentSpanId)":")[0-9a-f]')


def main(minutes: float = 15, rounds: int = 3) -> None:
    """The span files are kept for next time."""
    tenth, whole = (_measure(share * minutes, rounds) for share in (0.1, 1))
    body = [
        [name, *(f"{s:.1f}" for s in (few.cpu_s, many.cpu_s)), f"{many.cpu_s / few.cpu_s:.2f}", f"{many.peak_mb:.0f}"]
        for (name, few), many in zip(tenth.items(), whole.values(), strict=True)
    ]
    print(markdown_table(["", "A tenth: CPU s", "All: CPU s", "Ratio", "Peak MB"], body))
    replica_minutes = _REPLICAS * minutes
    print(f"\nOne core takes in {60 * replica_minutes / whole['`ingest`'].cpu_s:.0f} replicas in real time.")
    for name, folder in {
        "span files": _span_files(minutes),
        **{one.name: one for one in _lake(minutes).glob("*/")},
    }.items():
        files = [file for file in folder.rglob("*") if file.is_file()]
        size_mb = sum(file.stat().st_size for file in files) / 1e6
        print(f"{name}: {len(files)} files, {size_mb / replica_minutes:.3f} MB a replica-minute")
    for incident in json.loads(whole["`incidents`"].output)[:3]:
        print({name: incident[name] for name in ("cause", "instance_names", "start_ns", "end_ns", "requests")})


def _measure(minutes: float, rounds: int) -> dict[str, Cost]:
    def typical(*command: str | Path) -> Cost:
        costs = [cost_of(TRACEKIT, *command, "--json") for _ in range(rounds)]
        return costs[0]._replace(cpu_s=median(c.cpu_s for c in costs), peak_mb=max(c.peak_mb for c in costs))

    spans, lake = _span_files(minutes), _lake(minutes)
    shutil.rmtree(lake, ignore_errors=True)
    middle_s = round(30 * minutes)
    window = ("--since", str(middle_s), "--until", str(middle_s + 30), "--instance", "node-0", "--no-test-advice")
    return {
        "`ingest`": cost_of(TRACEKIT, "ingest", spans, "--lake", lake),
        "`incidents`": typical("incidents", lake),
        "`requests --id`": typical("requests", lake, "--id", f"7-{num_requests_in(minutes / 2, 256)}"),
        "`diagnose`, 30 s of one replica": typical("diagnose", lake, *window),
    }


def _lake(minutes: float) -> Path:
    return OUT / f"lake-{minutes:g}"


def _span_files(minutes: float) -> Path:
    """Replica 0 runs at half speed for 30 s from half-way. The others are copies of a sound one, under other ids."""
    folder, draft = OUT / f"replicas-{minutes:g}", OUT / "replicas"
    if not folder.exists():
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        for numbers in (range(1), range(1, _REPLICAS)):
            with ProcessPoolExecutor(1) as pool:  # Gives the simulation's memory back.
                pool.submit(_write_replicas, draft, minutes, numbers).result()
        draft.rename(folder)
    return folder


def _write_replicas(folder: Path, minutes: float, numbers: range) -> None:
    first_slow = round(30e9 * minutes / STEP_NS)
    slow_steps = dict.fromkeys(range(first_slow, first_slow + _SLOW_STEPS * (0 in numbers)), float(_SLOWDOWN))
    facts = {"service.instance.id": "<id>", "host.name": "<host>", "tracekit.run.name": "fleet"}
    template = simulate(num_requests_in(minutes, 256), slow_steps=slow_steps).write(
        folder / "one.jsonl", "changes", facts
    )
    text = template.read_bytes()
    template.unlink()
    for number in numbers:
        own = _ID.sub(rb"\g<1>%x" % number, text).replace(b'"req-', b'"%d-' % number)
        own = own.replace(b"<id>", b"replica-%d" % number).replace(b"<host>", b"node-%d" % number)
        (folder / f"replica-{number}.jsonl").write_bytes(own)


if __name__ == "__main__":
    typer.run(main)
