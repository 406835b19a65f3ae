"""Replicas and restarts are one service, and a rate covers only the time in which it served."""

import pytest

import tracekit
from benchmarks.simulation import Simulation, make_limits
from instrumented_engine import TraceConfig
from instrumented_engine.config import ServerTrace
from instrumented_engine.telemetry.resource import describe_run
from tests.support.fleets import Fleet, traffic
from tests.support.paper import MS, Paper, decode, one_stall, prefill
from tests.toolkit.conftest import check_named
from tests.toolkit.test_client_spans import add_client
from tracekit.formats.workloads.request import Request

HOUR_MS = 3_600_000


def server(path, run, instance, model="m", unnamed=False, at_ms=0, **resource):
    paper = one_stall(run=run, instance=instance)
    paper.resource |= {"gen_ai.request.model": model, **({"tracekit.run.unnamed": True} if unnamed else {}), **resource}
    paper.spans = [s._replace(start_ns=s.start_ns + at_ms * MS, end_ns=s.end_ns + at_ms * MS) for s in paper.spans]
    return paper.write(path)


def test_runs_that_nobody_named_are_one_fleet_and_their_names_still_select(tmp_path):
    server(tmp_path / "a.jsonl", "2026-12-27-101500", "a")
    trace = tracekit.open(tmp_path)
    server(tmp_path / "b.jsonl", "b", "b", unnamed=True)
    assert trace.refresh().runs == tracekit.open(tmp_path).runs == ["2026-12-27-101500", "b"]
    assert len(tracekit.open(tmp_path).requests()) == 4
    assert list(tracekit.open(tmp_path, run="b").refresh().requests().instance) == ["b", "b"]


@pytest.mark.parametrize("other", [{"run": "named"}, {"run": "b", "unnamed": True, "model": "another"}], ids=str)
def test_any_other_runs_are_joined_only_when_asked(cli, tmp_path, other):
    server(tmp_path / "a.jsonl", "a", "a", unnamed=True)
    server(tmp_path / "b.jsonl", instance="b", **other)
    server(tmp_path / "c.jsonl", "c", "c")
    refused = cli("diagnose", tmp_path)
    assert refused.code == 2
    assert "repeat --run" in refused.err
    assert "--all-runs" in refused.err
    assert len(cli("requests", tmp_path, "--run", "a", "--run", other["run"], "--json").json) == 4
    assert cli("capacity", tmp_path, "--all-runs", "--json").json["requests"] == 6
    assert "--all-runs" not in cli("compare", tmp_path, tmp_path).err


def test_a_prediction_is_never_read_together_with_a_measurement(tmp_path):
    server(tmp_path / "a.jsonl", "a", "a")
    server(tmp_path / "b.jsonl", "b", "b", **{"tracekit.run.predicted": True})
    with pytest.raises(tracekit.TracekitError, match="'b' is a prediction"):
        tracekit.open(tmp_path, all_runs=True)


def test_only_a_servers_run_counts_as_unnamed_and_an_operators_id_is_kept(monkeypatch):
    def resource(trace, **facts):
        return describe_run(trace, make_limits(), facts)

    traces = ServerTrace("a.jsonl"), ServerTrace("a.jsonl", "mine"), TraceConfig("before.jsonl")
    assert [resource(trace).get("tracekit.run.unnamed") for trace in traces] == [True, None, None]
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.instance.id=pod-0,tracekit.run.name=prod")
    first, second = resource(traces[0]), resource(traces[0])
    assert (first["service.instance.id"], first["tracekit.run.name"]) == ("pod-0", "prod")
    assert first["tracekit.instance.life"] != second["tracekit.instance.life"]
    assert "tracekit.run.unnamed" not in first
    assert resource(traces[0], **{"tracekit.run.predicted": True})["service.instance.id"] != "pod-0"


