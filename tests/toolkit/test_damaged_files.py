"""One damaged or foreign record costs only itself, and is listed with its file and line."""

import gzip
import json
import random
import subprocess
import sys

import duckdb
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

import tracekit
from tests.support.other_formats import ALL
from tests.support.paper import EPOCH_NS, one_stall
from tests.support.thorough import only_some
from tests.support.traces import as_read
from tracekit.formats.otlp import request_from_json
from tracekit.transport.collector.folder import SpanFolder
from tracekit.transport.collector.receiver import Receiver


@pytest.fixture
def line(tmp_path):
    def make(instance):
        path = one_stall(instance=instance).write(tmp_path / "line")
        text = path.read_bytes()
        path.unlink()
        return text

    return make


def nested(depth, kind="kvlistValue"):
    value = {"intValue": "1"}
    for _ in range(depth):
        value = {kind: {"values": [{"key": "k", "value": value} if kind == "kvlistValue" else value]}}
    return value


def foreign(*values, resource=(), name="GET /", **fields):
    span = {"traceId": "ab" * 16, "spanId": "cd" * 8, "name": name, "startTimeUnixNano": "1", "endTimeUnixNano": "2"}
    span |= {"attributes": [{"key": "k", "value": value} for value in values], **fields}
    entry = {"resource": {"attributes": list(resource)}, "scopeSpans": [{"spans": [span]}]}
    return json.dumps({"resourceSpans": [entry]}, separators=(",", ":")).encode() + b"\n"


