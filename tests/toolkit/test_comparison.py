from dataclasses import replace

import pytest

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from tracekit.experiments.scenarios import prefill_interference
from tracekit.experiments.traffic import Traffic

SCENARIO = prefill_interference(Traffic(Costs().calibration(), seed=0))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def simulate(name, settings=SCENARIO.settings, workload=SCENARIO.workload, **options):
        simulation = Simulation(make_limits(**settings), **options).run(workload)
        return tracekit.open(simulation.write(tmp_path_factory.mktemp(name) / f"{name}.jsonl"))

    return simulate


@pytest.fixture(scope="module")
def before(run):
    return run("before")


def test_chunking_shows_as_a_trade(before, run):
    comparison = before.compare(run("after", {"token_budget": 128}))
    changes = {change.metric: change for change in comparison.metrics}
    assert changes["worst_gap_p99_ms"].outcome == "better"
    assert changes["itl_p90_ms"].outcome == "worse"
    assert changes["output_tokens_per_s"].outcome == "unclear"
    worst = changes["worst_gap_p99_ms"]
    assert worst.interval[0] <= worst.after - worst.before <= worst.interval[1] < 0
    waiting = comparison.tail_phases_ns["ttft"]["prefill_wait"]
    assert waiting["after"] > 10 * waiting["before"]
    assert "chunked_prefill: false to true" in comparison.engine_changes
    assert comparison.workload_changes == comparison.caveats == []


def test_noise_is_not_a_change(before, run):
    comparison = before.compare(run("again", seed=1))
    assert {change.outcome for change in comparison.metrics} == {"unclear"}
    assert comparison.gate["outcome"] == "pass"


def test_a_lighter_workload_is_not_credited_to_the_engine(before, run):
    lighter = [replace(request, input_tokens=10) for request in SCENARIO.workload]
    comparison = before.compare(run("after", workload=lighter))
    assert comparison.verdict.startswith("The workload changed")
    assert comparison.engine_changes == []


def test_a_slower_machine_and_abandoned_requests_are_called_out(before, run):
    after = run("after", costs=Costs(step_ns=13e6), abort_chance=0.02)
    comparison = before.compare(after)
    assert comparison.gate["outcome"] == "worse"
    caveats = " ".join(comparison.caveats)
    assert "the machine or the model changed" in caveats
    assert "did not complete" in caveats


def test_too_few_requests_give_no_interval(stall_file):
    trace = tracekit.open(stall_file)
    assert {change.interval for change in trace.compare(trace).metrics} == {None}


def test_the_same_requests_in_bursts_are_another_workload(before, run):
    last_ns = SCENARIO.workload[-1].arrival_ns
    bursts = [replace(request, arrival_ns=last_ns * (row > 9)) for row, request in enumerate(SCENARIO.workload)]
    (change,) = before.compare(run("after", workload=bursts)).workload_changes
    assert "burstiness" in change


def test_another_draw_of_the_same_traffic_is_not_called_a_replay(before, run):
    shifted = [replace(r, arrival_ns=r.arrival_ns + 10**8 * (row == 5)) for row, r in enumerate(SCENARIO.workload)]
    assert before.compare(run("after", workload=shifted)).verdict.startswith("The runs are not replays")
