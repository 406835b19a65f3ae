import csv
import gzip
import json
import re
import ssl
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from email.utils import formatdate

import grpc
import pandas as pd
import pytest
import trustme
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

import instrumented_engine as ie
import tracekit
from benchmarks.simulation import Simulation, make_limits
from instrumented_engine.telemetry.backend import Backend
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.spans import Span, SpanId
from instrumented_engine.telemetry.tracer import Tracer
from tests.conftest import ROOT
from tests.support.paper import one_stall
from tests.support.servers import free_port, http_stand_in
from tracekit.formats.workloads.request import Request

SAMPLE = ROOT / "sample_traces" / "kv_pressure.jsonl.gz"
OK = 200, {}, b""


def spans_in(*bodies):
    requests = map(ExportTraceServiceRequest.FromString, bodies)
    return [span for r in requests for entry in r.resource_spans for scope in entry.scope_spans for span in scope.spans]


def set_variables(monkeypatch, **variables):
    for name, text in variables.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", str(text))


@pytest.mark.parametrize(
    ("variables", "url", "protocol"),
    [
        ({"ENDPOINT": "http://127.0.0.1:4318/"}, "http://127.0.0.1:4318/v1/traces", "http/protobuf"),
        ({"ENDPOINT": "http://127.0.0.1/otlp"}, "http://127.0.0.1/otlp/v1/traces", "http/protobuf"),
        (
            {"ENDPOINT": "http://127.0.0.1:1", "TRACES_ENDPOINT": "http://127.0.0.1:2"},
            "http://127.0.0.1:2",
            "http/protobuf",
        ),
        ({"ENDPOINT": "127.0.0.1:4317"}, "https://127.0.0.1:4317", "grpc"),
        ({"ENDPOINT": "127.0.0.1:9", "TRACES_PROTOCOL": "grpc", "INSECURE": "true"}, "http://127.0.0.1:9", "grpc"),
    ],
)
def test_the_standard_variables_choose_the_endpoint(monkeypatch, variables, url, protocol):
    set_variables(monkeypatch, **variables)
    settings = OtlpSettings.from_environment()
    assert (settings.url, settings.protocol) == (url, protocol)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    assert OtlpSettings.from_environment() is None


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("ENDPOINT", "ftp://127.0.0.1", "looks like"),
        ("PROTOCOL", "http/json", "grpc or http/protobuf"),
        ("HEADERS", "key=secret%0d%0aHost: x", "header 1"),
        ("HEADERS", "a=b,secret", "header 2"),
        ("COMPRESSION", "zstd", "gzip or none"),
        ("TIMEOUT", "soon", "milliseconds"),
        ("CERTIFICATE", "missing.pem", "missing.pem"),
    ],
)
def test_a_bad_variable_is_named_before_a_model_is_loaded(cli, monkeypatch, tmp_path, name, text, words):
    set_variables(monkeypatch, **{"ENDPOINT": "http://127.0.0.1:1", name: text})
    result = cli("run", "--model", "no/such-model", "--scenario", "chat", "--out", tmp_path / "t.jsonl")
    assert result.code == 2
    assert words in result.err
    assert "secret" not in result.err


def test_a_sampler_thins_the_backend_by_whole_traces_and_never_the_file(monkeypatch, tmp_path):
    workload = [Request(arrival_ns=n * 10**8, input_tokens=5, output_tokens=3) for n in range(200)]
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    parents = {0: f"00-{'1' * 32}-{'1' * 16}-00", 1: f"00-{'f' * 32}-{'1' * 16}-01"}
    with http_stand_in(lambda _: OK) as backend:
        set_variables(monkeypatch, ENDPOINT=backend.url)
        tracer = Tracer(trace := ie.TraceConfig(tmp_path / "t.jsonl"), describe_run(trace, make_limits(), {}))
        for record in Simulation(make_limits()).run(workload).records:
            is_arrival = hasattr(record, "traceparent")
            tracer.record(record._replace(traceparent=parents.get(record.key)) if is_arrival else record)
        tracer.close()
    sent, kept = spans_in(*(request.body for request in backend.requests)), tracekit.open(trace.path).sql("FROM spans")
    sampled = {span.trace_id.hex() for span in sent}
    assert 60 < sum(span.name == "request" for span in sent) < 140
    assert "1" * 32 not in sampled
    assert "f" * 32 in sampled
    assert sum(kept.name == "request") == 200
    assert {span.span_id.hex() for span in sent} == set(kept[kept.trace_id.isin(sampled)].span_id)


