import gzip
import itertools
import json
import threading
from unittest import mock

import grpc
import pytest
import requests
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import instrumented_engine as ie
import tracekit
from instrumented_engine.model.executor import ModelExecutor
from tests.support.paper import Paper, one_stall, read_spans
from tests.support.servers import collecting
from tests.support.waiting import wait_until
from tracekit.transport.collector.folder import SpanFolder

JSON, PROTOBUF = {"content-type": "application/json"}, {"content-type": "application/x-protobuf"}


def post(collector, body, headers=JSON):
    return requests.post(f"{collector.endpoints['http/protobuf']}/v1/traces", body, headers=headers)


def line_of(paper, tmp_path):
    path = paper.write(tmp_path / "line.txt")
    text = path.read_bytes()
    path.unlink()
    return text


def run_engine(model, trace):
    """No step ends until all three have been sent, so that they overlap and one is preempted."""
    all_sent, execute = threading.Event(), ModelExecutor.__call__
    with (
        mock.patch.object(ModelExecutor, "__call__", lambda *step: all_sent.wait() and execute(*step)),
        ie.Engine(model, ie.EngineConfig(token_budget=8, block_size=4, num_blocks=30), trace=trace) as engine,
    ):
        prompts = ("a first prompt", "a second", "and a third")
        streams = [engine.submit(prompt, ie.SamplingParams(max_tokens=60)) for prompt in prompts]
        all_sent.set()
        for stream in streams:
            stream.result()


@pytest.mark.parametrize(
    ("protocol", "compression"),
    [("grpc", "gzip"), ("http/protobuf", "gzip"), pytest.param("grpc", "none", marks=pytest.mark.thorough)],
)
def test_the_collected_diagnosis_equals_that_of_the_file(
    collector, tiny_model, tmp_path, monkeypatch, protocol, compression
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoints[protocol])
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
    trace = ie.TraceConfig(tmp_path / "file.jsonl", f"{protocol} {compression}")
    run_engine(tiny_model, trace)
    from_file, collected = tracekit.open(trace.path), tracekit.open(collector.folder, run=trace.run_name)
    assert len(from_file.sql("FROM preemptions")) > 0
    assert collected.diagnose() == from_file.diagnose()
    query = "SELECT spans::VARCHAR AS whole FROM spans ORDER BY span_id"
    assert list(collected.sql(query).whole) == list(from_file.sql(query).whole)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_host_programs_provider_with_the_stock_exporters(collector, tiny_model, protocol):
    exporter = (
        GrpcExporter(collector.endpoints["grpc"], compression=grpc.Compression.Gzip)
        if protocol == "grpc"
        else HttpExporter(f"{collector.endpoints['http/protobuf']}/v1/traces", compression=Compression.Gzip)
    )
    provider = TracerProvider(resource=Resource({"service.name": "host"}))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    with provider.get_tracer("host").start_as_current_span("handler") as handler:
        run_engine(tiny_model, ie.TraceConfig(run_name=f"hosted {protocol}", tracer_provider=provider))
    provider.shutdown()

    trace = tracekit.open(collector.folder, run=f"hosted {protocol}")
    assert trace.diagnose().problems == []
    assert len(trace.sql("FROM preemptions")) > 0
    assert list(trace.sql("FROM instances").token_budget) == [8]
    parents = trace.sql("FROM spans WHERE name = 'request'").parent_span_id
    assert list(parents) == [f"{handler.get_span_context().span_id:016x}"] * 3
    linked = "FROM spans AS a JOIN spans AS b ON a.links[1].span_id = b.span_id AND a.start_ns = b.start_ns"
    assert len(trace.sql(linked)) == len(trace.sql("FROM members"))


