"""Whatever becomes of the files, the watcher gets every span, and judges it once."""

import gzip
from contextlib import closing
from types import SimpleNamespace

import pytest

from benchmarks.arrivals import append
from tests.support.other_formats import ALL
from tests.support.paper import Paper, one_stall
from tests.support.thorough import only_some
from tracekit.lake.parts import load_parts, write_parts
from tracekit.lake.place import Lake
from tracekit.store.database import connect, value
from tracekit.store.files import attach_empty_store, attach_trace
from tracekit.transport.watch.folder import FolderFeed
from tracekit.transport.watch.lake import LakeFeed
from tracekit.transport.watch.state import State


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    """Line `n` has one span, named `n`, which ends `n` times four minutes in."""
    path = tmp_path_factory.mktemp("lines") / "t.jsonl"
    for number in range(6):
        paper = Paper()
        paper.add(str(number), number * 240_000, number * 240_000 + 1, {})
        paper.write(path)
    return path.read_bytes().splitlines(keepends=True)


@pytest.fixture
def reader(tmp_path):
    """`read` gives the names of the spans that are new. `start` begins again from the saved state."""
    folder, complaints = tmp_path / "spans", []
    folder.mkdir()

    def start(trace=folder):
        own.state = State.model_validate_json(own.state.model_dump_json())
        if isinstance(trace, Lake):
            own.feed = LakeFeed(trace, own.state, complaints.append)
        else:
            own.feed = FolderFeed(trace, own.state, tmp_path, complaints.append)

    def read():
        list(own.feed.read(db, 0))
        return "".join(sorted(name for (name,) in db.execute("DELETE FROM store.spans RETURNING name").fetchall()))

    own = SimpleNamespace(folder=folder, complaints=complaints, start=start, read=read, state=State(subject=""))
    with closing(attach_empty_store(connect())) as db:
        start()
        yield own


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda line: ALL["prefixed protobuf"]([line])])
def test_a_record_that_is_half_written_waits_even_over_a_restart(reader, lines, pack):
    first, second, third = map(pack, lines[:3])
    append(path := reader.folder / "a", first + second[:40])
    assert (reader.read(), reader.read()) == ("0", "")
    reader.start()
    append(path, second[40:] + third)
    assert reader.read() == "12"
    assert reader.complaints == []


def test_lines_that_end_in_a_carriage_return_alone_are_not_waited_for(reader, lines):
    (reader.folder / "a.jsonl").write_bytes(b"".join(line.rstrip() + b"\r" for line in lines[:2]))
    assert len(reader.read()) == 2


def test_a_file_is_renamed_compressed_and_removed(reader, lines):
    append(path := reader.folder / "a.jsonl", lines[0])
    reader.start(path)
    append(reader.folder / "another.jsonl", lines[5])
    assert reader.read() == "0"
    append(path, lines[1])
    path.rename(aside := reader.folder / "aside")
    append(path, lines[2])
    assert reader.read() == "12"
    append(path, lines[3])
    append(reader.folder / "a.jsonl.1.gz", gzip.compress(path.read_bytes()))
    for gone in (path, aside):
        gone.unlink()
    assert reader.read() == "3"
    assert (len(reader.state.cursors), reader.complaints) == (1, [])


def test_a_file_is_cut_short_and_filled_past_where_it_was(reader, lines):
    append(path := reader.folder / "a.jsonl", lines[0])
    assert reader.read() == "0"
    path.write_bytes(lines[1] + lines[2])
    assert reader.read() == "12"


def test_damage_costs_only_its_own_record_and_is_placed_in_its_own_file(reader, lines):
    append(reader.folder / "a.jsonl", lines[0] + b'{"resourceSpans":[{"scopeSpans"}\n' + lines[1])
    append(reader.folder / "b.jsonl.gz", gzip.compress(lines[2]) + gzip.compress(lines[3])[:10] + b"\xff" * 9)
    append(reader.folder / "b.jsonl.gz", gzip.compress(lines[4]))
    append(reader.folder / "notes.txt", b"not spans")
    assert reader.read() == "0124"
    assert sorted(text.partition(": ")[0] for text in reader.complaints) == [
        "a.jsonl, line 2",
        "b.jsonl.gz",
        f"passed over {reader.folder / 'notes.txt'}, as it holds no spans",
    ]


@pytest.mark.parametrize("name", only_some(ALL, every=5))
def test_a_file_appears_in_any_format(reader, tmp_path, name):
    paper = one_stall()
    data = ALL[name](paper.write(tmp_path / "plain").read_bytes().splitlines(keepends=True))
    append(path := reader.folder / "a", data[: len(data) // 2])
    early = reader.read()
    append(path, data[len(data) // 2 :])
    assert (early + reader.read()).count("engine_step") == 5


def test_a_lake_is_read_in_order_of_time_through_merges_and_damage(reader, lines, tmp_path):
    lake = Lake.open_or_create(str(tmp_path / "lake"))

    def write(*numbers):
        (path := tmp_path / "more.jsonl").write_bytes(b"".join(lines[number] for number in numbers))
        with closing(connect()) as db:
            attach_trace(db, path)
            return write_parts(db, lake)

    write(0), write(1), write(3), write(5)
    reader.start(lake)
    assert reader.read() == "01"
    assert reader.feed.unread_from_ns == lake.parts()[2].first_ns
    unread = lake.parts()[2]
    with closing(attach_empty_store(connect())) as db:
        load_parts(db, lake, [unread])
        db.execute("INSERT INTO store.spans SELECT * REPLACE ('+' AS name) FROM store.spans")
        assert value(db, "SELECT count(*) FROM store.spans") == 2
        write_parts(db, lake)
    lake.remove([unread.path])
    assert reader.read() + reader.read() + reader.read() == "+35"
    assert reader.feed.unread_from_ns is None
    lake.write(write(4)[0].path, b"spoiled")
    reader.start(lake)
    assert (reader.read(), reader.read()) == ("", "")
    assert ["is damaged" in text for text in reader.complaints] == [True]
