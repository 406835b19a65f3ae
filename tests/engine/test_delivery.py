"""Spans get out whatever the destination does, or are counted where they do not."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

import instrumented_engine as ie
import tracekit
from benchmarks.simulation import Simulation, make_limits
from instrumented_engine.records import Loss, Pause, Step
from instrumented_engine.telemetry import backlog, tracer
from instrumented_engine.telemetry.outbox import Outbox
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.spans import Span, SpanId
from instrumented_engine.telemetry.tracer import Tracer
from tests.support.paper import attributes_of, read_spans
from tests.support.waiting import wait_until
from tracekit.formats.workloads.request import Request


def start_tracer(path):
    trace = ie.TraceConfig(path)
    return Tracer(trace, describe_run(trace, make_limits(), {}))


class Gate:
    name, patience_s = "the gate", 0.5

    def __init__(self):
        self.is_open, self.received = False, []

    def send(self, spans):
        if not self.is_open:
            raise ConnectionRefusedError("shut")
        self.received += spans


def put_numbered(outbox, numbers):
    for number in numbers:
        outbox.put([Span("numbered", SpanId(1, number + 1), None, number, number, {})])


def test_a_full_batch_at_full_detail_loses_no_span_and_ignores_samplers(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    workload = [Request(arrival_ns=0, input_tokens=2, output_tokens=201)] * 256
    recording = start_tracer(tmp_path / "flood.jsonl.gz")
    for record in Simulation(make_limits(max_seqs=256)).run(workload).records:
        recording.record(record)
    recording.close()
    names = Counter(span["name"] for span in read_spans(tmp_path / "flood.jsonl.gz"))
    assert [names[name] for name in ("request", "engine_step", "decode_step")] == [256, 201, 51_200]


def test_a_destination_that_returns_gets_everything_in_order_by_way_of_the_disk():
    gate = Gate()
    outbox = Outbox(gate, {})
    put_numbered(outbox, range(500))
    assert sum(isinstance(batch, list) for batch in outbox._backlog._batches) <= backlog.MAX_BATCHES_IN_MEMORY
    gate.is_open = True
    assert outbox.close() is None
    assert [span.start_ns for span in gate.received] == list(range(500))


def test_what_the_disk_cannot_hold_is_counted_in_the_trace(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BYTES_ON_DISK", 1000)
    gate = Gate()
    outbox = Outbox(gate, {})
    put_numbered(outbox, range(500))
    gate.is_open = True
    problem = outbox.close()
    num_lost = 500 - sum(span.name == "numbered" for span in gate.received)
    assert 0 < num_lost == sum(span.attributes.get("tracekit.lost.spans", 0) for span in gate.received)
    assert f"{num_lost} did not reach the gate" in problem


def test_spans_for_a_file_that_cannot_be_written_are_saved_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    path = tmp_path / "doomed.jsonl"
    recording = start_tracer(path)
    path.unlink()
    path.mkdir()
    recording.record(Pause(0, 1, "other"))
    with pytest.raises(ie.EngineError, match=r"spans are missing.*directory") as raised:
        recording.close()
    saved = Path(re.search(r"saved in (\S+)", str(raised.value))[1])
    assert "other" in [attributes_of(span)["tracekit.pause.reason"] for span in read_spans(saved)]


def test_a_pipe_that_nobody_reads_does_not_hold_up_the_engine(tiny_model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.jsonl")
    with ie.Engine(tiny_model, ie.EngineConfig(num_blocks=99), trace=ie.TraceConfig(pipe)) as engine:
        engine.generate(["a", "b"], ie.SamplingParams(max_tokens=300))
        reader = threading.Thread(target=lambda: (tmp_path / "read.jsonl").write_bytes(pipe.read_bytes()))
        reader.start()
    reader.join()
    assert list(tracekit.open(tmp_path / "read.jsonl").requests().output_tokens) == [300, 300]


def test_a_stopped_writer_costs_bounded_memory_and_the_loss_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(tracer, "_MAX_PENDING_RECORDS", 5000)
    recording = start_tracer(tmp_path / "trace.jsonl")
    (pump,) = recording._pumps
    recording._gc_watch._record = lambda _: None
    pump.sink.process.send_signal(signal.SIGSTOP)
    for index in range(30_000):
        recording.record(Pause(index, index + 1, "other"))
        assert len(pump.pending) <= 5000
    pump.sink.process.send_signal(signal.SIGCONT)
    recording.close()
    spans = read_spans(tmp_path / "trace.jsonl")
    lost = sum(attributes_of(span).get("tracekit.lost.records", 0) for span in spans)
    assert 0 < lost == 30_000 - sum(span["name"] == "host_pause" for span in spans)


def test_lost_records_are_reported_and_no_wait_is_made_up_across_them(tmp_path):
    workload = [Request(arrival_ns=0, input_tokens=20, output_tokens=10)] * 3
    simulation = Simulation(make_limits(max_seqs=1)).run(workload)
    records = simulation.records
    first, last = (index for index, record in enumerate(records) if isinstance(record, Step) and record[0] in (10, 13))
    records[first:last] = [Loss(records[last].start_ns, last - first)]
    trace = tracekit.open(simulation.write(tmp_path / "trace.jsonl"))
    assert "3 engine records dropped" in " ".join(trace.diagnose().problems)
    second = trace.requests().iloc[1]
    assert (second.queue_ns, second.cached_tokens) == (0, 0)
    assert second.unexplained_ns > 0


def test_after_kill_9_all_but_the_last_second_is_readable(tmp_path):
    script = """
import instrumented_engine as ie
engine = ie.Engine("tiny-random", ie.EngineConfig(num_blocks=999), trace=ie.TraceConfig("trace.jsonl"))
while True:
    for token in engine.submit("hello", ie.SamplingParams(max_tokens=5000)):
        print(engine.now_ns(), flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as engine:
        first_ns = last_ns = int(engine.stdout.readline())
        while last_ns - first_ns < 2e9:
            last_ns = int(engine.stdout.readline())
        engine.kill()

    def latest_ns():
        lines = (tmp_path / "trace.jsonl").read_text().split("\n")[:-1]
        batches = [json.loads(line)["resourceSpans"][0]["scopeSpans"][0]["spans"] for line in lines]
        return max((int(span["endTimeUnixNano"]) for spans in batches for span in spans), default=0)

    wait_until(lambda: latest_ns() > last_ns - 1e9)
    assert "unfinished" in tracekit.open(tmp_path / "trace.jsonl").diagnose().metrics["statuses"]
