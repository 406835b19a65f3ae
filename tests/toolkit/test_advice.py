"""Advice and plans, against the simulation really run as they say."""

from dataclasses import replace

import pytest

import tracekit
from benchmarks.simulation import Costs
from tests.conftest import ROOT
from tests.support.paper import Paper, decode, prefill
from tests.toolkit.conftest import check_named
from tests.toolkit.test_replay import COSTS, MS, poisson, run
from tracekit.formats.workloads.request import Request
from tracekit.prediction import advice
from tracekit.prediction.headlines import figure
from tracekit.present.predictions import plan_sentences

TARGETS = {"slo_ttft_ms": 500, "slo_tpot_ms": 40}


def within(trace, targets=TARGETS):
    return trace.diagnose(**targets, test_advice=False).targets["attainment"]


def test_a_burst_into_one_slot_is_given_slots_and_not_a_replica(tmp_path, cli):
    burst = [Request(arrival_ns=n * MS, input_tokens=100, output_tokens=60) for n in range(40)]
    trace = run(tmp_path / "t.jsonl", burst, max_seqs=1)
    diagnosis = trace.diagnose()
    finding = diagnosis.findings[0]
    assert finding.settings["max_seqs"] >= 32
    assert "replica" not in finding.advice
    assert "of the engine's time" not in trace.diagnose(test_advice=False).findings[0].advice
    for name, effect in finding.recommendation.effects.items():
        assert effect["before"] == figure(diagnosis.metrics, name)
        assert effect["low"] <= effect["after"] <= effect["high"]
    assert f"{finding.recommendation.flags} measured predicted range" in cli("diagnose", tmp_path / "t.jsonl").words


def test_prompts_that_queue_behind_a_small_budget_are_given_a_larger_one(tmp_path):
    workload = poisson(120, 540, prompts=(2000, 3500))
    settings = run(tmp_path / "t.jsonl", workload, token_budget=256).diagnose().findings[0].settings
    assert settings["token_budget"] > 256


@pytest.mark.thorough
def test_a_device_too_slow_for_the_target_is_not_given_a_tiny_budget(tmp_path):
    workload, slow = poisson(150, 200, prompts=(200, 1200)), Costs(step_ns=17e6, tokens_per_step=170)
    targets = {"slo_ttft_ms": 400, "slo_tpot_ms": 32}
    before = run(tmp_path / "t.jsonl", workload, slow, token_budget=2048)
    findings = before.diagnose(**targets).findings
    share_before = within(before, targets)
    assert 0.1 < share_before < 0.9
    for number, finding in enumerate(findings):
        after = run(tmp_path / f"{number}.jsonl", workload, slow, **{"token_budget": 2048} | (finding.settings or {}))
        assert within(after, targets) >= share_before - 0.02


def test_a_move_that_only_absorbs_the_recording_is_dropped_and_replicas_are_named(tmp_path):
    overload = poisson(250, 22, prompts=(100, 200), outputs=(30, 60))
    finding = run(tmp_path / "t.jsonl", overload, max_seqs=16).diagnose(slo_ttft_ms=1000).findings[0]
    assert finding.settings is None
    assert "fall ever further behind" in " ".join(evidence.text for evidence in finding.evidence)
    assert finding.advice.startswith("No engine setting was found to help.")
    assert list(finding.recommendation.settings) == ["replicas"]


def test_a_long_trace_is_replayed_around_its_incident(tmp_path, monkeypatch):
    monkeypatch.setattr(advice, "_EFFORT", 300)
    rush = [replace(request, arrival_ns=request.arrival_ns + 60_000 * MS) for request in poisson(70, 120, seed=1)]
    workload = sorted(poisson(300, 400) + rush, key=lambda request: request.arrival_ns)
    before = run(tmp_path / "t.jsonl", workload, max_seqs=6)
    finding = before.diagnose(**TARGETS).findings[0]
    after = run(tmp_path / "after.jsonl", workload, **finding.settings)
    assert "of the worst stretch, from 5" in " ".join(evidence.text for evidence in finding.evidence).replace("6", "5")
    shares = {"before": within(before), "after": within(after)}
    assert shares["after"] > shares["before"] + 0.15
    assert finding.recommendation.within_target == pytest.approx(shares, abs=0.05)


def test_blocks_are_not_advised_for_evictions_that_the_pool_cannot_explain(simulate):
    path, _ = simulate("cache_eviction")
    blocks = tracekit.open(path).sql("SELECT num_blocks FROM instances").iloc[0, 0]
    claimed = '"tracekit.engine.num_blocks","value":{"intValue":"%d"}'
    assert claimed % blocks in path.read_text()
    path.write_text(path.read_text().replace(claimed % blocks, claimed % 50_000))
    finding = tracekit.open(path).diagnose().findings[0]
    assert (finding.cause, finding.settings) == ("prefix_cache_miss", None)
    assert "--num-blocks" not in finding.advice


def test_a_prompt_that_keeps_restarting_is_the_culprit_and_not_whoever_needed_a_block(tmp_path):
    paper = Paper(num_blocks=100)
    paper.request(0, 0, 1000, queue=(0, 0), out=10)
    paper.request(1, 1, 1000, queue=(1, 100), **{"gen_ai.usage.input_tokens": 900})
    paper.step(0, 100, prefill(0, 10))
    for number, start in enumerate(range(100, 900, 200)):
        kind = "recompute" if number else "prefill"
        paper.step(start, start + 100, decode(0), prefill(1, 800, out=0, kind=kind))
        paper.step(start + 100, start + 200, decode(0), wait_reason="kv_blocks")
        lost = {"tracekit.preemption.by": 0, "tracekit.preemption.discarded_tokens": 800}
        paper.child(1, "preempted", start + 100, start + 200, **lost)
    paper.step(900, 1000, decode(0), prefill(1, 900, kind="recompute"))
    finding = tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose(test_advice=False).findings[0]
    assert (finding.cause, finding.culprits) == ("kv_pressure", ["r1"])


