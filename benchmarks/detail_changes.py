"""Detail `changes` against `steps` at 256 sequences a step: bytes, and CPU time to write and to read."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import typer

from benchmarks.reporting import markdown_table
from benchmarks.simulation import make_limits
from benchmarks.speculation import speculating
from benchmarks.steady_loads import simulate
from instrumented_engine import SamplingParams, TraceConfig
from instrumented_engine.clock import now_ns
from instrumented_engine.config import Detail
from instrumented_engine.loop import EngineLoop, Execution
from instrumented_engine.records import Arrival, Record, Step
from instrumented_engine.scheduling.plan import Plan
from instrumented_engine.scheduling.scheduler import Scheduler
from instrumented_engine.scheduling.sequence import Sequence
from instrumented_engine.telemetry.appending import packed_for
from instrumented_engine.telemetry.otlp_json import encode_line
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.spans import SpanBuilder
from instrumented_engine.telemetry.tracer import Tracer
from tracekit.store.database import connect
from tracekit.store.files import attach_trace

_SEQS = 256
_BATCH_NS = 250_000_000
_DETAILS: tuple[Detail, ...] = ("steps", "changes")
_THREAD_STEPS = 500


def main(rounds: int = 7) -> None:
    plain = simulate(5120, _SEQS).records
    loads = {
        "Plain": plain,
        "Speculative": list(speculating(plain)),
        "Speculative, asynchronous": list(speculating(plain, is_async=True)),
        "Speculative, 2.5 times the requests": list(
            speculating(simulate(12_800, _SEQS, mean_output_tokens=120).records)
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.jsonl"
        headers = ["Load", "MB", "Ratio", "MB gzipped", "Ratio", "CPU s to write", "CPU s to read"]
        print(
            markdown_table(headers, ([name, *_compare(records, path)] for name, records in loads.items())), end="\n\n"
        )
        runs: dict[Detail | None, list[float]] = {None: [], "steps": [], "changes": []}
        for turn in range(rounds):
            for detail in [*runs][turn % 3 :] + [*runs][: turn % 3]:
                runs[detail].append(_engine_thread_us(detail and TraceConfig(path, detail=detail)))
    body = (
        [detail or "off", f"{statistics.median(us):.0f}", f"{min(us):.0f} to {max(us):.0f}"]
        for detail, us in runs.items()
    )
    print(markdown_table(["Tracing", "Engine thread, CPU µs a step", "Range"], body))


def _compare(records: list[Record], path: Path) -> list[str]:
    raw, zipped, writing, reading = zip(*(_measure(records, detail, path) for detail in _DETAILS), strict=True)
    sizes = [text for mb in (raw, zipped) for text in ("{:.1f}, {:.1f}".format(*mb), f"{mb[0] / mb[1]:.1f}")]
    return [*sizes, *("{:.1f}, {:.1f}".format(*seconds) for seconds in (writing, reading))]


def _measure(records: list[Record], detail: Detail, path: Path) -> tuple[float, float, float, float]:
    facts = describe_run(TraceConfig(path, detail=detail), make_limits(prefix_caching=False), {})
    builder, start_s = SpanBuilder([facts], detail), time.process_time()
    lines = [encode_line(facts, spans) for batch in _as_flushed(records) for _, spans in builder.batches(batch)]
    writing_s = time.process_time() - start_s
    num_bytes, zipped_bytes = path.write_bytes(b"".join(lines)), sum(len(packed_for(".gz", line)) for line in lines)
    with closing(connect()) as db:
        db.execute("SET threads = 1")
        start_s = time.process_time()
        attach_trace(db, path)
        return num_bytes / 1e6, zipped_bytes / 1e6, writing_s, time.process_time() - start_s


def _as_flushed(records: list[Record]) -> Iterator[list[Record]]:
    """Four batches a second, as from a live engine. Each costs a full list and a copy of the resource."""
    first, due_ns = 0, 0
    for number, record in enumerate(records):
        if isinstance(record, Step) and record.end_ns >= due_ns:
            yield records[first:number]
            first, due_ns = number, record.end_ns + _BATCH_NS
    yield records[first:]


def _engine_thread_us(trace: TraceConfig | None) -> float:
    """The real loop, scheduler and tracer, around a model that sleeps."""

    def execute(plan: Plan) -> Execution:
        time.sleep(0.004)
        return Execution([1] * sum(plan.samples))

    limits = make_limits(max_seqs=_SEQS, token_budget=2048)
    tracer = Tracer(trace, describe_run(trace, limits, {})) if trace else None
    loop = EngineLoop(Scheduler(limits), execute, now_ns, tracer.record if tracer else None)
    for key in range(_SEQS):
        if tracer:
            tracer.record(Arrival(key, f"req-{key}", now_ns(), now_ns(), now_ns(), [key]))
        loop.scheduler.add(Sequence(key, [key], SamplingParams(max_tokens=_THREAD_STEPS + 1)))
    start_ns = time.thread_time_ns()
    for _ in range(_THREAD_STEPS):
        loop.step()
    spent_ns = time.thread_time_ns() - start_ns
    for seq in list(loop.scheduler.running):
        loop.retire(seq, "aborted")
    if tracer:
        tracer.close()
    return spent_ns / _THREAD_STEPS / 1e3


if __name__ == "__main__":
    typer.run(main)
