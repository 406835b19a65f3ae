"""The statistics of `compare --fail-if-worse`, on made-up latencies."""

import numpy as np
import pytest

from tracekit.analysis.gate import Counts, judge
from tracekit.analysis.noise import PERCENTILES, Latencies, shifts


def draw(seed, number=500):
    return np.random.default_rng(seed).lognormal(4, 0.3, number)


def gate(before, after, *, is_paired=False, failed=(0, 0), tolerance=0.1):
    sides = (Latencies(side, np.arange(len(side))) for side in (before, after))
    found = shifts(*sides, is_paired=is_paired, num_metrics=15)
    moves = {f"ttft_p{p}_ms": shift for p, shift in zip(PERCENTILES, found, strict=True)}
    counts = Counts(len(before), failed[0]), Counts(len(after), failed[1])
    return judge(moves, {name: name for name in moves}, *counts, tolerance)


def test_other_draws_pass_and_a_slowdown_fails():
    assert {gate(draw(seed), draw(seed + 100))["outcome"] for seed in range(30)} == {"pass"}
    assert {gate(draw(seed), 1.4 * draw(seed + 100))["outcome"] for seed in range(30)} == {"worse"}
    assert gate(1.4 * draw(0), draw(1))["outcome"] == "pass"


def test_a_replay_shows_a_smaller_change_down_to_the_tolerance():
    before = draw(0, 40)
    assert gate(before, 1.15 * before, is_paired=True)["outcome"] == "worse"
    assert gate(before, 1.15 * before)["outcome"] == "pass"
    assert gate(before, 1.15 * before, is_paired=True, tolerance=0.2)["outcome"] == "pass"


def test_an_incident_does_not_hide_behind_its_own_noise():
    after = draw(1)
    after[200:300] *= 20
    assert gate(draw(0), after)["worse"] == ["ttft_p90_ms", "ttft_p99_ms"]


def test_a_tripled_tail_within_wild_sides_is_no_pass():
    before, after = draw(0), draw(1)
    before[:100] *= np.where(np.arange(100) < 30, 50, 1)
    after[:100] *= np.where(np.arange(100) < 30, 50, 1)
    after[100:200] *= np.where(np.arange(100) < 40, 50, 1)
    assert "swings as much" in gate(before, after)["summary"]


@pytest.mark.parametrize(("number", "is_paired"), [(3, False), (20, False), (9, True)])
def test_too_few_requests_cannot_pass(number, is_paired):
    assert gate(draw(0, number), draw(0, number), is_paired=is_paired)["outcome"] == "cannot_tell"


def test_failing_requests_is_worse_however_fast_the_rest():
    assert gate(draw(0), draw(1) / 2, failed=(1, 40))["worse"] == ["failed_share"]
    assert gate(draw(0), draw(1), failed=(8, 14))["outcome"] == "pass"
