"""The digest is a cache: whatever state it is in, the answers are those of the spans."""

import gzip
import json

import duckdb
import pytest

import tracekit
from benchmarks.simulation import Simulation, make_limits
from tests.conftest import ROOT
from tests.support.paper import one_stall
from tracekit.formats.workloads.request import Request


def answers(path):
    with tracekit.open(path, all_runs=True) as trace:
        return trace.requests().to_csv(), trace.blame().to_csv()


def test_a_row_stands_for_a_whole_stretch_of_decoding(tmp_path):
    workload = [Request(arrival_ns=0, input_tokens=8, output_tokens=200)] * 3
    tracekit.ingest(Simulation(make_limits()).run(workload).write(tmp_path / "t.jsonl"), db=tmp_path / "t.duckdb")
    with duckdb.connect(tmp_path / "t.duckdb") as db:
        assert db.sql("SELECT count(*) FROM digest.stretches").fetchall() == [(6,)]
    assert len(tracekit.open(tmp_path / "t.duckdb").sql("FROM tokens")) == 600


def test_spans_stored_one_by_one_and_backwards_give_what_the_whole_file_does(stall_file, tmp_path):
    request, store = json.loads(stall_file.read_text()), tmp_path / "t.duckdb"
    scope = request["resourceSpans"][0]["scopeSpans"][0]
    for span in scope["spans"][::-1]:
        scope["spans"] = [span]
        (tmp_path / "one.jsonl").write_text(json.dumps(request))
        tracekit.ingest(tmp_path / "one.jsonl", db=store)
    assert answers(store) == answers(stall_file)


@pytest.mark.parametrize(
    "change",
    [
        "DROP SCHEMA digest CASCADE",
        "UPDATE digest.version SET version = 0; DELETE FROM digest.stretches",
        "UPDATE digest.writers SET spans = spans - 1; DELETE FROM digest.steps",
    ],
    ids=["missing", "of another version", "behind the spans"],
)
def test_a_digest_that_cannot_be_trusted_is_derived_again_without_writing(change, stall_file, tmp_path):
    store = tmp_path / "t.duckdb"
    tracekit.ingest(stall_file, db=store)
    with duckdb.connect(store) as db:
        db.execute(change)
    before, expected = store.read_bytes(), answers(stall_file)
    assert answers(store) == expected
    assert store.read_bytes() == before
    tracekit.ingest(store, db=store)
    with duckdb.connect(store) as db:
        assert db.sql("SELECT count(*) FROM digest.steps").fetchall() == [(5,)]
    assert answers(store) == expected


def test_a_released_store_takes_more_spans(tmp_path):
    store = tmp_path / "old.duckdb"
    store.write_bytes(gzip.decompress((ROOT / "tests/formats/store-1.duckdb.gz").read_bytes()))
    with tracekit.open(store) as trace:
        run, before = trace.run, trace.requests()
    tracekit.ingest(one_stall(run="more").write(tmp_path / "more.jsonl"), db=store)
    assert tracekit.open(store, run=run).requests().equals(before)
    assert list(tracekit.open(store, run="more").requests().request_id) == ["r0", "r1"]
