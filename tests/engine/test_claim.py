"""A new recording takes its path, and never destroys one that a crash has made valuable."""

import gzip
import subprocess
import sys

import pytest

from instrumented_engine import EngineError
from instrumented_engine.telemetry.claim import claimed
from tests.support.paper import one_stall


def open_request(path):
    paper = one_stall()
    paper.spans = []
    paper.request(7, 0, None)
    return paper.write(path).read_bytes()


@pytest.mark.parametrize(
    ("name", "contents", "is_kept"),
    [
        ("t.jsonl", lambda path: one_stall().write(path).read_bytes(), False),
        ("t.jsonl", lambda path: one_stall().write(path).read_bytes()[:-9], True),
        ("t.jsonl", lambda path: one_stall().write(path).read_bytes() + b"\0" * 99, True),
        ("t.jsonl", open_request, True),
        ("t.jsonl.gz", lambda path: gzip.compress(one_stall().write(path).read_bytes()), False),
        ("t.jsonl.gz", lambda path: gzip.compress(one_stall().write(path).read_bytes())[:-9], True),
    ],
    ids=["whole", "cut", "NUL tail", "open request", "whole gzip", "cut gzip"],
)
def test_a_recording_is_replaced_only_if_it_ended_well(tmp_path, caplog, name, contents, is_kept):
    path = tmp_path / name
    path.write_bytes(old := contents(path))
    with claimed(path):
        assert path.read_bytes() == b""
    others = [other for other in tmp_path.iterdir() if other != path]
    assert [other.read_bytes() for other in others] == [old] * is_kept
    for other in others:
        assert other.name.startswith("t.previous-") and other.name.endswith(name[1:]) and str(other) in caplog.text


def test_a_recording_that_was_killed_while_idle_is_kept_too(tmp_path):
    program = """
import os, pathlib, sys
from instrumented_engine.telemetry.claim import claimed
with claimed(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), 9)
"""
    subprocess.run([sys.executable, "-c", program, path := tmp_path / "t.jsonl"])
    one_stall().write(path)
    with claimed(path):
        pass
    assert sorted(other.name.split("-")[0] for other in tmp_path.iterdir()) == ["t.jsonl", "t.previous"]


def test_restarts_within_a_second_keep_every_recording_and_a_live_one_is_left_alone(tmp_path):
    path = tmp_path / "t.jsonl"
    for text in "abc":
        with claimed(path, keeps_previous=True):
            path.write_text(text)
            with pytest.raises(EngineError, match="another recording"), claimed(path, keeps_previous=True):
                pass
    assert sorted(other.read_text() for other in tmp_path.iterdir()) == ["a", "b", "c"]
