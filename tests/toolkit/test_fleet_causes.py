"""Faults that differ by instance, time or tenant, in a small fleet, beside what must not pass for them."""

import random
import shlex

import numpy as np
import pytest

import tracekit
from tests.support.fleets import Fleet, Sent, at_s, traffic
from tests.toolkit.conftest import check_named
from tracekit.diagnosis.episodes import episodes
from tracekit.diagnosis.incidents import dense_runs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fleet.jsonl"


def diagnose(path, **targets):
    return tracekit.open(path).diagnose(test_advice=False, **targets)


def only_finding(diagnosis, cause):
    assert [finding.cause for finding in diagnosis.findings] == [cause]
    return diagnosis.findings[0]


def slower(times, on=None, since_s=0, until_s=1e9):
    return lambda replica, now_s, _, ms: ms * (times if on in (None, replica) and since_s <= now_s < until_s else 1)


def groups(found):
    return [(group.attribute, group.value) for group in found]


def test_a_slow_version_is_the_root_of_its_queue_and_its_misses(path):
    versions = {replica: {"service.version": "2" if replica == 1 else "1"} for replica in range(3)}
    trace = tracekit.open(Fleet(3, 12, slower(2, on=1), resources=versions).run(traffic(48, 5)).write(path))
    diagnosis = trace.diagnose(slo_ttft_ms=100, slo_tpot_ms=18)
    finding = only_finding(diagnosis, "slow_instance")
    assert (finding.instances, finding.culprits, finding.settings) == (["id-1"], [], None)
    assert ("service.version", "2") in groups(finding.culprit_groups)
    assert "Roll node-1 back from version 2 to 1" in finding.advice
    assert [(one["name"], round(one["pace"], 1)) for one in diagnosis.instances][:1] == [("node-1", 2)]
    assert check_named(diagnosis, "Quiet against loaded").outcome == "found"
    # Its peers are still its peers when only it is selected.
    assert trace.select(instance="node-1").diagnose(test_advice=False).findings[0].cause == "slow_instance"


def test_another_device_and_heavier_work_are_no_faults(path):
    sent = traffic(36, 5)
    for heavy in sent[::4]:
        heavy.prompt, heavy.output = heavy.prompt + 300, 2 * heavy.output
    devices = {replica: {"tracekit.device.name": "small" if replica == 1 else "large"} for replica in range(4)}
    diagnosis = diagnose(Fleet(4, 32, slower(1.8, on=1), resources=devices).run(sent).write(path))
    assert diagnosis.findings == []
    assert {one["name"]: one["pace"] is None for one in diagnosis.instances}["node-1"]


def test_an_instance_far_slower_than_any_fault_may_be_other_hardware(path):
    diagnosis = diagnose(Fleet(2, 64, slower(12, on=1)).run(traffic(6, 5)).write(path))
    assert diagnosis.findings == []
    assert diagnosis.verdict.startswith("The same work takes 12 times as long on node-1")


@pytest.mark.parametrize(("fast_version", "slow"), [("1.9", ["id-0", "id-1", "id-2"]), ("1.10", [])])
def test_a_slow_majority_is_a_fault_unless_the_fast_one_is_an_upgrade(path, fast_version, slow):
    versions = {replica: {"service.version": fast_version if replica == 3 else "1.9"} for replica in range(4)}
    fleet = Fleet(4, 32, slower(0.6, on=3), resources=versions)
    findings = diagnose(fleet.run(traffic(32, 3)).write(path)).findings
    assert sorted(instance for one in findings if one.cause == "slow_instance" for instance in one.instances) == slow


def test_a_tenant_that_floods_twice_is_the_culprit_of_both_episodes(path):
    sent = traffic(12, 22)
    for one in sent:
        one.labels = {"user.id": "usual"}
    for since_s in (3, 15):
        sent += traffic(70, since_s + 1, since_s, seed=since_s, labels={"user.id": "batch"})
    finding = only_finding(diagnose(Fleet().run(sent).write(path)), "queueing")
    assert (groups(finding.culprit_groups), finding.victim_groups) == ([("user.id", "batch")], [])
    assert "That came in 2 episodes" in finding.summary


@pytest.mark.usefixtures("open_once")
def test_a_throttled_spell_is_dated_and_listed(path, cli):
    trace = tracekit.open(Fleet(1, 16, slower(3, since_s=12, until_s=16)).run(traffic(12, 24)).write(path))
    finding = only_finding(trace.diagnose(test_advice=False), "slow_period")
    assert (at_s(finding.start_ns), at_s(finding.end_ns)) == pytest.approx((12, 16), abs=0.7)
    (incident,) = cli("incidents", path, "--json").json
    assert (incident["cause"], incident["instances"]) == ("slow_period", ["id-0"])
    assert incident["cost_ns"] == pytest.approx(finding.cost_ns, rel=0.1)
    assert at_s(incident["start_ns"]) == pytest.approx(12, abs=0.3)
    before = trace.select(until_s=10).incidents()
    assert before.columns.tolist() == list(incident)
    assert before.empty