def test_a_notebook_sees_the_folder_fill_and_a_resent_batch_counts_once(collector, tmp_path):
    paper = one_stall(run="filling")
    line = line_of(paper, tmp_path)
    assert [
        post(collector, line).json(),
        post(collector, gzip.compress(line), JSON | {"content-encoding": "gzip"}).json(),
    ] == [{}, {}]
    trace = tracekit.open(collector.folder, run="filling")
    walk = trace.walk(slo_ttft_ms=50)
    assert len(trace.sql("FROM spans")) == len(paper.spans)
    paper.request(2, 200, 210)
    post(collector, line_of(paper, tmp_path))
    walk._refresh.click()
    assert [len(trace.requests()), len(trace.refresh().requests()), walk.diagnosis.metrics["requests"]] == [2, 3, 3]
    assert walk.diagnosis.targets["ttft"]["target_ms"] == 50


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        (b"", PROTOBUF, 200),
        (b"{}", JSON, 200),
        (b"\xff\xff\xff", PROTOBUF, 400),
        (b"[", JSON, 400),
        (b"[" * 100_000, JSON, 400),
        (b'{"resourceSpans": 3}', JSON, 400),
        (b'{"resourceSpans": [{"scopeSpans": [{"spans": [{"traceId": "zz"}]}]}]}', JSON, 400),
        (b"{}", {"content-type": "text/plain"}, 415),
        (b"{}", JSON | {"content-encoding": "br"}, 415),
        (gzip.compress(b"{}")[:-5], JSON | {"content-encoding": "gzip"}, 400),
        (gzip.compress(b" " * 6 * 2**20 + b"{}"), JSON | {"content-encoding": "gzip"}, 413),
        (gzip.compress(b" " * 2**20) * 6, JSON | {"content-encoding": "gzip"}, 413),
    ],
    ids=itertools.count(),
)
def test_http_answers_as_the_specification_says(collector, body, headers, status):
    assert post(collector, body, headers).status_code == status


def test_grpc_counts_its_limit_after_decompression(collector):
    request = ExportTraceServiceRequest(resource_spans=[{"schema_url": "a" * 6 * 2**20}])
    with (
        grpc.insecure_channel(collector.url.removeprefix("http://")) as channel,
        pytest.raises(grpc.RpcError) as raised,
    ):
        TraceServiceStub(channel).Export(request, compression=grpc.Compression.Gzip)
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_odd_spans_cannot_make_the_folder_unreadable(collector, tmp_path):
    document = json.loads(line_of(one_stall(run="odd"), tmp_path))
    spans = document["resourceSpans"][0]["scopeSpans"][0]["spans"]
    num_good, odd_values = len(spans), [{"doubleValue": "NaN"}, {"bytesValue": "AAE="}, {}, {"kvlistValue": {}}]
    spans[0]["attributes"] += [{"key": f"odd{n}", "value": value} for n, value in enumerate(odd_values)] * 2
    spans += [spans[1] | {"traceId": "ab"}, spans[1] | {"spanId": "0123456789abcdef", "endTimeUnixNano": str(2**63)}]
    assert post(collector, json.dumps(document)).json()["partialSuccess"]["rejectedSpans"] == "2"
    assert len(tracekit.open(collector.folder, run="odd").sql("FROM spans")) == num_good


def test_a_kill_loses_nothing_that_was_acknowledged(tmp_path):
    acknowledged = []

    def send(collector, sender):
        folder = tmp_path / f"sender-{sender}"
        folder.mkdir()
        for number in itertools.count():
            paper = Paper()
            paper.request(1000 * number + sender, number, number + 1)
            try:
                assert post(collector, line_of(paper, folder)).ok
            except requests.RequestException:
                return
            acknowledged.append(f"{paper.spans[0].id.span_id:016x}")

    with collecting(tmp_path) as collector:
        senders = [threading.Thread(target=send, args=[collector, sender]) for sender in range(4)]
        for sender in senders:
            sender.start()
        wait_until(lambda: len(acknowledged) > 100)
        collector.process.kill()
        for sender in senders:
            sender.join()
    (collector.folder / "spans-torn.jsonl").write_text('{"resourceSpans":[{"resource":{"attr')
    with collecting(tmp_path) as again:
        post(again, line_of(one_stall(instance="later"), tmp_path))
        assert again.stop() == 0
    trace = tracekit.open(collector.folder)
    assert set(acknowledged) < set(trace.sql("FROM spans").span_id)
    assert "spans-torn.jsonl ends part-way" in " ".join(trace.diagnose().problems)


def test_lines_are_synced_before_append_returns_and_a_failure_leaves_none_half_written(tmp_path, monkeypatch):
    folder, line = SpanFolder(tmp_path / "folder"), line_of(one_stall(), tmp_path)
    folder.append(line)

    def fail(_):
        raise OSError(28, "No space left on device")

    for _ in ("to the file that is begun", "to a new one"):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr("os.fsync", fail)
            folder.append(line)
    folder.append(line)
    assert [len(read_spans(file)) for file in folder.path.iterdir()] == [len(one_stall().spans)] * 2