@pytest.mark.parametrize("marks_lives", [True, False])
def test_an_id_that_returns_is_a_new_life_with_a_ledger_of_its_own(tmp_path, marks_lives):
    for life in range(3):
        marks = {"tracekit.instance.life": f"{9 - life}"} if marks_lives else {}
        path = server(tmp_path / "t.jsonl", "prod", "pod-0", at_ms=life * 200, **marks)
    trace = tracekit.open(path)
    requests, diagnosis = trace.requests(), trace.diagnose(test_advice=False)
    assert list(requests.instance) == ["pod-0"] * 2 + ["pod-0#2"] * 2 + ["pod-0#3"] * 2
    assert [round(ns / MS) for ns in requests.interference_ns] == [90, 0] * 3
    assert diagnosis.problems == []
    assert "id of 3 engine processes" in check_named(diagnosis, "Whole trace").summary
    assert [len(trace.select(instance=name).requests()) for name in ("pod-0", "pod-0#2")] == [6, 2]


def test_requests_that_a_killed_life_never_ran_stay_with_it(tmp_path):
    first = one_stall()
    first.request(2, 150, None)
    first.write(tmp_path / "t.jsonl")
    requests = tracekit.open(server(tmp_path / "t.jsonl", "paper", "engine-0", at_ms=5000)).requests()
    assert list(requests.instance) == ["engine-0"] * 3 + ["engine-0#2"] * 2
    assert (requests.status[2], requests.e2e_ns[2]) == ("unfinished", 0)


@pytest.mark.parametrize("wrong_step", [1, 2, 4])
def test_one_step_with_a_wrong_id_is_no_restart(tmp_path, wrong_step):
    paper = Paper()
    paper.request(0, 0, 60, queue=(0, 0), out=6)
    for step in range(6):
        paper.step(10 * step, 10 * step + 10, decode(0) if step else prefill(0, 10), id=step * (step != wrong_step))
    assert list(tracekit.open(paper.write(tmp_path / "t.jsonl")).sql("FROM instances").instance) == ["engine-0"]


def test_a_transfer_goes_to_the_life_of_its_worker_that_was_running(tmp_path):
    for at_ms in (0, 1000):
        first, second = Paper(instance="p", role="prefill"), Paper(instance="d", role="decode")
        for paper in (first, second):
            paper.resource["tracekit.instance.life"] = str(at_ms)
        first.request(0, at_ms, at_ms + 30, queue=(at_ms, at_ms), out=2)
        first.step(at_ms, at_ms + 10, prefill(0, 10))
        first.child(0, "kv_transfer", at_ms + 10, at_ms + 20, **{"tracekit.transfer.to_instance": "d"})
        second.step(at_ms + 20, at_ms + 30, decode(0))
        path = second.write(first.write(tmp_path / "t.jsonl"))
    assert list(tracekit.open(path).requests().decode_ns / MS) == [10, 10]


def simulated(path, arrivals_s):
    workload = [Request(arrival_ns=round(s * 1e9), input_tokens=20, output_tokens=10) for s in arrivals_s]
    return tracekit.open(Simulation(make_limits()).run(workload).write(path))


@pytest.mark.usefixtures("open_once")
def test_gaps_and_members_counted_by_step_are_those_of_a_row_per_token_in_a_window_of_two_replicas(tmp_path):
    trace = tracekit.open(Fleet(replicas=2).run(traffic(6, 6)).write(tmp_path / "t.jsonl")).select(since_s=3)
    by_step = trace.sql("SELECT step_no, gap_ns, sum(number)::INT AS n FROM _gaps GROUP BY ALL ORDER BY ALL")
    by_token = (
        "SELECT step_no, gap_ns, count(*)::INT AS n FROM tokens WHERE gap_ns IS NOT NULL GROUP BY ALL ORDER BY ALL"
    )
    assert by_step.equals(trace.sql(by_token))
    some = "WITH some_few AS (FROM requests WHERE request_no % 3 = 0) SELECT DISTINCT step_no FROM {} ORDER BY 1"
    expected = trace.sql(some.format("members SEMI JOIN some_few USING (request_no)")).step_no.tolist()
    assert trace.sql(some.format("_steps_of('some_few')")).step_no.tolist() == expected != []