@pytest.mark.usefixtures("open_once")
def test_the_command_that_incidents_suggests_finds_the_noisy_tenant(path, cli):
    sent = traffic(12, 20)
    for number, one in enumerate(sent):
        one.labels = {"user.id": f"tenant-{number % 3}"}
    sent += traffic(60, 12, since_s=10, seed=1, labels={"user.id": "a b'c"})
    Fleet().run(sent).write(path)
    words = shlex.split(cli("incidents", path).out.splitlines()[-1])
    (finding,) = cli(*words[1:], "--no-test-advice", "--json").json["findings"]
    assert (finding["cause"], finding["culprits"], finding["victim_groups"]) == ("queueing", [], [])
    assert [(one["attribute"], one["value"]) for one in finding["culprit_groups"]] == [("user.id", "a b'c")]
    assert at_s(finding["start_ns"]) == pytest.approx(10, abs=0.7)
    assert "limit the traffic with user.id=a b'c" in finding["advice"]
    assert "3 other values of user.id lost time to it" in finding["summary"]


def test_a_short_incident_is_a_finding_however_long_the_trace(path):
    calm = [Sent(200 * number, output=1) for number in range(9000)]
    burst = [Sent(900_000 + number, output=8) for number in range(80)]
    finding = only_finding(diagnose(Fleet(slots=2).run(calm + burst).write_as_vllm(path)), "queueing")
    assert at_s(finding.start_ns) == pytest.approx(900, abs=1)


def test_a_burst_from_everyone_names_no_tenant(path):
    sent = traffic(12, 12) + traffic(60, 8, since_s=6, seed=1)
    for one in sent:
        one.labels = {"user.id": f"tenant-{random.Random(one.at_ms).randrange(4)}"}
    finding = only_finding(diagnose(Fleet().run(sent).write(path)), "queueing")
    assert (finding.culprit_groups, finding.victim_groups) == ([], [])


def test_a_queue_names_the_replica_that_dropped_out(path):
    sent = traffic(50, 5)
    for number, one in enumerate(sent):
        one.replica = number % 2 * (one.at_ms < 1500)
    assert "node-1 took no request after" in only_finding(diagnose(Fleet(2).run(sent).write(path)), "queueing").summary


def test_a_cliff_is_not_a_slow_period_though_the_batch_crosses_it_only_twice(path):
    fleet = Fleet(1, 32, lambda _, __, batch, ms: ms + 20 * (batch > 10))
    finding = only_finding(
        diagnose(fleet.run(traffic(6, 4) + traffic(34, 9, since_s=4, seed=1)).write(path)), "batch_size_cliff"
    )
    assert "once the batch passes 10 requests" in finding.summary


@pytest.mark.parametrize(("per_s", "favoured", "cause"), [(54, 0.8, "uneven_routing"), (150, 0, "queueing")])
def test_waiting_is_the_routers_doing_only_beside_room(path, per_s, favoured, cause):
    sent, rng = traffic(per_s, 3), random.Random(1)
    for one in sent:
        one.replica = 2 if rng.random() < favoured else rng.randrange(3)
    finding = diagnose(Fleet(3).run(sent).write(path)).findings[0]
    assert (finding.cause, len(finding.instances)) == (cause, 1 if favoured else 3)
    assert ("Another replica would not help" in finding.advice) == bool(favoured)


@pytest.mark.parametrize(("reason", "words"), [("{odd}", "calls {odd}"), (None, "does not give")])
def test_requests_that_wait_beside_free_slots_are_held_back(path, reason, words):
    sent = traffic(10, 6)
    for one in sent[::5]:
        one.held_ms, one.labels = 1500, {"tracekit.request.adapter": "rare"}
    finding = only_finding(diagnose(Fleet(hold_reason=reason).run(sent).write(path)), "held_back")
    assert words in finding.summary
    assert groups(finding.victim_groups) == [("tracekit.request.adapter", "rare")]
    assert finding.cost_ns == pytest.approx(1.5e9 * len(sent[::5]), rel=0.15)


@pytest.mark.parametrize(("chance", "causes"), [(0.15, ["low_acceptance"]), (0.75, [])])
def test_drafts_are_a_finding_only_if_they_do_not_pay(path, chance, causes):
    findings = diagnose(Fleet(drafts=(4, chance)).run(traffic(12, 4)).write(path)).findings
    assert [finding.cause for finding in findings] == causes
    assert all(any("It is assumed" in seen.text for seen in finding.evidence) for finding in findings)


def test_work_for_clients_that_left_is_the_root_of_the_queue(path):
    sent = traffic(22, 6, patience_ms=60_000)
    for one in sent[::6]:
        one.output, one.patience_ms = 200, 400
    diagnosis = diagnose(Fleet().run(sent).write(path), slo_ttft_ms=5000)
    finding = only_finding(diagnosis, "abandoned_work")
    assert set(finding.culprits) <= {f"0-{key}" for key in range(0, len(sent), 6)}
    assert diagnosis.targets["met"] == len(sent) - len(sent[::6])


