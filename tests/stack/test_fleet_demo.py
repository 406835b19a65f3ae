"""The fleet's harness around stand-ins. `make bench-fleet` runs it on real replicas, which take too long to start."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.real_fleet import judged
from instrumented_engine import EngineError
from instrumented_engine.model import throttle
from tests.support.paper import attributes_of, one_stall, read_spans
from tests.support.servers import http_stand_in
from tracekit import TracekitError
from tracekit.experiments.fleet import faults, recording, replicas
from tracekit.experiments.fleet.faults import FAULTS, fleet_workload
from tracekit.experiments.fleet.replicas import Replica, serving

STAND_IN = "import sys; print('Serving m at http://127.0.0.1:1/v1', flush=True); sys.stdin.read()"


def answer(request):
    if request.method == "GET":
        return 200, {}, b'{"data": [{"id": "m"}]}'
    return 200, {}, b'data: {"choices": [{"text": "a"}]}\n\n' * 2 + b"data: [DONE]\n\n"


@pytest.fixture
def fleet(monkeypatch):
    seen = SimpleNamespace()

    @contextmanager
    def stand_ins(wanted):
        with ExitStack() as stack:
            seen.replicas, seen.servers = wanted, [stack.enter_context(http_stand_in(answer)) for _ in wanted]
            yield [server.url for server in seen.servers]

    monkeypatch.setattr(recording, "serving", stand_ins)
    monkeypatch.setattr(faults, "_NUM_CONVERSATIONS", 2)
    return seen


@pytest.mark.parametrize(
    ("fault", "is_sticky", "shares"),
    [("slow_instance", True, ["0.25", "0.125", "0.25"]), ("round_robin", False, ["0.25"] * 3)],
)
def test_the_demo_plants_its_fault_and_replaces_an_earlier_recording(
    cli, fleet, tmp_path, monkeypatch, fault, is_sticky, shares
):
    monkeypatch.setattr(recording, "fleet_workload", lambda fault, _, seed: fleet_workload(fault, 10**4, seed))
    (folder := tmp_path / f"fleet-{fault}").mkdir()
    for name in ("replica-1.jsonl.gz", "client.jsonl.gz", ".client.jsonl.gz.recording"):
        (folder / name).write_text("from a demo that was killed")
    result = cli("demo", "--fleet", "--fault", fault, "--out", tmp_path, "--json")
    assert (result.json["fault"], result.json["diagnosis"]["metrics"]["statuses"]) == (fault, {"ok": 8})
    assert [path.name for path in folder.iterdir()] == ["client.jsonl.gz"]

    met = ({sent.headers["x-conversation-id"] for sent in server.requests} - {None} for server in fleet.servers)
    assert (sum(map(len, met)) == 2) == is_sticky  # Each of the two met one replica.
    assert [replica.variables[throttle.SHARE_VARIABLE] for replica in fleet.replicas] == shares
    assert len({replica.variables["TRACEKIT_PREFIX_KEY"] for replica in fleet.replicas}) == 1
    users = {json.loads(sent.body or "{}").get("user") for server in fleet.servers for sent in server.requests}
    assert users - {None} == {attributes_of(span)["user.id"] for span in read_spans(folder / "client.jsonl.gz")}


def test_the_story_says_what_was_planted_and_then_what_was_found(cli, monkeypatch, tmp_path):
    def record(fault, folder, show_progress):
        folder.mkdir()
        one_stall().write(folder / "replica-1.jsonl")

    monkeypatch.setattr(recording, "record_fleet", record)
    story = cli("demo", "--fleet", "--out", tmp_path).words
    assert story.index("replica-2 takes twice") < story.index("1. prefill_interference") < story.index("--fault none")


def test_a_noisy_tenant_adds_a_burst_larger_than_the_fleet_and_changes_nothing_else():
    healthy, noisy = (fleet_workload(FAULTS[name], 10**7, seed=0) for name in ("none", "noisy_tenant"))
    burst = [request for request in noisy if request.user == "tenant-7"]
    assert [request for request in noisy if request not in burst] == healthy
    assert len(burst) > faults.MAX_SEQS * len(faults.REPLICAS)
    assert {request.arrival_ns for request in burst} == {healthy[-1].arrival_ns // 2}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--fault", "none"), "needs --fleet"),
        (("--fleet", "--fault", "gremlins"), "there are slow_instance"),
        (("--fleet", "--model", "gpt2"), "omit --model"),
    ],
)
def test_a_bad_choice_is_refused_before_anything_starts(cli, tmp_path, flags, words):
    result = cli("demo", *flags, "--out", tmp_path)
    assert (result.code, words in result.err, list(tmp_path.iterdir())) == (2, True, [])


def test_replicas_have_ended_when_an_interruption_has_passed(monkeypatch):
    monkeypatch.setattr(replicas, "_COMMAND", (sys.executable, "-c", STAND_IN))
    with pytest.raises(KeyboardInterrupt), serving([Replica("a", [], {}), Replica("b", [], {})]):
        children = [child for child in psutil.Process().children() if STAND_IN in child.cmdline()]
        raise KeyboardInterrupt
    assert [child.is_running() for child in children] == [False, False]


def test_a_replica_that_cannot_start_is_named_with_its_reason():
    with pytest.raises(TracekitError, match="a ended with status 2: policy must be one of"):
        serving([Replica("a", ["--policy", "none"], {})]).__enter__()


def test_a_tethered_command_ends_when_its_parent_has_gone(tmp_path):
    command = [sys.executable, "-m", "tracekit.experiments.fleet.tether", "collect", "--out", tmp_path]
    command += ["--grpc-port", "0", "--http-port", "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert b"127.0.0.1" in process.stderr.readline()
            process.stdin.close()
            assert process.wait(60) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(("waited_s", "sleep_s"), [(0, 3), (2, 1), (5, 0)])
def test_a_throttled_step_sleeps_out_its_share_less_any_wait_for_a_core(monkeypatch, waited_s, sleep_s):
    sleeps, wall_s, cpu_s = [], iter([10, 11 + waited_s]), iter([0, 1])
    clocks = SimpleNamespace(perf_counter=wall_s.__next__, thread_time=cpu_s.__next__, sleep=sleeps.append)
    monkeypatch.setattr(throttle, "time", clocks)
    monkeypatch.setenv(throttle.SHARE_VARIABLE, "0.25")
    timer = throttle.cpu_timer()
    timer.start()
    timer.forward_issued()
    assert sleeps == [sleep_s]


@pytest.mark.parametrize("share", ["0", "2", "nan", "half"])
def test_an_impossible_share_is_refused(monkeypatch, share):
    monkeypatch.setenv(throttle.SHARE_VARIABLE, share)
    with pytest.raises(EngineError, match="TRACEKIT_CPU_SHARE must be"):
        throttle.cpu_timer()


def test_the_benchmark_calls_an_innocent_culprit_wrong():
    groups = [{"attribute": "user.id", "value": "tenant-1"}]
    finding = {"cause": "slow_instance", "instances": ["replica-2"], "culprit_groups": groups}
    verdicts = ("right: slow_instance", "right: replica-2", "WRONG: user.id=tenant-1")
    assert judged(FAULTS["slow_instance"], [finding]) == verdicts
    assert judged(FAULTS["none"], [finding])[0] == "WRONG: slow_instance"
