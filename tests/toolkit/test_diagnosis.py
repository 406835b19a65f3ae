"""The scenarios, simulated at speeds from a GPU's to a laptop's, and causes that only other parts can make."""

import random
from dataclasses import replace

import pytest

import tracekit
from instrumented_engine.telemetry.spans import SpanId
from tests.support.paper import Paper, attributes_of, copy_without, decode, one_stall, prefill
from tests.support.simulation import Costs, Simulation, make_limits
from tracekit.experiments.scenarios import SCENARIOS
from tracekit.experiments.traffic import Traffic, merged

MACHINES = {"fast": Costs(step_ns=2e6, tokens_per_step=300), "slow": Costs(90e6, tokens_per_step=30, noise=0.1)}
PLANTED = {
    **dict.fromkeys(["chat", "retrieval", "code", "agent"]),
    **{name: name for name in ("prefill_interference", "queueing", "kv_pressure", "small_token_budget")},
    **{name: name for name in ("prefix_cache_miss", "long_prompts", "slow_decode")},
    "cache_eviction": "prefix_cache_miss",
}


@pytest.fixture
def simulate(tmp_path):
    def run(name, costs=MACHINES["fast"], settings=None, workload=None, **options):
        scenario = SCENARIOS[name](Traffic(costs.calibration(), seed=1))
        limits = make_limits(**scenario.settings | (settings or {}))
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl"
        facts = {"tracekit.model.kv_bytes_per_token": 1024}
        simulation = Simulation(limits, costs, **options).run(workload or scenario.workload)
        return simulation.write(path, facts=facts), scenario.targets_ms

    return run


def causes(path, **options):
    return [finding.cause for finding in tracekit.open(path).diagnose(**options).findings]


def check_named(diagnosis, name):
    return next(check for check in diagnosis.checks if check.name == name)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", PLANTED)
def test_each_scenario_gets_its_cause_first_with_usable_evidence(simulate, name, machine):
    path, targets = simulate(name, MACHINES[machine])
    trace = tracekit.open(path)
    diagnosis = trace.diagnose(**targets)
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


def test_the_suggested_budget_caps_steps_where_it_says(simulate):
    before, _ = simulate("prefill_interference")
    finding = tracekit.open(before).diagnose().findings[0]
    assert all(culprit.startswith("long-") for culprit in finding.culprits)
    words = finding.advice.replace(":", "").split()
    budget, cap_ms = int(words[words.index("--token-budget") + 1]), float(words[words.index("near") + 1])
    after, _ = simulate("prefill_interference", settings={"chunked_prefill": True, "token_budget": budget})
    assert tracekit.open(after).requests().worst_gap_ns.max() / 1e6 == pytest.approx(cap_ms, rel=0.2)
    assert "prefill_interference" not in causes(after)


def test_chunks_that_skip_the_streams_add_up_to_a_stall(simulate):
    settings = {"policy": "prefill_first", "chunked_prefill": True, "token_budget": 600}
    finding = tracekit.open(simulate("prefill_interference", settings=settings)[0]).diagnose().findings[0]
    assert finding.cause == "prefill_interference"
    assert "--policy decode_first" in finding.advice


def test_a_static_batch_is_queueing_with_its_own_advice(simulate):
    (finding,) = tracekit.open(simulate("chat", settings={"policy": "static"})[0]).diagnose().findings
    assert (finding.cause, "--policy decode_first" in finding.advice) == ("queueing", True)


def test_more_prompts_than_the_engine_can_run_is_overload_not_a_small_budget(simulate):
    traffic = Traffic(MACHINES["fast"].calibration(), seed=1)
    path, _ = simulate("chat", workload=merged(traffic.documents(traffic.arrivals(40, 2), 4)))
    first = tracekit.open(path).diagnose().findings[0]
    assert (first.cause, "Add a replica" in first.advice) == ("queueing", True)


def test_pauses_and_slow_tokenizing(simulate):
    assert causes(simulate("chat", pause_chance=0.02)[0]) == ["host_stall"]
    assert causes(simulate("chat", tokenize_ns=30_000_000)[0]) == ["frontend"]


def test_two_causes_are_both_found(simulate):
    assert set(causes(simulate("queueing", pause_chance=0.02)[0])) == {"queueing", "host_stall"}


def test_a_slow_step_is_not_blamed_on_the_ordinary_prompt_that_was_in_it(simulate):
    steps = tracekit.open(simulate("chat")[0]).sql("FROM steps WHERE is_estimate")
    assert causes(simulate("chat", slow_steps={steps.step_id[5]: 40})[0]) == ["unknown"]


