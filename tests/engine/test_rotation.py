"""Files that rotate, and the deleting of old ones."""

import gzip
import os
import time
from contextlib import closing

import pytest

import instrumented_engine as ie
from benchmarks.simulation import Simulation, make_limits
from instrumented_engine.config import ServerTrace
from instrumented_engine.rotation import Rotation
from instrumented_engine.telemetry import rotating_files
from instrumented_engine.telemetry.resource import describe_run
from instrumented_engine.telemetry.rotating_files import RotatingFiles
from instrumented_engine.telemetry.writer_process import WriterProcess
from tests.support.traces import as_read
from tests.support.waiting import wait_until
from tracekit.formats.sniffing import sniff
from tracekit.formats.workloads.request import Request
from tracekit.store import files as store_files

LINE_MIB, LINE_GIB = 10 / 2**20, 10 / 2**30


def series(folder, **settings):
    return closing(RotatingFiles(folder / "a.b.jsonl", Rotation(**settings)))


def append(files, *numbers):
    for number in numbers:
        files.append(b"%9d\n" % number)


def numbers_in(folder):
    texts = (
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in folder.iterdir()
    )
    return sorted(list(map(int, text.split())) for text in texts)


def make_old(*paths):
    for path in paths:
        os.utime(path, (time.time() - 7200,) * 2, follow_symlinks=False)


def test_a_full_file_is_followed_by_a_new_one_and_nothing_is_deleted_unasked(tmp_path):
    with series(tmp_path, rotate_mib=2 * LINE_MIB) as files:
        append(files, 0, 1, 2)
        make_old(*tmp_path.iterdir())
        append(files, 3, 4)
    assert numbers_in(tmp_path) == [[0, 1], [2, 3], [4]]


def test_a_compressed_file_is_whole_at_every_moment_and_gives_way_when_old(tmp_path, monkeypatch):
    with series(tmp_path, rotate_minutes=1, compress=True) as files:
        append(files, 0)
        (first,) = tmp_path.glob("a.b-*.jsonl.gz")
        start = first.read_bytes()
        append(files, 1)
        assert (numbers_in(tmp_path), first.read_bytes()[: len(start)]) == ([[0, 1]], start)
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 61)
        append(files, 2, 3)
    assert numbers_in(tmp_path) == [[0, 1], [2, 3]]


def test_a_file_that_was_taken_away_is_not_begun_again(tmp_path):
    with series(tmp_path) as files:
        append(files, 0)
        (taken := next(tmp_path.iterdir())).unlink()
        append(files, 1)
    assert (numbers_in(tmp_path), taken.exists()) == ([[1]], False)


@pytest.mark.parametrize(("lines_kept", "left"), [(2, [[3], [4], [5]]), (0.1, [[4], [5]])])
def test_the_oldest_go_beyond_a_size_and_never_the_newest(tmp_path, lines_kept, left):
    with series(tmp_path, keep_gib=lines_kept * LINE_GIB) as files:
        append(files, *range(6))
    assert numbers_in(tmp_path) == left


def test_only_its_own_files_are_deleted_and_none_that_is_being_written(tmp_path):
    stamp = "20260101T000000Z-abcdef"
    others = ["a.b.jsonl", f"aXb-{stamp}.jsonl", f"a.b-c-{stamp}.jsonl", f"a.b-{stamp}.jsonl.bak", "a.b-notes.jsonl"]
    for name in [*others, f"a.b-{stamp}.jsonl.gz", f".a.b-{stamp}.jsonl.draft"]:
        (tmp_path / name).write_text("7\n")
    (link := tmp_path / f"a.b-{stamp}.jsonl").symlink_to("a.b.jsonl")
    before = set(tmp_path.iterdir())
    with series(tmp_path) as neighbour:
        append(neighbour, 0)
        (live,) = set(tmp_path.iterdir()) - before
        make_old(*tmp_path.iterdir())
        with series(tmp_path, keep_hours=1):
            assert {path.name for path in tmp_path.iterdir()} == {*others, link.name, live.name}
    with series(tmp_path, keep_hours=1):
        assert not live.exists()


def test_files_grow_old_while_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(rotating_files, "_TIDY_INTERVAL_S", 0.01)
    with series(tmp_path, keep_hours=0.05 / 3600) as files:
        append(files, 0)
        wait_until(lambda: not any(tmp_path.iterdir()))
        assert numbers_in(tmp_path) == []


@pytest.mark.parametrize(
    ("variable", "text", "words"),
    [
        ("KEEP_GIB", "9G", "TRACEKIT_KEEP_GIB must be a number"),
        ("KEEP_HOURS", "0", "above 0"),
        ("COMPRESS", "zstd", "1 or 0"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variable, text, words):
    monkeypatch.setenv(f"TRACEKIT_{variable}", text)
    with pytest.raises(ie.EngineError, match=words):
        Rotation.from_environment()


def test_a_rotated_folder_is_a_trace_also_when_a_file_goes_while_it_is_read(tmp_path, monkeypatch):
    trace = ServerTrace(tmp_path / "new" / "s.jsonl", detail="changes", rotation=Rotation(LINE_MIB, compress=True))
    records = Simulation(make_limits()).run([Request(arrival_ns=0, input_tokens=8, output_tokens=60)] * 3).records
    writer = WriterProcess(trace, None, [describe_run(trace, make_limits(), {})], None)
    for start in range(0, len(records), 20):
        writer.send(records[start : start + 20])
    writer.close()
    listed = list(map(sniff, sorted((tmp_path / "new").iterdir())))
    assert len(listed) == 4
    listed[1].path.unlink()
    monkeypatch.setattr(store_files, "span_files", lambda *_: listed)
    assert as_read(tmp_path / "new").problems[:2] == [
        f"{listed[1].path.name}, line 1: the file has just been deleted. None of it was read.",
        "20 steps missing: step ids skip them.",
    ]
