import json
from collections import Counter
from functools import partial

import pytest

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from tracekit.experiments.scenarios import SCENARIOS
from tracekit.experiments.traffic import Traffic

MACHINES = {"fast": Costs(step_ns=2e6, tokens_per_step=300), "slow": Costs(90e6, tokens_per_step=30, noise=0.1)}
PLANTED = {
    **dict.fromkeys(["chat", "retrieval", "code", "agent"]),
    **{name: name for name in ("prefill_interference", "queueing", "kv_pressure", "small_token_budget")},
    **{name: name for name in ("prefix_cache_miss", "long_prompts", "slow_decode")},
    "cache_eviction": "prefix_cache_miss",
}


def simulate_in(folder, name, costs=MACHINES["fast"], settings=None, workload=None, **options):
    scenario = SCENARIOS[name](Traffic(costs.calibration(), seed=1))
    limits = make_limits(**scenario.settings | (settings or {}))
    path = folder / f"{len(list(folder.iterdir()))}.jsonl"
    facts = {"tracekit.model.kv_bytes_per_token": 1024}
    simulation = Simulation(limits, costs, **options).run(workload or scenario.workload)
    return simulation.write(path, facts=facts), scenario.targets_ms


@pytest.fixture
def simulate(tmp_path):
    return partial(simulate_in, tmp_path)


def causes(path, **options):
    """Trying the advice costs replays, and changes no cause."""
    return [finding.cause for finding in tracekit.open(path).diagnose(test_advice=False, **options).findings]


def exported_slices(cli, path):
    """How many slices and instants of each name Perfetto would be given."""
    out = path.with_name("perfetto.json")
    assert cli("export", path, "--out", out).code == 0
    return Counter(event["name"] for event in json.loads(out.read_text())["traceEvents"] if event["ph"] != "M")


def check_named(diagnosis, name):
    return next(check for check in diagnosis.checks if check.name == name)