def test_a_target_on_streams_does_not_hide_prompts_that_are_too_long(simulate):
    path, targets = simulate("long_prompts")
    diagnosis = tracekit.open(path).diagnose(**targets, slo_tpot_ms=0.1, slo_itl_ms=0.1, test_advice=False)
    assert {"long_prompts", "slow_decode"} <= {finding.cause for finding in diagnosis.findings}


def test_one_request_is_no_cohort(tmp_path):
    workload = [*poisson(30, 2000, prompts=(70, 200)), Request(arrival_ns=10**11, input_tokens=5000, output_tokens=9)]
    assert check_named(run(tmp_path / "t.jsonl", workload).diagnose(test_advice=False), "Cohorts").outcome == "clear"


def test_prompts_that_take_most_of_the_streams_time_are_not_said_to_be_harmless(tmp_path):
    trace = run(tmp_path / "t.jsonl", poisson(150, 60, prompts=(250, 400), outputs=(20, 40)), token_budget=400)
    assert check_named(trace.diagnose(test_advice=False), "Separate pools?").outcome == "cannot_tell"


@pytest.mark.thorough
def test_a_plan_holds_on_other_traffic_and_two_replicas_fewer_do_not(tmp_path):
    plan = run(tmp_path / "t.jsonl", poisson(200, 150), max_seqs=32).plan(rate=10, **TARGETS)

    def simulated(replicas):
        turn = poisson(500 * replicas, 1000 / plan.requests_per_s, seed=5)[::replicas]
        return within(run(tmp_path / f"{replicas}.jsonl", turn, COSTS, **{"max_seqs": 32} | plan.settings))

    assert simulated(plan.replicas) >= 0.9 > simulated(plan.replicas - 2)
    assert plan.devices == plan.replicas
    assert 0 < plan.margin < 0.5
    assert plan.limited_by["target"] in ("ttft", "tpot")


@pytest.mark.thorough
def test_a_plan_changes_a_setting_to_save_replicas_unless_it_is_fixed(tmp_path, cli):
    trace = run(tmp_path / "t.jsonl", poisson(80, 400), max_seqs=4)
    free, fixed = trace.plan(rate=4, **TARGETS), trace.plan(rate=4, max_seqs=4, **TARGETS)
    assert free.settings["max_seqs"] > 4
    assert free.replicas < fixed.replicas
    printed = cli("plan", tmp_path / "t.jsonl", "--rate", 4, "--slo-ttft-ms", 500, "--slo-tpot-ms", 40).words
    assert f"needs {free.replicas} replica" in printed
    assert free.flags in printed


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    return run(tmp_path_factory.mktemp("brief") / "t.jsonl", poisson(30, 150), max_seqs=32)


def test_a_target_that_no_fleet_can_meet_gets_no_plan(brief):
    plan = brief.plan(slo_tpot_ms=5)
    assert (plan.replicas, plan.within_target, plan.limited_by["target"]) == (None, 0, "tpot")


def test_a_sweep_does_not_call_enough_what_only_absorbs_a_short_recording(tmp_path):
    trace = run(tmp_path / "t.jsonl", poisson(24, 150), max_seqs=4)
    sweep = trace.sweep(rate=4, replicas=[4, 12], slo_ttft_ms=2000)
    assert [(point.attainment, point.is_sustained) for point in sweep.points] == [(1, False), (1, True)]
    assert sweep.best["replicas"] == 12


def test_vllm_is_not_advised_a_budget_that_it_would_refuse():
    settings = tracekit.open(ROOT / "sample_traces/vllm/plug-in.jsonl.gz").diagnose().findings[0].settings
    assert settings["max_seqs"] <= settings["token_budget"] < 128


def test_a_target_that_everyone_misses_is_not_missed_by_more(simulate):
    finding = tracekit.open(simulate("prefill_interference")[0]).diagnose(slo_ttft_ms=0.5).findings[0]
    assert "ttft_p99_ms" not in (finding.recommendation.worse if finding.recommendation else [])


def test_a_target_on_streams_is_not_met_by_starving_everyone_else(tmp_path):
    burst = [Request(arrival_ns=n * MS, input_tokens=20, output_tokens=100) for n in range(30)]
    before = run(tmp_path / "t.jsonl", burst)
    finding = before.diagnose(slo_tpot_ms=10.7).findings[0]
    after = run(tmp_path / "after.jsonl", burst, **finding.settings or {})
    assert finding.cause == "slow_decode"
    assert after.requests().e2e_ns.mean() < 1.2 * before.requests().e2e_ns.mean()


def test_a_plan_names_its_own_limits_as_its_own(brief):
    assert brief.plan(num_blocks=1, **TARGETS).limited_by["limit"] == "refusals"
    assert "at least 64 times" in plan_sentences(brief.plan(rate=0.001, **TARGETS))[-1]
    pools = tracekit.open(ROOT / "tests/formats/spans-1-pools.jsonl.gz")
    plan = pools.plan(slo_ttft_ms=5000, disaggregate=False)
    assert plan.devices == plan.replicas
