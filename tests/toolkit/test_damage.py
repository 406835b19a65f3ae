"""A damaged trace says so, and never gets a confident wrong cause."""

import random

import pytest

import tracekit
from tests.support.paper import attributes_of, copy_without, one_stall
from tests.toolkit.conftest import PLANTED, check_named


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


PAIRS = (["chat", "kv_pressure"], ["queueing", "prefill_interference"])
# By default, each kind of damage is done to one scenario, and each scenario gets two kinds.
CASES = [
    pytest.param(damage, name, marks=[pytest.mark.thorough] * (place != number // 2 % 2))
    for number, damage in enumerate(DAMAGE)
    for place, name in enumerate(PAIRS[number % 2])
]


@pytest.mark.parametrize(("damage", "name"), CASES)
def test_damage_is_reported_and_never_becomes_another_cause(simulate, tmp_path, name, damage):
    is_lost, problem = DAMAGE[damage]
    rng = random.Random(0)
    trace = tracekit.open(copy_without(simulate(name)[0], tmp_path / "damaged.jsonl", lambda span: is_lost(span, rng)))
    diagnosis = trace.diagnose(test_advice=name == "prefill_interference")  # Replays are slow; once will do.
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
