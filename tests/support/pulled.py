"""Runs to put in a backend, and what must be true of them when they are pulled back."""

from functools import cache

import pytest

import tracekit
from benchmarks.simulation import Simulation, make_limits
from tests.support import backends, other_engines
from tests.toolkit.conftest import MACHINES
from tracekit.experiments.scenarios import SCENARIOS
from tracekit.experiments.traffic import Traffic
from tracekit.formats.flat_spans import attributes_of

SHAPES = ("changes", "steps", "full", "vllm", "sglang")
# Each would pass for a number, a flag or a list.
LABELS = {
    "user.id": "007",
    "gen_ai.conversation.id": "12",
    "tracekit.request.adapter": "1e3",
    "tracekit.request.priority": "true",
    "team": '["a"]',
}


@cache
def _simulated(policy):
    plan = SCENARIOS["kv_pressure"](Traffic(MACHINES["fast"].calibration(), seed=1))
    return Simulation(make_limits(**plan.settings, policy=policy), MACHINES["fast"]).run(plan.workload)


def write_run(shape, path):
    """KV pressure, as one of our details or another engine records it. Returns its spans, with labels added."""
    if shape == "sglang":
        other_engines.write(path, other_engines.sglang(_simulated("prefill_first"), ranks=1))
    elif shape == "vllm":
        other_engines.write(path, other_engines.flat(_simulated("decode_first"), "vllm-v1"))
    else:
        _simulated("decode_first").write(path, detail=shape)
    spans = backends.read(path)
    for one in spans:
        if one.span["name"] in ("request", "llm_request") or "Req " in one.span["name"]:
            one.span["attributes"] += attributes_of(LABELS)
    backends.write(path, spans)
    return spans


def as_compared(spans):
    """JSON tells 1 from 1.0 and from "1". SGLang's finish reasons are a list in a string, and are read either way."""

    def typed(attributes):
        return repr(sorted((k, v) for k, v in attributes.items() if k != "gen_ai.response.finish_reasons"))

    return {
        (one.span["traceId"], one.span["spanId"]): (
            *(one.span["name"], one.span.get("parentSpanId") or None),
            *(typed({"service.name": one.service} | one.resource), typed(backends.plain(one.span))),
            [(event["name"], typed(backends.plain(event))) for event in one.span.get("events") or ()],
        )
        for one in spans
    }


def assert_same_spans(pulled, spans, within_ns):
    found = backends.read(pulled)
    assert len(found) == len(spans)
    assert as_compared(found) == as_compared(spans)
    pairs = zip(*(sorted(some, key=lambda one: one.span["spanId"]) for some in (found, spans)), strict=True)
    assert max(max(abs(a.start_ns - b.start_ns), abs(a.end_ns - b.end_ns)) for a, b in pairs) <= within_ns


def assert_same_diagnosis(pulled, expected, cost_share=0.001):
    found = tracekit.open(pulled).diagnose()
    assert [(one.cause, one.culprits, one.instances) for one in found.findings] == [
        (one.cause, one.culprits, one.instances) for one in expected.findings
    ]
    for one, other in zip(found.findings, expected.findings, strict=True):
        assert one.cost_ns == pytest.approx(other.cost_ns, rel=cost_share)
    assert found.problems == expected.problems
    assert found.metrics["requests"] == expected.metrics["requests"]
    for name in ("ttft_ms", "itl_ms", "e2e_ms"):
        assert found.metrics[name] == pytest.approx(expected.metrics[name], abs=0.004)
    return found


def around(spans):
    """Flags for a window that holds them all."""
    since_s, until_s = min(one.start_ns for one in spans) // 10**9, max(one.end_ns for one in spans) // 10**9
    return "--since", since_s - 60, "--until", until_s + 60