NEWER = [{"key": "tracekit.schema.version", "value": {"intValue": "3"}}]
# What lies between two whole lines, and the words for it.
BETWEEN = {
    "cut line": (lambda other: other[:900] + b"\n", "line 2: not valid JSON"),
    "cut line, joined to the next": (lambda other: other[:900], "line 2: not valid JSON"),
    "cut inside a character": (lambda other: other[:60] + "é".encode()[:1], "line 2: not"),
    "NUL bytes": (lambda other: other[:900] + b"\0" * 4096, "line 2: not valid JSON"),
    "a log line": (lambda _: b"Killed\n", "line 2: not valid JSON at column 1"),
    "other JSON": (lambda _: b'{"level": "error"}\n', "line 2: JSON, but not spans"),
    "Latin-1": (lambda _: foreign({"stringValue": "caf?"}).replace(b"?", b"\xe9"), "line 2: not UTF-8"),
    "deep span": (lambda _: foreign(nested(16)), "line 2: the span 'GET /' is nested past"),
    "newer schema": (lambda _: foreign(resource=NEWER), "line 2: a resource has span schema 3"),
    "our name, no time": (lambda _: foreign(name="queue", startTimeUnixNano="x"), "line 2: the span 'queue' has no"),
    "a client's name": (lambda _: foreign(name="client_request"), None),
    "vLLM's name": (lambda _: foreign(name="llm_request"), None),
    "repeated key": (lambda _: foreign({"intValue": "1"}, {"intValue": "2"}), None),
    "repeated key of a resource": (lambda _: foreign(resource=[{"key": "a", "value": {}}] * 2), None),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_the_lines_around_a_bad_one_are_read(line, tmp_path, name):
    between, words = BETWEEN[name]
    (tmp_path / "t.jsonl").write_bytes(line("a") + between(line("cut")) + line("b"))
    diagnosis = as_read(tmp_path / "t.jsonl")
    assert diagnosis.metrics["statuses"] == {"ok": 4}
    if words:
        assert f"t.jsonl, {words}" in diagnosis.problems[0]
    else:
        assert diagnosis.problems == []


@pytest.mark.parametrize(
    ("join", "words"),
    [
        (lambda a, b, cut: cut[:900] + b"\n" + a + b, "line 1: not valid JSON"),
        (lambda a, b, cut: cut[900:] + a + b, "line 1: not valid JSON"),
        (lambda a, b, cut: b"\0" * 512 + cut[512:] + a + b, "line 1: not valid JSON"),
        (lambda a, b, cut: cut[:1] + b"\0" * 511 + a + b, "line 1: not valid JSON"),
        (lambda a, b, cut: a + b + b"\0" * 5000, "NUL bytes"),
        (lambda a, b, cut: a + b + cut[:900] + b"\0" * 5000, "ends part-way through line 3"),
        (lambda a, b, cut: gzip.compress(a) + gzip.compress(cut)[:300] + gzip.compress(b), "gzip data is damaged"),
        (lambda a, b, cut: gzip.compress(a + b) + b"\0" * 5000, "gzip data is damaged"),
        (lambda a, b, cut: ALL["prefixed protobuf"]([a, b]) + b"\0" * 5000, "NUL bytes"),
        (
            lambda a, b, cut: ALL["prefixed protobuf"]([a]) + b"\0\0\0\2\n\xff" + ALL["prefixed protobuf"]([b]),
            "not a whole OTLP protobuf",
        ),
    ],
    ids=[
        "first line cut",
        "start lost",
        "NUL start",
        "NULs after one byte",
        "NUL tail",
        "cut, then NULs",
        "gzip member",
        "gzip tail",
        "pb tail",
        "pb message",
    ],
)
def test_damage_at_either_end_and_in_other_framings(line, tmp_path, join, words):
    (tmp_path / "spans").write_bytes(join(line("a"), line("b"), line("cut")))
    diagnosis = as_read(tmp_path)
    assert diagnosis.metrics["statuses"] == {"ok": 4}
    assert words in " ".join(diagnosis.problems)


def test_a_deep_span_costs_none_beside_it_and_a_spoiled_file_none_in_its_folder(line, tmp_path):
    request = json.loads(line("a"))
    request["resourceSpans"] += json.loads(foreign(nested(30, "arrayValue")))["resourceSpans"]
    (tmp_path / "a.jsonl").write_text(json.dumps(request))
    (tmp_path / "newer.jsonl").write_bytes(foreign(resource=NEWER))
    (tmp_path / "zeroed.jsonl.gz").write_bytes(b"\0" * 64 + gzip.compress(line("b"))[64:])
    diagnosis = as_read(tmp_path)
    assert diagnosis.metrics["requests"] == 2
    assert [problem.split(",")[0] for problem in diagnosis.problems][:3] == [
        "a.jsonl",
        "newer.jsonl",
        "zeroed.jsonl.gz",
    ]


def test_many_faults_are_counted_and_a_large_file_of_no_spans_is_not_read_to_its_end(line, tmp_path):
    (tmp_path / "t.jsonl").write_bytes(line("a") + b"oops\n" * 500)
    assert as_read(tmp_path / "t.jsonl").problems[10:] == ["t.jsonl has 490 more faults."]
    (tmp_path / "t.jsonl").write_bytes(b"oops\n" * 500 + line("a"))
    assert len(tracekit.open(tmp_path).requests()) == 2
    (tmp_path / "t.jsonl").write_bytes(b"oops\n" * 300_000 + line("a"))
    with pytest.raises(tracekit.TracekitError, match="line 1: not valid JSON"):
        tracekit.open(tmp_path / "t.jsonl")


def test_ingest_warns_of_what_it_left_out_and_the_store_remembers(cli, line, tmp_path, caplog):
    (tmp_path / "t.jsonl").write_bytes(line("a") + b"oops\n")
    assert cli("ingest", tmp_path / "t.jsonl", "--db", tmp_path / "s.duckdb").code == 0
    assert "t.jsonl, line 2" in caplog.text
    assert "t.jsonl, line 2" in tracekit.open(tmp_path / "s.duckdb").diagnose().problems[0]


def test_the_draft_of_a_killed_ingest_goes_at_the_next_and_that_of_a_live_one_stays(stall_file, tmp_path):
    folder = tmp_path / "stores"
    program = """
import os, sys, tracekit, tracekit.store.files as files
files.load_file = lambda *_, **__: os.kill(os.getpid(), 9)
tracekit.ingest(sys.argv[1], db=sys.argv[2])
"""
    assert subprocess.run([sys.executable, "-c", program, stall_file, folder / "s.duckdb"]).returncode == -9
    assert list(folder.glob(".*.draft"))
    live = folder / ".s.duckdb.0123abcd.draft"
    duckdb.connect(live).close()
    hold = "import duckdb, sys; db = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", hold, live], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        tracekit.ingest(stall_file, db=folder / "s.duckdb")
    assert sorted(path.name for path in folder.iterdir()) == [live.name, "s.duckdb"]


