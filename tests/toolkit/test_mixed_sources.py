"""Each instance is read as its own source recorded it."""

import json

import pytest

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from tests.support import other_engines
from tracekit.experiments.traffic import Traffic
from tracekit.formats.flat_spans import request_of
from tracekit.formats.workloads.request import Request

NUM_REQUESTS = 30
PLUG_IN = {"service.instance.id": "full", "tracekit.run.name": "vllm"}
OTHERS = {"vllm-v1": lambda run: other_engines.flat(run, "vllm-v1"), "sglang": other_engines.sglang}


def served(name, **settings):
    traffic = Traffic(Costs().calibration(), seed=0)
    workload = [
        Request(**vars(request) | {"request_id": f"{name}-{number}"})
        for number, request in enumerate(traffic.chats(traffic.arrivals(NUM_REQUESTS, 20)))
    ]
    return Simulation(make_limits(**settings)).run(workload)


def write_as(engine, run, path, instance):
    spans = (({"service.instance.id": instance}, None, span) for span in OTHERS[engine](run))
    path.write_text(json.dumps(request_of(spans)) + "\n")
    return path


@pytest.mark.parametrize("engine", OTHERS)
def test_a_mixed_fleet_counts_every_request_and_says_where_it_sees_less(engine, tmp_path):
    ours = served("a").write(tmp_path / "a.jsonl", facts=PLUG_IN)
    theirs = write_as(engine, served("b", max_seqs=1), tmp_path / "b.jsonl", "outline")
    outline = "a1b2c3d4:2" if engine == "sglang" else "outline"  # SGLang's instance is its scheduler.
    fleet = tracekit.open(tmp_path, all_runs=engine == "sglang")
    requests, diagnosis = fleet.requests(), fleet.diagnose()

    assert requests.groupby("instance").size().to_dict() == {"full": NUM_REQUESTS, outline: NUM_REQUESTS}
    assert diagnosis.metrics["requests"] == 2 * NUM_REQUESTS
    for instance, path in (("full", ours), (outline, theirs)):
        ledger = (
            "SELECT request_id, phase, ns FROM ledger JOIN requests USING (request_id) WHERE ? IN (requests.instance)"
        )
        alone, together = (trace.sql(f"{ledger} ORDER BY ALL", [instance]) for trace in (tracekit.open(path), fleet))
        assert len(alone) > NUM_REQUESTS
        assert together.equals(alone)
    assert diagnosis.findings[0].cause == "queueing"
    no_span = next(line for line in diagnosis.cannot_tell if "left no span" in line)
    assert outline in no_span
    assert "full" not in no_span
    assert not any("left no span" in line for line in fleet.select(instance="full").diagnose().cannot_tell)


def test_an_engine_that_is_recorded_twice_is_read_once_from_the_fuller_record(tmp_path):
    run = served("a")
    run.write(tmp_path / "plug-in.jsonl", facts=PLUG_IN)
    write_as("vllm-v1", run, tmp_path / "own.jsonl", "outline")
    trace = tracekit.open(tmp_path)
    assert list(trace.requests().instance) == ["full"] * NUM_REQUESTS
    assert trace.diagnose().problems == []
