"""The same spans give the same answer however they were saved. Damage gives a sound answer or a clear error."""

import gzip
import random
import subprocess
import sys

import pytest
from pandas.testing import assert_frame_equal

import tracekit
from tests.support.other_formats import ALL, EXACT, zstd
from tests.support.paper import one_stall, phases_ms
from tests.support.thorough import only_some
from tracekit.formats import lines as line_reading
from tracekit.formats.otlp import request_from_json


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    paper, path = one_stall(token_budget=512, chunked_prefill=False), tmp_path_factory.mktemp("lines") / "t.jsonl"
    spans = paper.spans
    for paper.spans in (spans[:4], spans[4:7], spans[7:]):
        paper.write(path)
    return path.read_bytes().splitlines(keepends=True)


@pytest.fixture
def saved(tmp_path):
    def save(data, name="no-ending"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


def spans_of(trace):
    return trace.sql("SELECT * EXCLUDE scope FROM spans WHERE name != 'GET /' ORDER BY span_id")


@pytest.fixture(scope="module")
def plain_spans(lines, tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "t.jsonl"
    path.write_bytes(b"".join(lines))
    return spans_of(tracekit.open(path))


@pytest.mark.parametrize("name", ALL)
def test_each_format_alone_in_a_folder(name, lines, plain_spans, saved, tmp_path):
    saved(ALL[name](lines))
    trace = tracekit.open(tmp_path)
    assert (trace.run, phases_ms(trace, "r0")) == (
        "paper",
        {"frontend": 1, "queue": 1, "prefill": 10, "decode": 40, "interference": 90, "delivery": 1},
    )
    assert list(trace.sql("SELECT token_budget, chunked_prefill FROM instances").iloc[0]) == [512, False]
    if name in EXACT:
        assert_frame_equal(spans_of(trace), plain_spans, check_exact=True)


def test_rotated_files_by_pattern_and_standard_input(lines, saved, tmp_path):
    for number, line in enumerate(lines):
        saved(gzip.compress(line) if number else line, f"spans-2026-12-0{number}.json")
    saved(b"not spans", "spans-notes.json")
    saved(b"\x01\0\x01\xd8 only starts like UTF-16", "spans-binary.json")
    assert tracekit.ingest(tmp_path / "spans-*.json", db=tmp_path / "store.duckdb") == 9
    command = [sys.executable, "-m", "tracekit", "blame", "-"]
    assert b"r1" in subprocess.run(command, input=ALL["Collector zstd JSON"](lines), capture_output=True).stdout
    with pytest.raises(tracekit.TracekitError, match="matches holds no span files"):
        tracekit.open(tmp_path / "*.nothing")


@pytest.mark.parametrize("name", ["prefixed protobuf", "Collector zstd JSON", "console", "snake case", "PowerShell"])
@pytest.mark.parametrize("missing_bytes", only_some([7, 40]))
def test_a_cut_off_end_keeps_what_came_before_and_says_so(name, missing_bytes, lines, saved):
    trace = tracekit.open(saved(ALL[name](lines)[:-missing_bytes]))
    assert len(trace.sql("FROM spans")) >= 7
    assert "ends part-way" in trace.diagnose().problems[0]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"[" * 100 + b"]" * 100, "past the limit of 64 levels"),
        (b"[" * 100_000, "past the limit of 64 levels"),
        (
            b'{"resourceSpans":[{"scopeSpans":[],"x":' + b'{"kvlistValue":' * 99 + b"1" + b"}" * 99 + b"}]}\n",
            "64 levels",
        ),
        (b'{\n "resourceSpans": [\n  oops, or what?\n ]\n}\n', "line 3: not valid JSON"),
        (b'{"hello": 1}', "JSON, but not spans"),
        (b'{"trace": {"resourceSpans": []}, "status": "PARTIAL"}', "only part of this trace"),
        (b'[{"traceId": 5, "id": "a"}]', "wrong kind"),
        (b'{"spans": [{}], "processes": {}}', "spans.0. has no 'traceID'"),
        (b"\x00\x00\x00\x04\n\x09\x12\x00", "message 1: not a whole OTLP protobuf"),
        (b"\x28\xb5\x2f\xfd garbage, and more of it", "zstd"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_reason(data, words, saved):
    with pytest.raises(tracekit.TracekitError, match=words):
        tracekit.open(saved(data))


@pytest.mark.parametrize(("compress", "byte"), [(gzip.compress, b" "), (zstd, b"\0")], ids=["gzip", "zstd"])
def test_a_file_that_expands_too_far_is_refused(compress, byte, saved):
    with pytest.raises(tracekit.TracekitError, match="expands past the limit"):
        tracekit.open(saved(compress(byte * 2**28)))


@pytest.mark.parametrize("name", ["pretty document", "array", "prefixed protobuf", "bare protobuf"])
def test_a_record_past_the_size_limit_is_refused(name, lines, saved, monkeypatch):
    monkeypatch.setattr(line_reading, "_MAX_RECORD_BYTES", 500)
    with pytest.raises(tracekit.TracekitError, match="longer than the limit"):
        tracekit.open(saved(ALL[name](lines)))


def test_two_different_spans_with_one_id_are_both_kept(lines, saved, tmp_path):
    request = request_from_json(lines[0])
    spans = request.resource_spans[0].scope_spans[0].spans
    spans.add(trace_id=spans[0].trace_id, span_id=spans[0].span_id, name="the client's half")
    assert tracekit.ingest(saved(request.SerializeToString()), db=tmp_path / "store.duckdb") == 5


def mutated(data, rng):
    start = rng.randrange(len(data))
    end = start + rng.choice([0, 1, 1, 5, 200])
    insert = rng.choice([b"", rng.randbytes(1), b"null", b"-", b"9" * 30, b'"', b"[", data[start:end] * 2])
    return data[:start] if rng.random() < 0.15 else data[:start] + insert + data[end:]


@pytest.fixture(scope="module")
def earlier_store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    tracekit.ingest(one_stall(run="earlier", instance="earlier").write(folder / "t.jsonl"), db=folder / "store.duckdb")
    return (folder / "store.duckdb").read_bytes()


@pytest.mark.parametrize("name", only_some(ALL, 4))
def test_a_mutated_file_is_read_soundly_or_refused_and_then_changes_no_store(name, lines, saved, earlier_store):
    rng, store = random.Random(name), saved(earlier_store, "store.duckdb")
    for _ in range(2):
        file = saved(mutated(ALL[name](lines), rng))
        try:
            requests = tracekit.open(file).requests()
        except tracekit.TracekitError as error:
            assert file.name in str(error)
            assert "\n" not in str(error)
            if "holds no LLM requests" not in str(error) and "runs; choose" not in str(error):
                with pytest.raises(tracekit.TracekitError):
                    tracekit.ingest(file, db=store)
                assert store.read_bytes() == earlier_store
        else:
            phases = requests.loc[:, "frontend_ns":]
            assert list(phases.sum(axis=1)) == list(requests.e2e_ns)
            assert phases.min(axis=None, skipna=False) >= 0


def test_the_public_files_hold_as_many_spans_as_their_sources_say(shared_data, tmp_path):
    expected = {
        **{"otlp-proto-example.json": 1, "otlp-file-exporter-spec.jsonl": 8, "otlp-multiline.jsonl": 4},
        **{"jaeger-v1-multi.json": 4, "otlp-pair-in.json": 1, "jaeger-v1-pair-out.json": 1},  # One span, twice.
        **{"jaeger-v1-bare-trace.json": 5, "jaeger-v3-gettrace.json": 1, "tempo-batches.json": 1},
        **{"zipkin-v2-yelp.json": 16, "zipkin-v2-skew.json": 4},
    }
    files = {name: shared_data / "formats" / name for name in expected}
    assert {name: tracekit.ingest(file, db=tmp_path / f"{name}.duckdb") for name, file in files.items()} == expected
    twins = (shared_data / "vllm" / f"queue.otlp.{ending}" for ending in ("jsonl", "binpb"))
    assert len({tracekit.ingest(file, db=tmp_path / "twins.duckdb") for file in twins}) == 1
