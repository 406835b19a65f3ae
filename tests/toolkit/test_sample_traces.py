"""Recordings of the real engine, each of which was made to show one cause."""

import pytest

import tracekit
from benchmarks.diagnosis_cases import CASES
from benchmarks.record_samples import recorded_targets
from tests.conftest import ROOT
from tests.support.thorough import only_some
from tests.toolkit.conftest import PLANTED
from tracekit.cli.run import as_flags
from tracekit.experiments.scenarios import SCENARIOS

SAMPLES = ROOT / "sample_traces"
ALSO_SIMULATED = [case for case in CASES if case.name in PLANTED]
ONLY_RECORDED = [case for case in CASES if case.name in SCENARIOS.keys() - PLANTED]


@pytest.mark.parametrize("case", [*only_some(ALSO_SIMULATED), *ONLY_RECORDED], ids=lambda case: case.name)
def test_a_sample_gets_its_planted_cause_first(cli, case):
    targets = as_flags(recorded_targets(case.name)).split()
    diagnosis = cli("diagnose", SAMPLES / f"{case.name}.jsonl.gz", *targets, "--no-test-advice", "--json").json
    assert tuple(finding["cause"] for finding in diagnosis["findings"][:1]) == case.planted
    assert diagnosis["problems"] == []


def test_the_before_and_after_pair_shows_the_trade(cli):
    comparison = cli(
        "compare", SAMPLES / "prefill_interference.jsonl.gz", SAMPLES / "chunked-32.jsonl.gz", "--json"
    ).json
    outcomes = {change["metric"]: change["outcome"] for change in comparison["metrics"]}
    assert (outcomes["worst_gap_p99_ms"], outcomes["itl_p90_ms"]) == ("better", "worse")
    assert comparison["workload_changes"] == []


def test_a_real_vllms_own_spans_lead_to_what_the_plug_in_measured():
    inferred, measured = (tracekit.open(SAMPLES / "vllm" / f"{name}.jsonl.gz") for name in ("own-spans", "plug-in"))
    guess, truth = inferred.diagnose().findings[0], measured.diagnose().findings[0]
    assert (guess.cause, guess.culprits[0]) == (truth.cause, f"{truth.culprits[0]}-0")
    assert guess.cost_ns == pytest.approx(truth.cost_ns, rel=0.2)
    assert truth.recommendation.flags.startswith("--max-num-batched-tokens")


def test_a_real_vllms_metrics_and_a_real_llama_servers_log_get_their_causes():
    pool, slots = (tracekit.open(path).diagnose() for path in sorted((SAMPLES / "monitoring").iterdir(), reverse=True))
    assert [finding.cause for finding in pool.findings] == ["kv_pressure"]
    assert "29 preemptions for 30 requests" in pool.findings[0].evidence[0].text
    assert [finding.cause for finding in slots.findings] == ["queueing"]
    assert "--parallel is 2" in slots.verdict