@pytest.fixture
def certificates(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    client = authority.issue_cert("client")
    client.cert_chain_pems[0].write_to_path(tmp_path / "client.pem")
    client.private_key_pem.write_to_path(tmp_path / "client.key")
    files = {"CERTIFICATE": "ca.pem", "CLIENT_CERTIFICATE": "client.pem", "CLIENT_KEY": "client.key"}
    set_variables(monkeypatch, **{name: tmp_path / file for name, file in files.items()})
    set_variables(monkeypatch, HEADERS="Authorization=Basic%20abc==, x-team=a", COMPRESSION="gzip")
    return authority, authority.issue_cert("127.0.0.1")


def test_http_with_mutual_tls_headers_and_gzip(cli, stall_file, certificates, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    certificates[0].configure_trust(context)
    certificates[1].configure_cert(context)
    with http_stand_in(lambda _: OK, context) as backend, http_stand_in(lambda _: OK) as other:
        set_variables(monkeypatch, ENDPOINT=backend.url)
        assert [cli("export", stall_file).code, cli("export", stall_file, "--endpoint", other.url).code] == [0, 0]
        monkeypatch.delenv("OTEL_EXPORTER_OTLP_CERTIFICATE")
        assert "certificate verify failed" in cli("export", stall_file, "--retry-s", 0).err
    (request,) = backend.requests
    assert (request.path, request.headers["authorization"]) == ("/v1/traces", "Basic abc==")
    assert len(spans_in(gzip.decompress(request.body))) == len(one_stall().spans)
    assert "authorization" not in other.requests[0].headers


def test_grpc_with_mutual_tls_retries_only_when_told_that_it_may(cli, stall_file, certificates, monkeypatch):
    authority, certificate = certificates
    may_retry = Status()
    may_retry.details.add().Pack(RetryInfo(retry_delay={"nanos": 1000}))
    answers = [("UNAVAILABLE", None), ("RESOURCE_EXHAUSTED", may_retry), None, ("RESOURCE_EXHAUSTED", None)]
    teams = []

    def export(_, context):
        teams.append(dict(context.invocation_metadata())["x-team"])
        if answer := answers.pop(0):
            if answer[1]:
                context.set_trailing_metadata([("grpc-status-details-bin", answer[1].SerializeToString())])
            context.abort(grpc.StatusCode[answer[0]], "no")
        return b""

    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler = grpc.method_handlers_generic_handler(service, {"Export": grpc.unary_unary_rpc_method_handler(export)})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True))
    server.start()
    set_variables(monkeypatch, ENDPOINT=f"https://127.0.0.1:{port}", PROTOCOL="grpc")
    try:
        first, second = cli("export", stall_file), cli("export", stall_file)
    finally:
        server.stop(0).wait()
    assert first.code == 0
    assert second.code == 2
    assert "RESOURCE_EXHAUSTED" in second.err
    assert teams == ["a"] * 4


def test_http_retries_the_statuses_that_it_should_after_the_time_that_it_is_told(cli, stall_file, monkeypatch):
    waits, later = [], formatdate(time.time() + 3600, usegmt=True)
    answers = [
        (429, {"retry-after": "7"}, b""),
        (503, {"retry-after": later}, b""),
        (502, {}, b""),
        OK,
        (500, {}, b"no"),
    ]
    monkeypatch.setattr("instrumented_engine.telemetry.retries.time.sleep", waits.append)
    with http_stand_in(lambda _: answers.pop(0)) as backend:
        first, second = (cli("export", stall_file, "--endpoint", backend.url, "--retry-s", 9999) for _ in range(2))
    assert first.code == 0
    assert second.code == 2
    assert "HTTP 500 no" in second.err
    assert answers == []
    assert waits == [7, pytest.approx(3600, abs=100), pytest.approx(0.3, abs=0.1)]


def test_the_usual_mistakes_in_an_endpoint_say_what_to_change(cli, stall_file, collector):
    as_http, without_scheme = collector.endpoints["grpc"], collector.endpoints["http/protobuf"].removeprefix("http://")
    assert "protocol to grpc" in cli("export", stall_file, "--endpoint", as_http, "--retry-s", 1).err
    assert "with http://" in cli("export", stall_file, "--endpoint", without_scheme, "--retry-s", 1).err


def test_a_partial_success_is_reported_and_not_retried(cli, stall_file):
    partial = ExportTraceServiceResponse(partial_success={"rejected_spans": 2, "error_message": "too old"})
    with http_stand_in(lambda _: (200, {}, partial.SerializeToString())) as backend:
        result = cli("export", stall_file, "--endpoint", backend.url, "--json")
    assert result.code == 2
    assert len(backend.requests) == 1
    assert "rejected 2 spans: too old" in result.err
    assert (result.json["accepted_spans"], result.json["rejected_spans"]) == (len(one_stall().spans) - 2, 2)


def test_every_request_is_under_4_mib_from_the_engine_and_from_export(cli, tmp_path):
    paper = one_stall()
    paper.spans += [Span("wide", SpanId(7, n), None, 1, 2, {"text": "x" * 50_000}) for n in range(1, 200)]
    with http_stand_in(lambda _: OK) as backend:
        Backend(OtlpSettings.resolve(backend.url), paper.resource).send(paper.spans)
        cli("export", paper.write(tmp_path / "wide.jsonl"), "--endpoint", backend.url)
    bodies = [request.body for request in backend.requests]
    assert max(map(len, bodies)) < 4 * 2**20
    assert len(spans_in(*bodies)) == 2 * len(paper.spans)