def conversations(scatter, mark):
    sent = []
    for talk in range(8):
        for turn in range(4):
            replica, prompt = (talk + turn * scatter) % 4, 1024 + 128 * turn
            cached = (prompt - 128) * (turn > 0 and not scatter)
            hashes = {"tracekit.cache.prefix_lengths": [512, 1024], "tracekit.cache.prefix_hashes": [talk, talk]}
            labels = {"hashes": hashes, "ids": {"gen_ai.conversation.id": str(talk)}, None: {}}[mark]
            labels["tracekit.cache.miss_reason"] = "none" if cached else "cold"
            sent.append(Sent(130 * talk + 600 * turn, prompt, 4, labels, replica, cached=cached))
    return sent


@pytest.mark.parametrize(
    ("scatter", "mark", "outcome"),
    [(1, "hashes", "found"), (1, "ids", "found"), (0, "hashes", "clear"), (1, None, "cannot_tell")],
)
def test_reuse_lost_to_routing(path, scatter, mark, outcome):
    diagnosis = diagnose(Fleet(4).run(conversations(scatter, mark)).write(path))
    assert check_named(diagnosis, "KV pressure").outcome == outcome
    assert ["Route by prefix" in finding.advice for finding in diagnosis.findings] == [True] * (outcome == "found")
    assert ("cached on another" in " ".join(diagnosis.cannot_tell)) == (mark is None)


def test_steps_that_are_slow_when_certain_requests_start_name_them(path):
    sent = traffic(12, 8)
    for one in sent[5::12]:
        one.extra_ms, one.labels = 300, {"kind": "image"}
    finding = diagnose(Fleet().run(sent).write(path)).findings[0]
    assert len(finding.culprits) == 5
    assert set(finding.culprits) <= {f"0-{key}" for key in range(5, len(sent), 12)}
    assert groups(finding.culprit_groups) == [("kind", "image")]


def test_half_the_traffic_without_steps_is_the_headline(path):
    diagnosis = diagnose(Fleet(2).run(traffic(10, 3)).write(path, without_steps=[1]))
    assert diagnosis.verdict.startswith("Of the traffic, ")
    assert "no steps were recorded (node-1)" in diagnosis.verdict
    assert "No findings" not in diagnosis.verdict


@pytest.mark.parametrize(
    ("replicas", "step_ms", "cause"),
    [(3, slower(1.6, on=2), "slow_instance"), (1, slower(2, since_s=12), "slow_period")],
)
def test_slowness_shows_in_vllms_own_spans(path, replicas, step_ms, cause):
    finding = diagnose(
        Fleet(replicas, 64, step_ms).run(traffic(12 * replicas, 24 / replicas)).write_as_vllm(path)
    ).findings[0]
    assert (finding.cause, finding.instances) == (cause, [f"id-{replicas - 1}"])
    assert at_s(finding.start_ns) == pytest.approx(12 * (replicas == 1), abs=1)


def test_the_reference_fleets(shared_data):
    stopped = tracekit.open(shared_data / "faults" / "stopped-replica")
    late = stopped.select(since_s=390).diagnose(test_advice=False).findings[0]
    assert (late.cause, late.instances) == ("host_stall", ["d07fcc13b2e149c3"])
    # Its first minutes hold an overload, which costs far more and is another matter.
    assert stopped.incidents().cause.tolist() == ["prefill_interference", "host_stall"]
    scattered = diagnose(shared_data / "faults" / "round-robin-conversations")
    assert check_named(scattered, "KV pressure").outcome != "clear"
    assert any("cached on another" in line for line in scattered.cannot_tell)


@pytest.mark.parametrize(
    ("costs", "period"),
    [
        ([(0, 1000, 10), (400, 430, 90)], [(400, 430)]),
        ([(100, 110, 50), (900, 910, 50)], [(100, 110), (900, 910)]),
        ([(0, 1000, 100)], [(0, 1000)]),
        ([(400, 410, 10), (410, 430, 90)], [(400, 430)]),
    ],
    ids=["above a background", "two equal bursts", "throughout", "with a mild start"],
)
def test_the_period_that_holds_a_cost(costs, period):
    starts, ends, amounts = np.array(costs, dtype=float).T
    found = episodes(starts * 1e9, ends * 1e9, amounts, 1000e9)
    assert [(round(one.start / 1e9), round(one.end / 1e9)) for one in found] == period


def test_runs_of_hurt_requests_outlast_a_short_calm_but_not_a_long_one():
    positions = [0, *range(50, 90), *range(100, 140), *range(200, 210)]
    assert [(positions[a], positions[b]) for a, b in dense_runs(positions)] == [(0, 0), (50, 139), (200, 209)]
