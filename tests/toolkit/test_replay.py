"""A replay's short cuts change nothing, and it follows the load as its clients made it."""

import random
from dataclasses import replace

import pytest

import tracekit
from benchmarks.simulation import EPOCH_NS, Costs, Simulation, make_limits
from tests.support import other_engines
from tracekit.experiments.scenarios import SCENARIOS
from tracekit.experiments.traffic import Traffic
from tracekit.formats.workloads.request import Request
from tracekit.model.closed_loop import find_closed_loop
from tracekit.prediction.headlines import figure
from tracekit.prediction.outcome import Outcome
from tracekit.prediction.settings import Changes
from tracekit.trace import predictor

COSTS = Costs(step_ns=10e6, tokens_per_step=100)
MS = 10**6


def poisson(number, gap_ms, prompts=(50, 400), outputs=(20, 120), seed=0):
    rng, at_ns, workload = random.Random(seed), 0.0, []
    for _ in range(number):
        at_ns += rng.expovariate(1 / (gap_ms * MS))
        lengths = {"input_tokens": rng.randint(*prompts), "output_tokens": rng.randint(*outputs)}
        workload.append(Request(arrival_ns=round(at_ns), **lengths))
    return workload


def run(path, workload, costs=COSTS, **settings):
    return tracekit.open(Simulation(make_limits(**settings), costs).run(workload).write(path))


@pytest.mark.parametrize("name", ["agent", "kv_pressure", "queueing", "prefill_interference"])
def test_sleeping_streams_get_the_same_tokens_at_the_same_times(name, tmp_path):
    scenario, rng = SCENARIOS[name](Traffic(COSTS.calibration(), seed=1)), random.Random(name)
    incident = predictor(run(tmp_path / "t.jsonl", scenario.workload, **scenario.settings)).incident
    for _ in range(25):
        settings = {
            "rate": rng.choice([1, 4, 30]),
            "policy": rng.choice(["decode_first", "decode_first", "prefill_first", "static"]),
            "token_budget": rng.choice([3, 40, 2000]),
            "max_seqs": rng.choice([2, 7, 100]),
            "num_blocks": rng.choice([40, 150, 100_000]),
            "block_size": rng.choice([1, 4, 16, 16]),
            "prefix_caching": rng.random() < 0.7,
            "disaggregate": rng.random() < 0.2,
        }
        fast, plain = (Outcome(incident, Changes(settings), keeps_records=keeps) for keeps in (False, True))
        assert fast.metrics == plain.metrics, settings


@pytest.mark.parametrize(("recorded", "changed"), [pytest.param(256, 2048, marks=pytest.mark.thorough), (2048, 256)])
def test_vllms_own_spans_give_the_budget_and_a_range_that_holds_the_truth(recorded, changed, tmp_path):
    workload = poisson(150, 600, prompts=(500, 4000))
    spans = other_engines.flat(Simulation(make_limits(token_budget=recorded), COSTS).run(workload), "vllm-v1")
    trace = tracekit.open(other_engines.write(tmp_path / "own.jsonl", spans))
    prediction = trace.whatif(token_budget=changed)
    real = run(tmp_path / "real.jsonl", workload, token_budget=changed).diagnose(test_advice=False).metrics
    assert prediction.inferred == {"token_budget": recorded}
    for name, span in prediction.ranges.items():
        assert span["low"] * 0.99 <= figure(real, name) <= span["high"] * 1.01, name
    assert prediction.ranges["worst_gap_p99_ms"]["direction"] == ("worse" if changed > recorded else "better")
    assert trace.whatif(recorded={"token_budget": recorded}).inferred == {}


@pytest.mark.parametrize(("name", "limit"), [("max_seqs", 6), ("num_blocks", 120)])
def test_the_limit_that_held_the_queue_is_inferred(name, limit, tmp_path):
    spans = other_engines.flat(Simulation(make_limits(**{name: limit}), COSTS).run(poisson(120, 100)), "vllm-v1")
    prediction = tracekit.open(other_engines.write(tmp_path / "own.jsonl", spans)).whatif()
    assert prediction.inferred.keys() == {"token_budget", name}
    assert prediction.inferred[name] == pytest.approx(limit, rel=0.12)
    assert abs(prediction.replay_error["ttft_p50_ms"]) < 0.25


def closed_loop(path, clients, costs=COSTS, **settings):
    """Each round of the simulation settles when more of the requests were sent."""
    lengths, times_ns = poisson(6 * clients, 1), [number * 1000 for number in range(clients)]
    while True:
        workload = [replace(request, arrival_ns=at_ns) for request, at_ns in zip(lengths, times_ns, strict=False)]
        simulation = Simulation(make_limits(**settings), replace(costs, noise=0)).run(workload)
        if len(workload) == len(lengths):
            return tracekit.open(simulation.write(path))
        ends_ns = sorted(departure.end_ns for *_, departure in other_engines.lives(simulation))
        times_ns.append(ends_ns[len(times_ns) - clients] - EPOCH_NS + MS)


@pytest.mark.thorough
def test_closed_loop_clients_send_sooner_when_they_are_answered_sooner(tmp_path):
    before, after = (closed_loop(tmp_path / f"{slots}.jsonl", 8, max_seqs=slots) for slots in (4, 8))
    prediction, real = before.whatif(max_seqs=8), after.diagnose(test_advice=False).metrics
    assert "closed loop of 8 clients" in " ".join(prediction.warnings)
    assert real["output_tokens_per_s"] > 1.4 * prediction.measured["output_tokens_per_s"]
    assert prediction.metrics["output_tokens_per_s"] == pytest.approx(real["output_tokens_per_s"], rel=0.1)
    assert before.compare(after).workload_changes == []
    assert "number of clients: 8 to 4" in before.compare(closed_loop(tmp_path / "few.jsonl", 4)).workload_changes


@pytest.mark.parametrize("gaps", ["even", "random"])
def test_arrivals_that_keep_their_own_time_are_no_closed_loop(gaps):
    rng = random.Random(0)
    starts_ns = [n * 10 * MS if gaps == "even" else rng.randrange(10_000 * MS) for n in range(1000)]
    assert find_closed_loop(starts_ns, [ns + rng.randint(990 * MS, 999 * MS) for ns in starts_ns]) is None