def test_a_stray_request_stretches_no_rate_and_the_period_is_said(cli, tmp_path):
    busy_s = [400 + n / 20 for n in range(100)]
    alone, with_stray = simulated(tmp_path / "a.jsonl", busy_s), simulated(tmp_path / "b.jsonl", [0, *busy_s])

    def rates(trace):
        diagnosis, capacity = trace.diagnose(slo_ttft_ms=900), trace.capacity()
        predicted, within = trace.whatif().metrics, diagnosis.targets["requests_per_s_within_target"]
        return [*(one["output_tokens_per_s"] for one in (diagnosis.metrics, predicted, capacity)), within]

    assert rates(with_stray) == pytest.approx(rates(alone), rel=0.03)
    assert "per second" not in " ".join(with_stray.compare(alone).workload_changes)
    assert "s (and 400 s with no request open, left out)" in cli("diagnose", tmp_path / "b.jsonl").words


def test_probes_minutes_apart_do_not_pass_for_a_light_load(tmp_path):
    figures = simulated(tmp_path / "t.jsonl", [*range(0, 1200, 120), 1200.1, 1200.2]).diagnose().metrics
    assert figures["period_s"] < 2


def test_the_gaps_of_a_light_load_are_part_of_its_rate(tmp_path):
    figures = simulated(tmp_path / "t.jsonl", [0, 20, 25, 80, 100, 140]).diagnose().metrics
    assert (figures["idle_s"], figures["output_tokens_per_s"]) == (0, pytest.approx(60 / 140, rel=0.01))


@pytest.mark.parametrize(
    ("later_ms", "same_id", "where"),
    [(HOUR_MS + 50, False, "problems"), (400_000, False, "cannot_tell"), (HOUR_MS, True, None), (100, False, None)],
)
def test_instances_that_share_no_time_may_have_different_clocks(tmp_path, later_ms, same_id, where):
    server(tmp_path / "t.jsonl", "prod", "a")
    trace = tracekit.open(server(tmp_path / "t.jsonl", "prod", "a" if same_id else "b", at_ms=later_ms))
    diagnosis = trace.diagnose()
    said = [name for name in ("problems", "cannot_tell") if "locks" in " ".join(getattr(diagnosis, name))]
    assert said == [where] * bool(where)
    assert ("locks" in " ".join(trace.capacity()["cannot_tell"])) == bool(where)


@pytest.mark.parametrize(("client_ms", "problems"), [(0, 1), (400_000, 0)])
def test_a_clients_spans_settle_whether_the_clocks_disagree(tmp_path, client_ms, problems):
    client = Paper(run="client", instance="client")
    for instance, served_ms, sent_ms in (("a", 0, 0), ("b", 400_000, client_ms)):
        paper = Paper(instance=instance)
        paper.request(0, served_ms, served_ms + 10, queue=(served_ms, served_ms), request_id=instance)
        paper.step(served_ms, served_ms + 10, prefill(0, 10))
        paper.write(tmp_path / "t.jsonl")
        add_client(client, instance, sent_ms, [sent_ms + 11])
    diagnosis = tracekit.open(client.write(tmp_path / "t.jsonl")).diagnose()
    assert ["b is at least 400 s ahead" in problem for problem in diagnosis.problems] == [True] * problems
    assert "locks" not in " ".join(diagnosis.cannot_tell)


@pytest.mark.parametrize("other", ["b", "a"], ids=["another id", "the same id on another host"])
def test_reuse_across_replicas_is_never_called_clear(tmp_path, other):
    alone = tracekit.open(server(tmp_path / "t.jsonl", "prod", "a")).diagnose()
    fleet = tracekit.open(server(tmp_path / "t.jsonl", "prod", other, **{"host.name": "node-b"})).diagnose()
    assert fleet.metrics["requests"] == 4
    assert [check_named(one, "KV pressure").outcome for one in (alone, fleet)] == ["clear", "cannot_tell"]
    assert ["cached on another" in " ".join(one.cannot_tell) for one in (alone, fleet)] == [False, True]


@pytest.mark.thorough
def test_the_reference_restart_and_clocks(shared_data):
    restarted = tracekit.open(shared_data / "faults" / "restart-same-id.jsonl.gz").diagnose(test_advice=False)
    assert (restarted.metrics["requests"], restarted.findings[0].cause) == (80, "queueing")
    apart = tracekit.open(shared_data / "faults" / "clocks-an-hour-apart.jsonl.gz").diagnose(test_advice=False)
    assert apart.metrics["output_tokens_per_s"] > 100
    assert "disagree by 1 h" in apart.problems[0]
