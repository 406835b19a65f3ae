"""What it costs to watch replicas that run 256 sequences a step, and so how many of them one core can follow."""

import os
import re
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.arrivals import Arrivals, append, watcher_of
from benchmarks.reporting import markdown_table
from benchmarks.steady_loads import num_requests_in, simulate
from tracekit.transport.watch.agenda import ROUTINE_NS
from tracekit.transport.watch.state import SECOND_NS, Event

_MINUTES, _POLL_NS = 2, 2 * SECOND_NS


def main() -> None:
    os.environ |= {"TRACEKIT_PROGRESS": "0", "TRACEKIT_MEMORY_GB": "0.44"}
    body = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            pool.submit(_prepare, folder).result()
            for detail, replicas in (("changes", 1), ("changes", 4), ("steps", 1)):
                body.append([f"`{detail}`", replicas, *pool.submit(_follow, folder, detail, replicas).result()])
    headers = [
        "detail",
        "replicas",
        "MB a minute",
        "reading and screening, CPU s a minute",
        "a routine diagnosis, CPU s",
    ]
    print(markdown_table([*headers, "share of a core", "peak GB", "alerts"], body))


def _prepare(folder: Path) -> None:
    """A file for each piece, so that the watcher's process holds nothing but the watcher."""
    simulation = simulate(num_requests_in(_MINUTES, 256))
    for detail in ("changes", "steps"):
        arrivals = Arrivals(simulation.write(folder / f"{detail}.jsonl", detail))
        for number in range(_MINUTES * 60 * SECOND_NS // _POLL_NS):
            (folder / f"{detail}-{number:04}").write_bytes(arrivals.take(arrivals.first_ns + (number + 1) * _POLL_NS))


def _follow(folder: Path, detail: str, replicas: int) -> list[str]:
    (spans := folder / f"spans-{detail}-{replicas}").mkdir()
    events: list[Event] = []
    reading_s = []
    with watcher_of(spans, spans / "state", events) as watcher:
        pieces, effort = sorted(folder.glob(f"{detail}-*")), watcher.judge.effort
        for piece in pieces:
            for replica in range(replicas):
                append(spans / f"{replica}.jsonl", _as_replica(piece.read_bytes(), replica))
            start_s, diagnoses = time.process_time(), effort.diagnoses
            watcher.catch_up()
            if effort.diagnoses == diagnoses:
                reading_s.append(time.process_time() - start_s)
        start_s = time.process_time()
        watcher.catch_up(is_final=True)  # Its last look has a whole window and a reference, as any routine one does.
        routine_s = time.process_time() - start_s
    minute_s = sum(reading_s) / len(reading_s) * 60 * SECOND_NS / _POLL_NS
    return [
        f"{replicas * sum(piece.stat().st_size for piece in pieces) / _MINUTES / 1e6:.0f}",
        f"{minute_s:.1f}",
        f"{routine_s:.1f}",
        f"{minute_s / 60 + routine_s * SECOND_NS / ROUTINE_NS:.1%}",
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}",
        f"{len(events)} in {effort.diagnoses} diagnoses",
    ]


def _as_replica(lines: bytes, replica: int) -> bytes:
    """The same work, under another instance's id and other ids of spans."""
    lines = re.sub(rb'"service.instance.id","value":{"stringValue":"', rb"\g<0>r%d-" % replica, lines)
    return re.sub(rb'(Id":")\w\w', rb"\g<1>%02x" % (replica + 1), lines)


if __name__ == "__main__":
    main()
