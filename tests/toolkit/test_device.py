import re

import pytest

import tracekit
from tests.support.paper import MS, Paper, decode, prefill
from tests.toolkit.conftest import check_named


def decoding(path, *, step_ms, gap_ms=0, **times_ms):
    paper = Paper()
    period_ms = step_ms + gap_ms
    paper.request(0, 0, 30 * period_ms, queue=(0, 0), out=30)
    times = {f"{name}_ns": round(ms * MS) for name, ms in times_ms.items()}
    for index in range(30):
        paper.step(index * period_ms, index * period_ms + step_ms, decode(0) if index else prefill(0, 10), **times)
    return tracekit.open(paper.write(path / "trace.jsonl"))


@pytest.mark.parametrize(
    ("timing", "outcome", "words"),
    [
        ({"device": 9.5, "launch": 0.1}, "clear", "Busy. In the median of 29 decode-only steps"),
        ({"device": 9.5, "launch": 9.4}, "found", "as soon as the host had launched"),
        ({"device": 4, "launch": 0.1, "schedule": 5}, "found", "sat idle.*40%.*scheduling 5"),
        ({"device": 9.5, "gap_ms": 10}, "found", "sat idle"),
        ({}, "cannot_tell", "No decode-only step records"),
    ],
)
def test_a_busy_device_is_told_from_a_starved_one(tmp_path, timing, outcome, words):
    check = check_named(decoding(tmp_path, step_ms=10, **timing).diagnose(), "Device")
    assert check.outcome == outcome
    assert re.search(words, check.summary)


@pytest.mark.parametrize(
    ("launch_ms", "advice"), [(0.1, "or a faster device"), (9.4, "A faster device would not help")]
)
def test_a_faster_device_is_advised_only_if_this_one_was_busy(tmp_path, launch_ms, advice):
    (finding,) = decoding(tmp_path, step_ms=10, device=9.5, launch=launch_ms).diagnose(slo_tpot_ms=5).findings
    assert finding.cause == "slow_decode"
    assert advice in finding.advice
