"""Traces from an independent model, each with its true ledger and one planted cause."""

import json

import pytest

import tracekit
from tests.support.thorough import only_some


@pytest.mark.parametrize("half", only_some([0, 1]))
def test_every_known_answer(shared_data, cli, subtests, tmp_path, half):
    truths = sorted((shared_data / "known-answer").glob("*.truth.json"))[half::2]
    assert truths
    for truth_file in truths:
        with subtests.test(truth_file.name):
            store = tmp_path / f"{truth_file.stem}.duckdb"
            tracekit.ingest(str(truth_file).replace("truth.json", "otlp.jsonl.gz"), db=store)
            check(cli, json.loads(truth_file.read_text()), store)


def check(cli, truth, path):
    requests = {request["request_id"]: request for request in cli("requests", path, "--json").json}
    assert requests.keys() == truth["requests"].keys()
    for request_id, expected in truth["requests"].items():
        found = requests[request_id]
        assert (found["ttft_ns"], found["e2e_ns"]) == (expected["ttft_ns"], expected["e2e_ns"])
        misplaced_ns = sum(abs(ns - found["phases_ns"][phase]) for phase, ns in expected["phases_ns"].items()) / 2
        assert misplaced_ns <= 0.05 * expected["e2e_ns"]

    diagnosis = cli("diagnose", path, *truth["args"], "--no-test-advice", "--json").json
    for metric in ("ttft_ms", "itl_ms"):
        assert diagnosis["metrics"][metric] == pytest.approx(truth[metric], rel=1e-12)
    assert diagnosis["problems"] == []
    assert next((finding["cause"] for finding in diagnosis["findings"]), None) == truth["cause"]
    if truth["cause"] == "prefill_interference":
        worst = next(iter(truth["interference_caused_ns"]))
        assert cli("blame", path, "--json").json[0]["request_id"] == worst == diagnosis["findings"][0]["culprits"][0]
