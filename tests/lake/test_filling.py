import json
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import duckdb
import pytest

import tracekit
from tests.conftest import ROOT
from tests.support.paper import EPOCH_NS, MS, Paper, one_stall
from tracekit.formats.sources import span_files
from tracekit.lake import filling
from tracekit.lake.layout import partitions_of
from tracekit.lake.parts import load_partitions
from tracekit.lake.place import Lake
from tracekit.lake.pruning import prune
from tracekit.lake.tasks import Runner
from tracekit.store.database import connect, value
from tracekit.store.files import attach_empty_store


@pytest.fixture
def no_rollups(monkeypatch):
    """They take seconds, and are tested with reading."""
    monkeypatch.setattr(filling, "roll_up", lambda *_: None)


@pytest.fixture
def halves(tmp_path):
    """Two files that share a third of nine spans."""
    paper = one_stall()
    spans = paper.spans
    for name, own in (("a.jsonl", spans[:6]), ("b.jsonl", spans[3:])):
        paper.spans = own
        paper.write(tmp_path / name)
    return tmp_path / "a.jsonl", tmp_path / "b.jsonl"


def plainly(lake, columns="count(*)"):
    return duckdb.connect().execute(f"SELECT {columns} FROM read_parquet(?)", [f"{lake}/spans/**/*.parquet"]).fetchall()


def spans_read(lake, partitions=None):
    db = attach_empty_store(connect())
    load_partitions(db, lake, partitions or partitions_of(lake.parts()))
    return value(db, "SELECT count(*) FROM store.spans")


def test_spans_count_once_and_plain_duckdb_reads_them(halves, tmp_path, cli, no_rollups):
    lake = tmp_path / "lake"
    assert [cli("ingest", file, "--lake", lake, "--json").json["spans"] for file in halves * 2] == [6, 9, 9, 9]
    assert plainly(lake) == [(9,)] and len(list(lake.rglob("*.parquet"))) == 1
    columns = """DISTINCT instance, "window", resource ->> 'tracekit.run.name'"""
    assert plainly(lake, columns) == [("engine-0", "20260921T1410Z", "paper")]


def test_writers_at_once_lose_and_repeat_nothing(halves, tmp_path, no_rollups):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda file: tracekit.ingest(file, lake=tmp_path / "lake"), halves * 3))
    assert spans_read(Lake.open(str(tmp_path / "lake"))) == 9


def test_a_reader_outlives_a_merge(halves, tmp_path, no_rollups):
    lake = Lake.open_or_create(str(tmp_path / "lake"))
    for file in halves:
        filling.append(lake, span_files(file), Runner(), are_several=False)
    listed = partitions_of(lake.parts())
    assert spans_read(lake, listed) == 9
    tracekit.ingest(halves[0], lake=lake.place)
    assert not set(lake.parts()) & set(listed[0].parts) and spans_read(lake, listed) == 9


class Killed(BaseException):
    pass


def test_a_writer_killed_at_any_change_leaves_the_lake_whole(halves, tmp_path, monkeypatch, no_rollups):
    from fsspec.implementations.local import LocalFileSystem

    def dying(name, changes, last):
        def change(fs, path, *target):
            if next(changes) < last:
                return real[name](fs, path, *target)
            for half_written in target:
                fs.pipe_file(half_written, b"PAR1")
            raise Killed

        return change

    real = {name: getattr(LocalFileSystem, name) for name in ("put_file", "rm_file")}
    for last in count():
        lake, changes = tmp_path / f"lake-{last}", count()
        tracekit.ingest(halves[0], lake=lake)
        with monkeypatch.context() as patch:
            for name in real:
                patch.setattr(LocalFileSystem, name, dying(name, changes, last))
            try:
                tracekit.ingest(halves[1], lake=lake)
                break
            except Killed:
                pass
        assert spans_read(Lake.open(str(lake))) in (6, 9)
        assert tracekit.ingest(halves[1], lake=lake) == plainly(lake)[0][0] == 9
    assert last >= 4


def test_names_from_a_trace_stay_names(tmp_path, no_rollups):
    names = ["../../up", "a b/c*'d%2F", "é" * 300, "é" * 299 + "x"]
    for name in names:
        one_stall(run=name, instance=name).write(tmp_path / "odd.jsonl")
    lake = tmp_path / "a [lake]'s place"
    assert tracekit.ingest(tmp_path / "odd.jsonl", lake=lake) == 36
    assert {len(file.relative_to(lake).parts) for file in tmp_path.rglob("*.parquet")} == {5}
    assert tracekit.open(lake, run=names[1]).sql("FROM instances").instance.tolist() == [names[1]]


def test_damage_goes_with_the_spans_from_lake_to_lake_to_store(stall_file, tmp_path, cli, caplog, no_rollups):
    sound = stall_file.read_bytes()
    stall_file.write_bytes(sound + sound[:100])
    tracekit.ingest(stall_file, lake=tmp_path / "first")
    assert "stall.jsonl ends part-way" in caplog.text
    assert tracekit.ingest(tmp_path / "first", lake=tmp_path / "second") == 9
    assert tracekit.ingest(tmp_path / "second", db=tmp_path / "store.duckdb") == 9
    assert "stall.jsonl" in cli("blame", tmp_path / "store.duckdb").err
    stall_file.write_bytes(sound)
    tracekit.ingest(stall_file, lake=tmp_path / "first")
    assert list((tmp_path / "first" / "problems").iterdir()) == []


def test_bad_places_are_named(stall_file, tmp_path, cli, no_rollups):
    lake = tmp_path / "lake"
    assert "holds other files, such as stall.jsonl" in cli("ingest", stall_file, "--lake", tmp_path).err
    assert "give either --db" in cli("ingest", stall_file).err
    assert "there is no lake at memory://nowhere:" in cli("diagnose", "memory://user:secret@nowhere").err
    assert "Protocol not known: odd" in cli("diagnose", "odd://place").err
    tracekit.ingest(stall_file, lake=lake)
    (part,) = lake.rglob("*.parquet")
    part.write_bytes(part.read_bytes()[:500])
    assert f"{part.relative_to(lake)} is damaged" in cli("diagnose", lake).err
    (lake / "lake.json").write_text(json.dumps({"format": 2}))
    for command in (("diagnose", lake), ("ingest", stall_file, "--lake", lake)):
        assert "has lake format 2, and this tracekit reads 1: upgrade it" in cli(*command).err


def test_pruning_takes_whole_windows_oldest_first(tmp_path, no_rollups):
    paper, now_ms = Paper(), (time.time_ns() - EPOCH_NS) / MS
    for key, hours in enumerate((0, 1, 2, 3, 4)):
        paper.request(key, now_ms - hours * 3.6e6, now_ms - hours * 3.6e6 + 1)
    tracekit.ingest(paper.write(tmp_path / "hours.jsonl"), lake=tmp_path / "lake")
    lake = Lake.open(str(tmp_path / "lake"))
    windows = lake.windows()
    for limit, kept in (({}, 5), ({"keep_s": 3.5 * 3600}, 4), ({"keep_bytes": 1e9}, 4), ({"keep_bytes": 1}, 2)):
        prune(lake, **limit)
        assert lake.windows() == windows[-kept:]


def test_a_lake_of_format_1_opens_whole(tmp_path):
    with tarfile.open(ROOT / "tests/formats/lake-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    lake, file = tracekit.open(tmp_path / "lake"), tracekit.open(ROOT / "tests/formats/spans-1.jsonl.gz")
    every_span = "FROM spans ORDER BY span_id"
    assert lake.sql(every_span).equals(file.sql(every_span)) and lake.requests().equals(file.requests())
