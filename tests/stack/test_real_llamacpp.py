"""A real llama.cpp server with too few slots. `make test-llamacpp` runs these."""

import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tracekit
from tests.support.llamacpp import serving_llamacpp, write_model

pytestmark = pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="needs llama.cpp: make test-llamacpp")

CLIENTS, FEW_SLOTS, REQUESTS = 8, 2, 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf")


def loaded(folder, model, slots):
    """Runs `tracekit load` against a server, and returns the `spans`, `metrics` and `log` that they left."""
    rows = (
        {"timestamp": 0, "input_length": 12 + row % 20, "output_length": 40 + 7 * row % 50} for row in range(REQUESTS)
    )
    (workload := folder / "workload.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with serving_llamacpp(folder, model, slots) as server:
        flags = ("--url", server.url, "--workload", workload, "--concurrency", CLIENTS, "--out", folder / "load.jsonl")
        subprocess.run([sys.executable, "-m", "tracekit", "load", "--scrape", *map(str, flags)], check=True)
    alone = shutil.copy(folder / "load.jsonl", folder / "alone.jsonl")
    return SimpleNamespace(spans=alone, metrics=folder / "load.jsonl.prom", log=server.log, both=folder / "load.jsonl")


@pytest.fixture(scope="module")
def few_slots(tmp_path_factory, model):
    return loaded(tmp_path_factory.mktemp("few-slots"), model, FEW_SLOTS)


@pytest.fixture(scope="module")
def enough_slots(tmp_path_factory, model):
    return loaded(tmp_path_factory.mktemp("enough-slots"), model, CLIENTS)


def test_every_request_is_served_and_keeps_the_servers_timings(few_slots):
    requests = tracekit.open(few_slots.spans).requests()
    assert list(requests.status) == ["ok"] * REQUESTS
    assert (requests[["prefill_ns", "decode_ns"]] > 0).all(axis=None)


def test_too_few_slots_are_diagnosed_from_load(few_slots):
    first, *_ = tracekit.open(few_slots.spans).diagnose().findings
    assert first.cause == "queueing"
    assert f"no more than {FEW_SLOTS} ran at once" in first.summary
    assert "--parallel" in first.advice


def test_a_slot_for_each_client_is_no_limit(enough_slots):
    assert "queueing" not in [finding.cause for finding in tracekit.open(enough_slots.spans).diagnose().findings]


@pytest.mark.parametrize("source", ["metrics", "log", "both"])
def test_the_servers_own_records_say_the_same(few_slots, enough_slots, source):
    first, *_ = tracekit.open(getattr(few_slots, source)).diagnose().findings
    assert first.cause == "queueing"
    assert re.search(rf"--parallel(, which seems to be| from) {FEW_SLOTS}\b", first.advice)
    assert "queueing" not in [one.cause for one in tracekit.open(getattr(enough_slots, source)).diagnose().findings]