NAMES = [
    "request",
    "request_arrived",
    "engine_step",
    "queue",
    "kv_transfer",
    "host_pause",
    "client_request",
    "",
    "GET /",
]
NAMES += ["llm_request", "Req 1", "preempted", "spans_lost"]
KEYS = ["tracekit.schema.version", "tracekit.request.key", "service.instance.id", "gen_ai.response.id", "rid", "", "k"]
KEYS += [f"tracekit.step.{name}" for name in ("id", "requests", "kinds", "new_tokens")]
KEYS += [
    "gen_ai.usage.output_tokens",
    "tracekit.client.token_offsets_ns",
    "tracekit.lost.spans",
    "tracekit.run.unnamed",
]
NUMBERS = [0, 1, 2, -1, 2**31, 2**63 - 1, -(2**63)]


def odd_value(rng, depth):
    if depth:
        inner = odd_value(rng, depth - 1)
        if rng.random() < 0.5:
            return AnyValue(array_value={"values": [AnyValue(int_value=1), inner][rng.randrange(2) :]})
        return AnyValue(kvlist_value={"values": [{"key": "k", "value": inner}] * rng.choice([1, 1, 1, 1, 2])})
    return AnyValue(
        **rng.choice(
            [
                {},
                {"int_value": rng.choice(NUMBERS)},
                {"double_value": rng.choice([1.5, 1e308, float("nan"), float("-inf")])},
                {"string_value": rng.choice(["", "2", "r0", "\0", '"}\n', "\u202e", '{"resourceSpans"'])},
                {"bool_value": True},
                {"bytes_value": b"\xff"},
            ]
        )
    )


def odd_request(rng):
    def attributes():
        depths = (rng.choice([0, 0, 0, 0, 0, 0, 1, 1, rng.randint(12, 19)]) for _ in range(rng.randrange(4)))
        return [{"key": rng.choice(KEYS), "value": odd_value(rng, depth)} for depth in depths]

    def span():
        times = [rng.choice([EPOCH_NS + rng.randrange(10**9)] * 6 + [0, 2**63 - 1, 2**64 - 1]) for _ in range(3)]
        return {
            "trace_id": rng.randbytes(rng.choice([16] * 9 + [0])),
            "span_id": rng.randbytes(8),
            "name": rng.choice(NAMES),
            "kind": rng.choice([0, 2, 99]),
            "start_time_unix_nano": times[0],
            "end_time_unix_nano": times[1],
            "attributes": attributes(),
            "events": [{"time_unix_nano": times[2], "attributes": attributes()}][: rng.randrange(2)],
            "links": [{"trace_id": b"x", "attributes": attributes()}][: rng.randrange(2)],
        }

    scope = {"name": rng.choice(["instrumented_engine", "other"]), "attributes": attributes()}
    scoped = {"scope": scope, "spans": [span() for _ in range(rng.randint(1, 5))]}
    return ExportTraceServiceRequest(
        resource_spans=[{"resource": {"attributes": attributes()}, "scope_spans": [scoped]}]
    )


@pytest.mark.parametrize("seed", only_some(range(8), 8))
def test_whatever_collect_acknowledges_diagnose_reads(line, tmp_path, seed):
    rng, folder = random.Random(seed), tmp_path / "collected"
    receiver, num_sent, num_rejected = Receiver(SpanFolder(folder), 2**26), 0, 0
    for request in [request_from_json(line("a")), *(odd_request(rng) for _ in range(60))]:
        num_sent += len(request.resource_spans[0].scope_spans[0].spans)
        answer = receiver.accept(request).partial_success
        assert bool(answer.rejected_spans) == bool(answer.error_message)
        num_rejected += answer.rejected_spans
    assert 0 < num_rejected < num_sent - 50
    assert tracekit.ingest(folder, db=tmp_path / "s.duckdb") == num_sent - num_rejected
    diagnosis = tracekit.open(tmp_path / "s.duckdb", run="paper").diagnose(test_advice=False)
    assert (diagnosis.metrics["statuses"], diagnosis.findings[0].cause) == ({"ok": 2}, "prefill_interference")
    assert [problem for problem in diagnosis.problems if "spans-" in problem] == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("repeated-attribute.jsonl.gz", None),
        ("deep-foreign-span.jsonl.gz", "'GET /' is nested"),
        ("nul-tail.jsonl", "NUL bytes"),
        ("cut-then-whole.jsonl.gz", "line 5"),
    ],
)
@pytest.mark.thorough
def test_the_reference_faults(shared_data, name, words):
    problems = as_read(shared_data / "faults" / name).problems
    assert words in problems[0] if words else problems == []
