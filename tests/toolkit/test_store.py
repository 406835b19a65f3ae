import gzip
import json
import weakref
from pathlib import Path

import duckdb
import pytest

import tracekit
from tests.support.paper import Paper, one_stall, phases_ms
from tracekit.store import otlp_json, pieces

SPANS = len(one_stall().spans)
FORMATS = Path(__file__).parent.parent / "formats"


def count_spans(store):
    with duckdb.connect(store, read_only=True) as db:
        return db.sql("SELECT count(*) FROM spans").fetchall()[0][0]


def test_ingest_is_idempotent_within_and_across_calls(stall_file, tmp_path):
    store = tmp_path / "store.duckdb"
    zipped = tmp_path / "no-telling-ending"
    zipped.write_bytes(gzip.compress(stall_file.read_bytes()))
    assert tracekit.ingest(stall_file, zipped, db=store) == SPANS
    assert tracekit.ingest(stall_file, store, db=store) == SPANS
    assert tracekit.ingest(store, db=tmp_path / "copy.duckdb") == SPANS
    assert tracekit.open(store).requests().equals(tracekit.open(stall_file).requests())


def test_a_bad_file_leaves_no_store_and_does_not_change_one(stall_file, tmp_path):
    store, bad = tmp_path / "out" / "store.duckdb", tmp_path / "bad.jsonl"
    good = one_stall(run="other").write(tmp_path / "good.jsonl")
    bad.write_bytes(b"oops\n")
    with pytest.raises(tracekit.TracekitError, match=r"bad\.jsonl, line 1"):
        tracekit.ingest(good, bad, db=store)
    assert list(store.parent.iterdir()) == []
    tracekit.ingest(stall_file, db=store)
    with pytest.raises(tracekit.TracekitError):
        tracekit.ingest(good, bad, db=store)
    assert count_spans(store) == SPANS


def test_a_cut_off_last_line_is_a_problem_until_the_file_is_whole(stall_file, tmp_path):
    store = tmp_path / "store.duckdb"
    whole = one_stall(instance="second").write(stall_file).read_bytes()
    stall_file.write_bytes(whole[:-50])
    assert tracekit.ingest(stall_file, db=store) == SPANS
    with tracekit.open(store) as trace:
        assert "part-way through line 2" in trace.diagnose().problems[0]
    stall_file.write_bytes(whole)
    assert tracekit.ingest(stall_file, db=store) == 2 * SPANS
    assert tracekit.open(store).diagnose().problems == []


def test_a_cut_off_gzip_file_keeps_what_came_before(stall_file, tmp_path):
    member = gzip.compress(stall_file.read_bytes())
    (tmp_path / "cut.gz").write_bytes(member + member[:40])
    assert "cut off after line 1" in tracekit.open(tmp_path / "cut.gz").diagnose().problems[0]


def test_harmless_differences_in_a_file_change_nothing(stall_file, tmp_path):
    line = stall_file.read_bytes().strip()
    odd = tmp_path / "it's [odd]*.txt"
    odd.write_bytes(b"\xef\xbb\xbf" + line + b'\r\n\r\n{"resourceMetrics":[]}\r\n{}\r\n' + line)
    assert tracekit.open(odd).requests().equals(tracekit.open(stall_file).requests())


def test_several_runs_need_a_choice(tmp_path):
    for run in ("monday", "o'clock"):
        one_stall(run=run, instance=run).write(tmp_path / f"{run}.jsonl")
    (tmp_path / "notes.txt").write_text("not spans")
    with pytest.raises(tracekit.TracekitError, match=r"2 runs.*monday.*o'clock"):
        tracekit.open(tmp_path)
    assert tracekit.open(tmp_path, run="o'clock").requests().instance.tolist() == ["o'clock"] * 2


def test_attributes_keep_their_types(tmp_path):
    paper = one_stall()
    values = {
        "text": 'a "b"\n',
        "digits": "12",
        "int": 2**62 + 1,
        "real": 0.5,
        "flag": True,
        "list": ["x,y", "]"],
        "none": [],
    }
    paper.add("custom", 0, 1, values)
    found = tracekit.open(paper.write(tmp_path / "t.jsonl")).sql(
        "SELECT to_json(attributes) AS a FROM spans WHERE name = 'custom'"
    )
    assert json.loads(found.a[0]) == values


