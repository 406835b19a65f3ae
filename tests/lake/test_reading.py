import json
import shutil

import pytest

import tracekit
from benchmarks.simulation import Simulation, make_limits
from tests.conftest import ROOT
from tests.support import other_engines
from tests.support.fleets import Fleet, at_s, traffic
from tests.support.lakes import EDGE_S, as_if_large, files_read, write_fleet
from tests.support.paper import EPOCH_NS, Paper, one_stall
from tracekit.formats.sources import span_files
from tracekit.formats.workloads.request import Request
from tracekit.lake import catalog, recording
from tracekit.lake.filling import append, settle
from tracekit.lake.layout import NEVER_NS
from tracekit.lake.place import Lake
from tracekit.lake.tasks import Runner


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_fleet(tmp_path_factory.mktemp("fleet") / "fleet.jsonl")


@pytest.fixture(scope="module")
def whole(file):
    return tracekit.open(file)


@pytest.fixture(scope="module")
def lake(file):
    tracekit.ingest(file, lake=file.with_name("lake"))
    return file.with_name("lake")


@pytest.fixture(scope="module")
def split_lake(file):
    """Its rollups come from four tasks."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        as_if_large(monkeypatch)
        tracekit.ingest(file, lake=file.with_name("split"))
    return file.with_name("split")


def test_a_lake_answers_as_its_file_does(whole, lake):
    opened = tracekit.open(lake)
    diagnosis = opened.diagnose(test_advice=False)
    assert diagnosis.findings[0].cause == "slow_period"
    assert diagnosis == whole.diagnose(test_advice=False)
    assert opened.requests().equals(whole.requests())
    every_span = "FROM spans ORDER BY span_id"
    assert opened.sql(every_span).equals(whole.sql(every_span))


def test_incidents_come_from_the_rollups_alone(whole, lake, monkeypatch):
    read = files_read(monkeypatch)
    found = tracekit.open(lake).incidents()
    assert read == [] and list(found.cause) == ["slow_period"]
    assert found.equals(whole.incidents())


def test_an_incident_across_a_windows_edge_is_one_and_each_request_counts_once(whole, split_lake):
    rollups = [json.loads(file.read_text())["examined"] for file in split_lake.rglob("*/*/*.json")]
    assert sum(one["requests"] for one in rollups) == len(whole.requests())
    assert sum(bool(one["pieces"]) for one in rollups) == 2

    (found,), (expected,) = (one.incidents().to_dict("records") for one in (tracekit.open(split_lake), whole))
    assert at_s(found["start_ns"]) < EDGE_S < at_s(found["end_ns"])
    assert [found[name] for name in ("cause", "instance_names")] == ["slow_period", ["node-2"]]
    assert found["requests"] == pytest.approx(expected["requests"], abs=1)
    assert found["cost_ns"] == pytest.approx(expected["cost_ns"], rel=0.1)
    assert found["tpot_ms"]["p50"] == pytest.approx(expected["tpot_ms"]["p50"], rel=0.2)


def test_a_request_in_a_tasks_margin_is_not_its_damage(tmp_path, monkeypatch, cli):
    paper = one_stall()
    paper.request(2, 1000 * EDGE_S + 5000, None)
    as_if_large(monkeypatch)
    tracekit.ingest(paper.write(tmp_path / "open.jsonl"), lake=tmp_path / "lake")
    warnings = [line for line in cli("incidents", tmp_path / "lake").err.splitlines() if "1 unfinished request" in line]
    assert len(warnings) == 1 and ":15:00" in warnings[0]


def test_targets_send_a_search_back_only_to_the_spans_that_miss_them(whole, split_lake, monkeypatch):
    as_if_large(monkeypatch)
    read = files_read(monkeypatch)
    assert list(tracekit.open(split_lake).incidents(slo_ttft_ms=60_000, slo_tpot_ms=5000).cause) == ["slow_period"]
    assert read == []

    found = tracekit.open(split_lake).incidents(slo_tpot_ms=200)
    assert found.missed.sum() == whole.incidents(slo_tpot_ms=200).missed.sum() > 0
    assert len({path.split("/")[3] for path in read}) == 3  # With two of its three peers.


def test_one_request_is_read_from_its_own_instance_and_is_whole_across_an_edge(whole, lake, monkeypatch, cli):
    as_if_large(monkeypatch)
    requests = whole.requests()
    crossing = requests[(at_s(requests.start_ns) < EDGE_S) & (at_s(requests.end_ns) > EDGE_S)].iloc[0]
    read = files_read(monkeypatch)

    answer = cli("requests", lake, "--id", crossing.trace_id, "--json")
    (found,) = answer.json
    assert answer.err == "" and {path.split("/")[3] for path in read} == {f"instance={crossing.instance}"}
    assert all(found[name] == crossing[name] for name in ("request_id", "ttft_ns", "worst_gap_ns", "e2e_ns"))
    assert found["phases_ns"]["unexplained"] == 0

    read.clear()
    missing = cli("requests", lake, "--id", "nobody")
    assert (missing.code, read) == (2, []) and "no request in the lake has the id 'nobody'" in missing.err


def test_a_window_is_read_alone_yet_set_against_an_earlier_pace(tmp_path, monkeypatch):
    file = write_fleet(tmp_path / "slowed.jsonl", until_s=1100, slow_s=(200, 1100), replicas=1, per_s=0.4)
    tracekit.ingest(file, lake=tmp_path / "lake")
    as_if_large(monkeypatch)
    read = files_read(monkeypatch)

    diagnosis = tracekit.open(tmp_path / "lake").select(since=780, until=880).diagnose(test_advice=False)
    assert diagnosis.findings[0].cause == "slow_period" and "not recovered" not in diagnosis.findings[0].summary
    assert diagnosis.problems == [] and any("the rest of the lake" in line for line in diagnosis.cannot_tell)
    assert sorted({path.split("/")[1][-5:] for path in read}) == ["1410Z", "1425Z"]


def test_a_queue_is_read_from_before_it_began_or_the_verdict_says_that_it_was_not(tmp_path, monkeypatch):
    sent = traffic(2, 170, 30) + traffic(12, 106, 94, seed=3, labels={"user.id": "noisy"}, replica=0)
    file = Fleet(2, slots=8, step_ms=lambda *step: 9 * step[-1]).run(sent).write(tmp_path / "burst.jsonl")
    as_if_large(monkeypatch)
    append(Lake.open_or_create(str(tmp_path / "lake")), span_files(file), Runner(), are_several=False)

    def late_in_the_queue():
        return tracekit.open(tmp_path / "lake").select(since=120, until=130).diagnose(test_advice=False)

    diagnosis = late_in_the_queue()
    assert "user.id=noisy" in diagnosis.verdict and at_s(diagnosis.findings[0].start_ns) == pytest.approx(94, abs=1)
    monkeypatch.setattr(recording, "FOR_A_DIAGNOSIS", recording.FOR_A_DIAGNOSIS._replace(backlog_spans=0))
    assert late_in_the_queue().verdict.startswith("node-0 already had a queue at")


def test_one_writer_of_many_reads_only_two_of_the_others_and_still_finds_itself_slow(tmp_path, monkeypatch):
    fleet = Fleet(5, step_ms=lambda replica, _, __, sound_ms: 9 * sound_ms * (2 if replica == 3 else 1))
    file, lake = fleet.run(traffic(4, 60)).write(tmp_path / "fleet.jsonl"), Lake.open_or_create(str(tmp_path / "lake"))
    parts, _ = append(lake, span_files(file), Runner(), are_several=False)
    monkeypatch.setattr(catalog, "SPANS_PER_TASK", 1)
    read = files_read(monkeypatch)
    settle(lake, {(part.window_ns, part.writer) for part in parts if part.writer.endswith("id-3")}, Runner())
    assert {path.split("/")[3] for path in read} == {f"instance=id-{number}" for number in (3, 4, 0)}
    (rollup,) = (tmp_path / "lake").rglob("instance=id-3/*.json")
    assert [piece["cause"] for piece in json.loads(rollup.read_text())["examined"]["pieces"]] == ["slow_instance"]


def test_earlier_spans_that_come_late_show_a_slowdown_in_a_later_window(tmp_path):
    fleet = Fleet(step_ms=lambda _, at_s, __, sound_ms: 9 * sound_ms * (1 if at_s < EDGE_S else 2.5))
    file = fleet.run(traffic(1, 90) + traffic(1, 200, EDGE_S + 1)).write(tmp_path / "whole.jsonl")
    request = json.loads(file.read_text())
    scoped = request["resourceSpans"][0]["scopeSpans"][0]
    scoped["spans"] = [span for span in scoped["spans"] if at_s(int(span["startTimeUnixNano"])) >= EDGE_S]
    (tmp_path / "later.jsonl").write_text(json.dumps(request))
    for path, causes in ((tmp_path / "later.jsonl", []), (file, ["slow_period"])):
        tracekit.ingest(path, lake=tmp_path / "lake")
        assert list(tracekit.open(tmp_path / "lake").incidents().cause) == causes


def test_one_instance_of_servers_that_nobody_named_is_read_without_the_rest(tmp_path, monkeypatch):
    for number in range(4):
        one_stall(run=f"2026-09-21-14130{number}", instance=f"id-{number}").write(tmp_path / "servers.jsonl")
    warm_up = Paper(run="aiperf-warmup")
    warm_up.add("client_request", -400_000, -399_000, {"gen_ai.response.id": "warm"})
    end_of_time = Paper(run="other")
    end_of_time.request(0, *[(NEVER_NS - EPOCH_NS) // 10**6 - 1] * 2)
    file = end_of_time.write(warm_up.write(tmp_path / "servers.jsonl"))
    as_if_large(monkeypatch)
    append(Lake.open_or_create(str(tmp_path / "lake")), span_files(file), Runner(), are_several=False)
    selected = tracekit.open(tmp_path / "lake").select(since=0, until=10, instance="id-2#1")
    assert list(selected.requests().instance) == ["id-2"] * 2
    assert len(tracekit.open(tmp_path / "lake", run="other").requests()) == 1


def test_a_lake_without_its_cache_answers_the_same_and_can_get_it_back(whole, lake, tmp_path, cli):
    copy = shutil.copytree(lake, tmp_path / "copy", ignore=shutil.ignore_patterns("cache"))
    assert tracekit.open(copy).incidents().equals(whole.incidents())
    assert cli("ingest", copy, "--lake", copy).code == 0
    assert {file.name for file in copy.rglob("*")} == {file.name for file in lake.rglob("*")}


def test_a_selection_that_is_wrong_or_too_large_is_refused(lake, cli, monkeypatch):
    assert "no instance, pod or host 'node-9'; it has id-0" in cli("diagnose", lake, "--instance", "node-9").err
    assert "the lake runs from" in cli("diagnose", lake, "--since", "2030-01-01T00:00Z").err
    assert "no run named 'other'" in cli("incidents", lake, "--run", "other").err
    monkeypatch.setattr(recording, "MOST_SPANS", 100)
    read = files_read(monkeypatch)
    assert "give --since, --until or --instance" in cli("diagnose", lake).err and read == []


SAMPLES = ["pools/separate-1.6.jsonl.gz", "vllm", "fleet", "kv_pressure.jsonl.gz"]


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.thorough
def test_recorded_engines_read_the_same_from_a_lake(name, tmp_path):
    tracekit.ingest(ROOT / "sample_traces" / name, lake=tmp_path)
    file, lake = (tracekit.open(place, all_runs=True) for place in (ROOT / "sample_traces" / name, tmp_path))
    assert lake.diagnose(test_advice=False) == file.diagnose(test_advice=False)


def test_another_engines_spans_are_kept_though_they_share_our_names(tmp_path):
    simulation = Simulation(make_limits()).run([Request(arrival_ns=0, input_tokens=8, output_tokens=5)] * 3)
    file = other_engines.write(tmp_path / "sglang.jsonl", other_engines.sglang(simulation))
    append(Lake.open_or_create(str(tmp_path / "lake")), span_files(file), Runner(), are_several=False)
    assert '"tokenize"' in file.read_text()
    assert tracekit.open(tmp_path / "lake").requests().equals(tracekit.open(file).requests())


def test_pools_are_read_together(tmp_path, monkeypatch):
    as_if_large(monkeypatch)
    tracekit.ingest(ROOT / "sample_traces" / SAMPLES[0], lake=tmp_path)
    request = tracekit.open(ROOT / "sample_traces" / SAMPLES[0]).requests().iloc[5]
    with tracekit.open(tmp_path) as lake:
        assert (
            tracekit.trace.only_request(lake, request.request_id).requests().iloc[0].decode_ns == request.decode_ns > 0
        )
