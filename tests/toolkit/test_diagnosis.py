"""The scenarios, simulated at speeds from a GPU's to a laptop's, and causes that only other parts can make."""

import itertools
import random
import re

import pytest

import tracekit
from benchmarks.simulation import Costs
from instrumented_engine.telemetry.spans import SpanId
from tests.support.paper import Paper, decode, one_stall, prefill
from tests.support.thorough import only_some
from tests.toolkit.conftest import MACHINES, PLANTED, causes, check_named, simulate_in
from tracekit.experiments.traffic import Traffic, merged
from tracekit.formats.workloads.request import Request


@pytest.mark.parametrize("machine", only_some(["slow", "fast"]))
@pytest.mark.parametrize("name", PLANTED)
def test_each_scenario_gets_its_cause_first_with_usable_evidence(simulate, name, machine):
    path, targets = simulate(name, MACHINES[machine])
    trace = tracekit.open(path)
    diagnosis = trace.diagnose(**targets, test_advice=machine == "slow")  # Replays are slow; once will do.
    assert next((finding.cause for finding in diagnosis.findings), None) == PLANTED[name]
    assert diagnosis.problems == []
    span_ids, request_ids = set(trace.sql("FROM spans").span_id), set(trace.requests().request_id)
    for finding in diagnosis.findings:
        cited = {span_id for evidence in finding.evidence for span_id in evidence.span_ids}
        assert cited and cited <= span_ids
        assert set(finding.culprits) <= request_ids


@pytest.mark.parametrize("name", ["long_prompts", "slow_decode"])
def test_own_work_is_only_a_finding_against_a_target(simulate, name):
    assert causes(simulate(name)[0]) == []


def test_advice_that_was_not_replayed_says_so_and_gives_no_value(simulate):
    finding = tracekit.open(simulate("prefill_interference")[0]).diagnose(test_advice=False).findings[0]
    assert all(culprit.startswith("long-") for culprit in finding.culprits)
    assert re.fullmatch(r"Untested: Lower --token-budget \(now \d+\), and use --chunked-prefill\.", finding.advice)
    assert finding.settings is None


@pytest.fixture(scope="module")
def stalled(tmp_path_factory):
    return tracekit.open(simulate_in(tmp_path_factory.mktemp("stalled"), "prefill_interference")[0])


@pytest.mark.parametrize(
    ("targets", "outcome", "words"),
    [
        ({}, "cannot_tell", "Whether chunking is enough needs"),
        ({"slo_itl_ms": 500}, "clear", "breaks no target"),
        ({"slo_itl_ms": 10}, "clear", "chunking is enough"),
        ({"slo_itl_ms": 2.5}, "found", "MiB of KV a second"),
        ({"slo_itl_ms": 4, "slo_ttft_ms": 80}, "found", "past a TTFT target"),
    ],
)
def test_separate_pools_are_raised_only_when_chunking_cannot_do(stalled, targets, outcome, words):
    # With both targets, a replay's goodput would take the place of this rule.
    check = check_named(stalled.diagnose(**targets, test_advice="slo_ttft_ms" not in targets), "Separate pools?")
    assert check.outcome == outcome
    assert words in check.summary


@pytest.mark.parametrize(
    ("start", "send_delay_ms", "first_ms", "end", "words"),
    [(-500, 500, 512, 143, "sent its requests late"), (0, 0, 143, 143, "buffering"), (-200, 0, 412, 343, "between")],
)
def test_a_client_that_saw_worse(tmp_path, start, send_delay_ms, first_ms, end, words):
    paper, client = one_stall(), Paper(run="load generator", instance="client")
    seen = {
        "gen_ai.response.id": "r0",
        "tracekit.client.send_delay_ns": send_delay_ms * 10**6,
        "tracekit.client.token_offsets_ns": [first_ms * 10**6],
    }
    skew_ms = 3_600_000
    client.add("client_request", skew_ms + start, skew_ms + end, seen, SpanId(1, 1))
    findings = tracekit.open(client.write(paper.write(tmp_path / "t.jsonl"))).diagnose().findings
    assert words in next(finding for finding in findings if finding.cause == "outside_engine").summary


@pytest.mark.parametrize(("wait_ms", "cause"), [(0, "kv_transfer"), (290, "kv_pressure")])
def test_a_transfer_that_waits_for_room_is_kv_pressure(tmp_path, wait_ms, cause):
    paper = Paper()
    paper.request(0, 0, 320, queue=(0, 0), out=2)
    paper.step(0, 10, prefill(0, 10))
    paper.child(
        0, "kv_transfer", 10, 310, **{"tracekit.transfer.wait_ns": wait_ms * 10**6, "tracekit.transfer.bytes": 99}
    )
    paper.step(310, 320, decode(0))
    assert causes(paper.write(tmp_path / "t.jsonl")) == [cause]