def test_a_trace_without_requests_says_what_it_holds(tmp_path):
    paper = Paper()
    paper.add("GET /health", 0, 1, {})
    with pytest.raises(tracekit.TracekitError, match="1 named 'GET /health'"):
        tracekit.open(paper.write(tmp_path / "web.jsonl"))


def test_newer_formats_are_refused(stall_file, tmp_path):
    paper = one_stall()
    paper.resource["tracekit.schema.version"] = 3
    with pytest.raises(tracekit.TracekitError, match="span schema 3"):
        tracekit.open(paper.write(tmp_path / "new.jsonl"))
    store = tmp_path / "store.duckdb"
    tracekit.ingest(stall_file, db=store)
    with duckdb.connect(store) as db:
        db.execute("UPDATE store_format SET version = 2")
    with pytest.raises(tracekit.TracekitError, match="store format 2"):
        tracekit.open(store)


def test_somebody_elses_database_is_left_alone(stall_file, tmp_path):
    other = tmp_path / "other.duckdb"
    with duckdb.connect(other) as db:
        db.execute("CREATE TABLE spans AS SELECT 1")
    with pytest.raises(tracekit.TracekitError, match="not a tracekit store"):
        tracekit.ingest(stall_file, db=other)
    assert count_spans(other) == 1


@pytest.mark.parametrize("name", ["spans-1.jsonl.gz", "store-1.duckdb.gz"])
def test_every_released_format_opens_whole(name, tmp_path):
    """These files were written once, by the release that introduced them. Never write them again."""
    path = tmp_path / name.removesuffix(".gz")
    path.write_bytes(gzip.decompress((FORMATS / name).read_bytes()))
    trace = tracekit.open(path)
    assert len(trace.sql("FROM spans")) == SPANS
    assert phases_ms(trace, "r0")["interference"] == 90


@pytest.mark.parametrize(
    ("name", "requests", "cause"),
    [("spans-1-pools.jsonl.gz", 8, "kv_transfer"), ("spans-1-vllm-plug-in.jsonl.gz", 26, "prefill_interference")],
)
def test_every_released_writers_recording_opens_whole(name, requests, cause):
    """Like those above, these are never written again."""
    found = tracekit.open(FORMATS / name).diagnose(test_advice=False)
    assert (found.metrics["statuses"], found.findings[0].cause, found.problems) == ({"ok": requests}, cause, [])


def test_a_file_of_several_batches_is_read_whole_and_none_is_kept_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    monkeypatch.setattr(otlp_json, "_BATCH_BYTES", 2 * otlp_json.PIECE_BYTES)
    texts, as_arrow, most_alive = weakref.WeakValueDictionary(), pieces.Piece.as_arrow, 0

    def watched(piece):
        nonlocal most_alive
        texts[id(piece.numbers)] = piece.numbers
        most_alive = max(most_alive, len(texts))
        return as_arrow(piece)

    monkeypatch.setattr(pieces.Piece, "as_arrow", watched)
    papers = [one_stall(run=f"run-{number}") for number in range(20)]
    (path,) = {paper.write(tmp_path / "many.jsonl") for paper in papers}
    assert tracekit.ingest(path, db=tmp_path / "store.duckdb") == sum(len(paper.spans) for paper in papers)
    assert most_alive <= 4


def test_the_memory_limit_can_be_set_and_running_out_names_it(stall_file, monkeypatch):
    monkeypatch.setenv("TRACEKIT_MEMORY_GB", "lots")
    with pytest.raises(tracekit.TracekitError, match="TRACEKIT_MEMORY_GB must be a number"):
        tracekit.open(stall_file)
    monkeypatch.setenv("TRACEKIT_MEMORY_GB", "0.1")
    monkeypatch.setattr(
        "tracekit.analysis.recording.read_run", lambda db, *_: db.sql("SELECT list(range) FROM range(1e8::INT)").df()
    )
    with pytest.raises(tracekit.TracekitError, match=r"more than 0\.1 GB.*raise TRACEKIT_MEMORY_GB"):
        tracekit.open(stall_file)