def timeless(findings):
    return [
        replace(
            one,
            summary=re.sub(r" (That was|That came|Time was lost) .*", "", one.summary),
            start_ns=0,
            end_ns=one.end_ns - one.start_ns,
        )
        for one in findings
    ]


def test_a_round_trip_changes_nothing_but_what_was_asked_for(cli, collector):
    assert (
        cli("export", SAMPLE, "--endpoint", collector.url, "--protocol", "grpc", "--ledger", "--shift-to-now").code == 0
    )
    original, copy = tracekit.open(SAMPLE), tracekit.open(collector.folder, run="kv_pressure")
    copied, recorded = copy.diagnose(), original.diagnose()
    assert (copied.metrics, copied.checks) == (recorded.metrics, recorded.checks)
    assert timeless(copied.findings) == timeless(recorded.findings)
    assert abs(copy.sql("FROM spans").end_ns.max() - time.time_ns()) < 600e9
    booked = copy.sql("""
        SELECT attributes['tracekit.ledger.decode_ns']::BIGINT AS decode_ns
        FROM spans JOIN requests USING (span_id) ORDER BY request_no
    """)
    assert list(booked.decode_ns) == list(original.requests().decode_ns)


@pytest.mark.parametrize("name", ["kv_pressure", "host_stall"])
def test_perfetto_output_follows_the_trace_event_format(cli, tmp_path, name):
    sample = SAMPLE.with_name(f"{name}.jsonl.gz")
    assert cli("export", sample, "--out", tmp_path / "t.json").code == 0
    events, trace = json.loads((tmp_path / "t.json").read_text())["traceEvents"], tracekit.open(sample)
    required = {"M": {"args"}, "X": {"ts", "dur"}, "C": {"ts", "args"}}
    lanes = defaultdict(list)
    for event in events:
        assert event.keys() >= {"name", "pid", "tid", *required[event["ph"]]}
        assert all(type(event.get(key, 0)) is int and event.get(key, 0) >= 0 for key in ("pid", "tid", "ts", "dur"))
        if event["ph"] == "X":
            lanes[event["pid"], event["tid"]].append(event)
    for slices in lanes.values():  # Perfetto drops a slice that is neither inside another nor clear of it.
        open_ends = []
        for item in slices:
            open_ends = [end for end in open_ends if end > item["ts"]]
            assert item["ts"] + item["dur"] <= min(open_ends, default=float("inf"))
            open_ends.append(item["ts"] + item["dur"])
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    by_name, requests = {names[lane]: slices for lane, slices in lanes.items()}, trace.requests()
    assert len({tid for _, tid in names}) == len(names)
    assert [by_name[i][0]["dur"] for i in requests.request_id] == pytest.approx(list(requests.e2e_ns / 1000), abs=1)
    assert len(by_name["steps"]) == len(trace.sql("FROM steps"))
    inner = {item["name"] for slices in by_name.values() for item in slices}
    assert inner >= {"queue", "prefill", "decode", "preempted" if name == "kv_pressure" else "gc"}


def test_tables_keep_every_nanosecond_and_text_stays_text(cli, tmp_path):
    paper = one_stall()
    paper.request(2, 0, 1, request_id='=HYPERLINK("x"),\n')
    trace = paper.write(tmp_path / "t.jsonl")
    for name, flags in {"r.parquet": (), "r.csv": (), "it's.csv": ("--table", "spans")}.items():
        assert cli("export", trace, "--out", tmp_path / name, *flags).code == 0
    expected, rows = tracekit.open(trace).requests(), list(csv.DictReader((tmp_path / "r.csv").open(newline="")))
    assert list(pd.read_parquet(tmp_path / "r.parquet").request_id) == list(expected.request_id)
    assert [(int(row["start_ns"]), int(row["decode_ns"])) for row in rows] == list(
        zip(expected.start_ns, expected.decode_ns, strict=True)
    )
    assert rows[1]["request_id"] == '\'=HYPERLINK("x"),\n'
    assert all(isinstance(json.loads(text), dict) for text in pd.read_csv(tmp_path / "it's.csv").attributes)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "give --out"),
        (("--out", "x.txt"), "must end in"),
        (("--out", "x.csv", "--table", "_steps"), "--table must be one of"),
        (("--out", "x.csv", "--shift-to-now"), "for a backend"),
        (("--out", "spans.json"), "would be overwritten"),
        (("--endpoint", f"http://127.0.0.1:{free_port()}", "--retry-s", 0), "Connection refused"),
    ],
)
def test_bad_input_is_one_line(cli, stall_file, monkeypatch, tmp_path, flags, words):
    monkeypatch.chdir(tmp_path)
    one_stall().write(tmp_path / "spans.json")
    result = cli("export", stall_file, *flags)
    assert result.code == 2
    assert words in result.err
    assert result.err.count("\n") == 1
