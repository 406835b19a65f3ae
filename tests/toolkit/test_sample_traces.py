"""Recordings of the real engine, each of which was made to show one cause."""

import re

import pytest

from benchmarks.diagnosis_cases import CASES
from tests.conftest import ROOT
from tracekit.experiments.scenarios import SCENARIOS

SAMPLES = ROOT / "sample_traces"


@pytest.mark.parametrize("case", [case for case in CASES if case.name in SCENARIOS], ids=lambda case: case.name)
def test_a_sample_gets_its_planted_cause_first(cli, case):
    (table_row,) = (
        line for line in (SAMPLES / "README.md").read_text().splitlines() if line.startswith(f"| `{case.name}`")
    )
    targets = [word for pair in re.findall(r"(--slo-\S+) ([\d.]+)", table_row) for word in pair]
    diagnosis = cli("diagnose", SAMPLES / f"{case.name}.jsonl.gz", *targets, "--json").json
    assert tuple(finding["cause"] for finding in diagnosis["findings"][:1]) == case.planted
    assert diagnosis["problems"] == []


def test_the_before_and_after_pair_shows_the_trade(cli):
    comparison = cli(
        "compare", SAMPLES / "prefill_interference.jsonl.gz", SAMPLES / "chunked-64.jsonl.gz", "--json"
    ).json
    outcomes = {change["metric"]: change["outcome"] for change in comparison["metrics"]}
    assert (outcomes["worst_gap_p99_ms"], outcomes["itl_p90_ms"]) == ("better", "worse")
    assert comparison["workload_changes"] == []