def test_only_a_baseline_shows_that_every_step_got_slower(simulate):
    workload = SCENARIOS["chat"](Traffic(MACHINES["fast"].calibration(), seed=1)).workload
    baseline = tracekit.open(simulate("chat")[0])
    slower, _ = simulate(
        "chat",
        slow_steps=dict.fromkeys(range(9999), 2),
        workload=[replace(r, arrival_ns=2 * r.arrival_ns) for r in workload],
    )
    assert causes(slower) == []
    assert causes(slower, baseline=baseline) == ["unknown"]
    loaded = tracekit.open(simulate("queueing")[0]).diagnose(baseline=baseline)
    assert "queueing or admission" in check_named(loaded, "Quiet against loaded").summary


@pytest.mark.parametrize(
    ("targets", "outcome", "words"),
    [
        ({}, "cannot_tell", "chunking first"),
        ({"slo_itl_ms": 500}, "clear", "breaks no target"),
        ({"slo_itl_ms": 10}, "clear", "chunking is enough"),
        ({"slo_itl_ms": 2.5}, "found", "MiB of KV a second"),
        ({"slo_itl_ms": 4, "slo_ttft_ms": 80}, "found", "past a TTFT target"),
    ],
)
def test_separate_pools_are_raised_only_when_chunking_cannot_do(simulate, targets, outcome, words):
    check = check_named(tracekit.open(simulate("prefill_interference")[0]).diagnose(**targets), "Separate pools?")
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


def test_a_request_that_gave_up_past_its_target_is_a_violation(tmp_path):
    paper = one_stall()
    paper.request(2, 0, 130, queue=(0, 130), out=0, status="aborted")
    paper.request(3, 0, 5, queue=(0, 5), out=0, status="aborted")
    report = tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose(slo_ttft_ms=120).targets
    assert (report["met"], report["violated"], report["undecided"], report["attainment"]) == (2, 1, 1, 0.5)
    assert report["ttft"]["violators_phases_ns"] == {"queue": 130 * 10**6}


def step_id(span):
    return attributes_of(span).get("tracekit.step.id", -1) if span["name"] == "engine_step" else -1


DAMAGE = {
    "a run of steps": (lambda span, rng: 40 <= step_id(span) < 90, "50 steps missing"),
    "scattered steps": (lambda span, rng: span["name"] == "engine_step" and rng.random() < 0.3, "steps missing"),
    "the last steps": (lambda span, rng: step_id(span) >= 100, "incomplete request"),
    "every step": (lambda span, rng: span["name"] == "engine_step", "incomplete request"),
    "request spans": (lambda span, rng: span["name"] == "request" and rng.random() < 0.5, "unfinished request"),
    "queue spans": (lambda span, rng: span["name"] == "queue", "no queue span"),
    "anything": (lambda span, rng: rng.random() < 0.4, "steps missing"),
    "whole requests": (lambda span, rng: span["name"].startswith("request") and rng.random() < 0.6, "orphaned span"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["chat", "queueing", "kv_pressure", "prefill_interference"])
def test_damage_is_reported_and_never_becomes_another_cause(simulate, tmp_path, name, damage):
    is_lost, problem = DAMAGE[damage]
    rng = random.Random(0)
    trace = tracekit.open(copy_without(simulate(name)[0], tmp_path / "damaged.jsonl", lambda span: is_lost(span, rng)))
    diagnosis = trace.diagnose()
    assert problem in " ".join(diagnosis.problems)
    assert check_named(diagnosis, "Whole trace").outcome == "found"
    assert {finding.cause for finding in diagnosis.findings} <= {PLANTED[name], "unknown"}
    requests = trace.requests()
    assert requests.unexplained_ns.sum() > 0 or "covers" in " ".join(diagnosis.cannot_tell)
    assert requests.loc[:, "frontend_ns":].sum(axis=1).tolist() == requests.e2e_ns.tolist()


def test_lost_preempted_spans_do_not_turn_into_interference(simulate, tmp_path):
    path = copy_without(
        simulate("kv_pressure")[0], tmp_path / "damaged.jsonl", lambda span: span["name"] == "preempted"
    )
    trace = tracekit.open(path)
    assert "no preempted span" in " ".join(trace.diagnose().problems)
    requests = trace.requests()
    assert requests.unexplained_ns.sum() > requests.interference_ns.sum()


def test_a_sampled_trace_reports_its_coverage(tmp_path):
    paper = one_stall()
    paper.spans = [span for span in paper.spans if span.id.trace_id != paper.roots[1].trace_id]
    diagnosis = tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose()
    assert "covers 50% of the requests" in " ".join(diagnosis.cannot_tell)
    assert [(finding.cause, finding.culprits) for finding in diagnosis.findings] == [("prefill_interference", [])]
