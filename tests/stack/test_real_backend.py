"""Spans reach MLflow, a backend that we did not write, and come back with the right tree."""

import base64
import os
import signal
import subprocess
from contextlib import suppress

import pytest
import requests

import instrumented_engine as ie
import tracekit
from tests.conftest import ROOT
from tests.support.servers import free_port
from tests.support.waiting import wait_until

EXPERIMENT = "x-mlflow-experiment-id=0"
NO_OUTSIDE_CONTACT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
}


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    if not os.environ.get("MLFLOW_PROGRAM"):
        pytest.skip("needs MLflow: make test-backend")
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [os.environ["MLFLOW_PROGRAM"], "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", "sqlite:///mlflow.db"]
    with subprocess.Popen(command, cwd=folder, env=os.environ | NO_OUTSIDE_CONTACT, start_new_session=True) as process:

        def is_up():
            assert process.poll() is None
            with suppress(requests.ConnectionError):
                return requests.get(f"http://127.0.0.1:{port}/health").ok

        try:
            wait_until(is_up, 180)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def read_back(url, trace_id):
    response = requests.get(f"{url}/api/3.0/mlflow/traces/get", {"trace_id": f"tr-{trace_id}"})
    assert response.ok, response.text
    return response.json()["trace"]["spans"]


def assert_same_trees(url, trace):
    def as_hex(encoded):
        return base64.b64decode(encoded or "").hex()

    for trace_id in trace.requests().trace_id:
        query = "SELECT span_id, coalesce(parent_span_id, ''), name, end_ns - start_ns FROM spans WHERE trace_id = ?"
        expected = set(trace.sql(query, [trace_id]).itertuples(index=False, name=None))
        assert {name for _, _, name, _ in expected} >= {"request", "queue", "prefill_chunk", "decode_step"}
        assert expected == {
            (
                *(as_hex(span["span_id"]), as_hex(span.get("parent_span_id")), span["name"]),
                int(span["end_time_unix_nano"]) - int(span["start_time_unix_nano"]),
            )
            for span in read_back(url, trace_id)
        }


def test_live_from_the_engine(mlflow, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", mlflow)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", EXPERIMENT)
    config = ie.EngineConfig(token_budget=8, block_size=4, num_blocks=16)
    with ie.Engine(tiny_model, config, trace=ie.TraceConfig(tmp_path / "t.jsonl")) as engine:
        engine.generate(["a first prompt", "a second"], ie.SamplingParams(max_tokens=40))
    assert_same_trees(mlflow, tracekit.open(tmp_path / "t.jsonl"))


def test_an_exported_file_with_its_ledger(mlflow, cli):
    sample = ROOT / "sample_traces" / "prefill_interference.jsonl.gz"
    assert cli("export", sample, "--endpoint", mlflow, "--header", EXPERIMENT, "--ledger", "--shift-to-now").code == 0
    trace = tracekit.open(sample)
    assert_same_trees(mlflow, trace)
    victim = trace.requests().nlargest(1, "interference_ns").iloc[0]
    (root,) = (span for span in read_back(mlflow, victim.trace_id) if span["name"] == "request")
    (booked,) = (item["value"] for item in root["attributes"] if item["key"] == "tracekit.ledger.interference_ns")
    assert int(booked["int_value"]) == victim.interference_ns
