"""Metrics fill the gaps in vLLM's own spans."""

import shutil

import pytest

import tracekit
from tests.support.fleets import Fleet, traffic
from tests.support.monitored import before_and_after, monitored, write_scrapes
from tracekit.diagnosis.causes import CAUSES
from tracekit.diagnosis.series.causes import SERIES_CAUSES


@pytest.fixture(scope="module")
def fleet():
    return Fleet(replicas=2, slots=4).run(traffic(28, 20))


@pytest.fixture
def folder(fleet, tmp_path):
    fleet.write_as_vllm(tmp_path / "spans.jsonl")
    return tmp_path


def test_series_name_the_causes_that_spans_do():
    assert {cause.name for cause in SERIES_CAUSES} < {cause.name for cause in CAUSES}


def test_each_replica_s_queue_gets_the_reason_that_its_metrics_give(fleet, folder, caplog):
    slots_bound, kv_bound = monitored(fleet)[0], monitored(fleet, kv_slots=4)[1]
    write_scrapes(folder / "metrics.prom", [slots_bound, kv_bound], every_s=2)
    trace = tracekit.open(folder)
    diagnosis = trace.diagnose(test_advice=False)
    assert {one.cause: one.instances for one in diagnosis.findings} == {"queueing": ["id-0"], "kv_pressure": ["id-1"]}
    queue_ns = trace.requests().queue_ns.sum()
    assert 0.9 * queue_ns <= sum(one.cost_ns for one in diagnosis.findings) <= queue_ns
    assert "KV use reached 100% of the pool, with about 4 running. [metrics]" in str(diagnosis.findings)
    assert not any("Whether KV pressure played a part" in limit for limit in diagnosis.cannot_tell)
    assert (diagnosis.metrics["source"], diagnosis.problems, caplog.text) == ("engine", [], "")
    assert set(trace.incidents().cause) == {"queueing", "kv_pressure"}
    assert trace.whatif().inferred.keys().isdisjoint({"num_blocks", "block_size"})


@pytest.mark.parametrize("has_times", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_metrics_of_another_load_are_not_used(fleet, folder, has_times):
    engines = monitored(fleet, kv_slots=4)
    for engine in engines:
        engine.epoch_s += 3600
    write_scrapes(folder / "m.prom", engines) if has_times else before_and_after(folder / "metrics", engines[0])
    diagnosis = tracekit.open(folder).diagnose(test_advice=False)
    assert [finding.cause for finding in diagnosis.findings] == ["queueing"]
    assert "beside the spans are not used" in diagnosis.problems[0]


def test_a_client_s_view_gets_the_server_s_reason(shared_data, tmp_path):
    shutil.copy(shared_data / "gpu" / "clients" / "clients192.otlp.json.gz", tmp_path)
    shutil.copytree(shared_data / "gpu" / "metrics" / "clients192", tmp_path / "metrics")
    diagnosis = tracekit.open(tmp_path).diagnose(test_advice=False)
    assert (diagnosis.findings[0].cause, diagnosis.metrics["source"]) == ("kv_pressure", "client")
    assert "queueing" not in [finding.cause for finding in diagnosis.findings]