@pytest.mark.parametrize(("copy_ms", "found"), [(8, []), (90, ["kv_transfer"])])
def test_a_copy_is_measured_against_the_decode_workers_step(tmp_path, copy_ms, found):
    first, second = Paper(instance="prefill"), Paper(instance="decode")
    copied_ms = 100 + copy_ms
    first.request(0, 0, copied_ms + 10, queue=(0, 0), out=2)
    first.step(0, 100, prefill(0, 10))
    transfer = {"tracekit.transfer.to_instance": "decode", "tracekit.transfer.bytes": 99}
    first.child(0, "kv_transfer", 100, copied_ms, **transfer)
    second.roots = first.roots
    second.step(copied_ms, copied_ms + 10, decode(0))
    assert causes(second.write(first.write(tmp_path / "t.jsonl"))) == found


def test_a_request_that_gave_up_past_its_target_is_a_violation(tmp_path):
    paper = one_stall()
    paper.request(2, 0, 130, queue=(0, 130), out=0, status="aborted")
    paper.request(3, 0, 5, queue=(0, 5), out=0, status="aborted")
    report = tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose(slo_ttft_ms=120).targets
    assert (report["met"], report["violated"], report["undecided"], report["attainment"]) == (2, 1, 1, 0.5)
    assert report["ttft"]["violators_phases_ns"] == {"queue": 130 * 10**6}


def test_requests_that_were_never_served_miss_every_target(tmp_path):
    paper = one_stall()
    paper.request(2, 0, 1, out=0, status="refused")
    diagnosis = tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose(slo_ttft_ms=500)
    assert (diagnosis.targets["violated"], diagnosis.targets["unserved"]) == (1, 1)
    assert "never served: 1 refused" in diagnosis.verdict


def test_the_ttft_target_is_judged_by_what_the_client_saw(tmp_path):
    paper = one_stall()
    paper.add("client_request", -900, 143, {"gen_ai.response.id": "r0", "tracekit.client.token_offsets_ns": [10**9]})
    assert tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose(slo_ttft_ms=500).targets["violated"] == 1


def poisson(seed, number, gap_ns, prompt_tokens, output_tokens):
    rng = random.Random(seed)
    arrivals = itertools.accumulate(round(rng.expovariate(1 / gap_ns)) for _ in range(number))
    return [Request(arrival_ns=ns, input_tokens=prompt_tokens(rng), output_tokens=output_tokens) for ns in arrivals]


@pytest.mark.parametrize("seed", only_some(range(5), 5))
def test_a_lightly_loaded_engine_with_random_arrivals_is_healthy(simulate, seed):
    workload = poisson(seed, 80, 30e6, lambda rng: round(rng.lognormvariate(6.5, 0.8)), 60)
    assert causes(simulate("chat", settings={"token_budget": 768}, workload=workload)[0]) == []


def test_the_backlog_that_a_pause_leaves_is_the_pauses_fault(simulate):
    traffic = Traffic(MACHINES["fast"].calibration(), seed=2)
    load = {"settings": {"max_seqs": 5}, "workload": merged(traffic.chats(traffic.arrivals(150, 9)))}
    assert causes(simulate("chat", **load)[0]) == []
    assert causes(simulate("chat", pause_chance=0.001, pause_steps=200, **load)[0]) == ["host_stall"]


def test_overload_with_chunking_off_has_no_culprit(simulate):
    workload = poisson(0, 150, 5e6, lambda rng: rng.randint(800, 1200), 60)
    path, _ = simulate("chat", settings={"chunked_prefill": False, "token_budget": 30_000}, workload=workload)
    first = tracekit.open(path).diagnose().findings[0]
    assert first.culprits == []
    assert "Add a replica" in first.advice
    assert list(first.recommendation.settings) == ["replicas"]


def test_two_findings_do_not_pull_one_setting_both_ways(simulate):
    path, _ = simulate("chat", settings={"max_seqs": 30}, workload=poisson(0, 120, 1e6, lambda rng: 20, 200))
    findings = {finding.cause: finding for finding in tracekit.open(path).diagnose(slo_tpot_ms=2.4).findings}
    assert findings["queueing"].settings == findings["slow_decode"].settings
    assert findings["queueing"].advice == findings["slow_decode"].advice
    assert "Add a replica" in findings["queueing"].advice


def test_a_baseline_shows_that_prompts_got_slower(simulate):
    traffic = Traffic(MACHINES["fast"].calibration(), seed=2)
    load = {"settings": {"token_budget": 4096}, "workload": merged(traffic.documents(traffic.arrivals(20, 50), 4))}
    baseline = tracekit.open(simulate("chat", **load)[0])
    slower = tracekit.open(simulate("chat", Costs(step_ns=2e6, tokens_per_step=60), **load)[0])
    assert "The same prompt work takes" in slower.diagnose(baseline=baseline).verdict
