"""`export --expand` must give back the spans that detail `full` would have had."""

import pytest

from benchmarks.simulation import Simulation, make_limits
from tests.conftest import ROOT
from tests.stack.test_export import OK, spans_in
from tests.support.paper import attributes_of, read_spans
from tests.support.servers import http_stand_in
from tests.support.traces import as_read
from tracekit.formats.workloads.request import Request


@pytest.fixture(scope="module")
def simulation():
    """With chunks, preemptions, and a request that is still open at the end."""
    workload = [Request(arrival_ns=n * 4 * 10**7, input_tokens=9, output_tokens=12) for n in range(6)]
    return Simulation(make_limits(token_budget=6, block_size=4, num_blocks=10), max_steps=45).run(workload)


def token_spans(path):
    """With what their ids lead to, in place of the ids."""
    spans = read_spans(path)
    steps = {(one["traceId"], one["spanId"]): attributes_of(one) for one in spans if one["name"] == "engine_step"}
    owners = {
        (one["traceId"], one["parentSpanId"]): attributes_of(one) for one in spans if one["name"] == "request_arrived"
    }
    return sorted(
        (
            owners[one["traceId"], one["parentSpanId"]]["gen_ai.response.id"],
            [steps[link["traceId"], link["spanId"]]["tracekit.step.id"] for link in one["links"]],
            *(one[field] for field in ("name", "kind", "startTimeUnixNano", "endTimeUnixNano")),
            sorted(attributes_of(one).items()),
        )
        for one in spans
        if one["name"] in ("prefill_chunk", "decode_step")
    )


@pytest.mark.parametrize(
    "detail", ["changes", *(pytest.param(d, marks=pytest.mark.thorough) for d in ("steps", "full"))]
)
def test_an_expanded_run_has_the_spans_of_detail_full(cli, simulation, tmp_path, detail):
    out, expected = tmp_path / "out.jsonl.gz", token_spans(simulation.write(tmp_path / "expected.jsonl", "full"))
    result = cli("export", simulation.write(tmp_path / "t.jsonl", detail), "--expand", "--out", out, "--json")
    assert result.json == {"file": str(out), "spans": len(read_spans(tmp_path / "expected.jsonl"))}
    assert token_spans(out) == expected
    assert any(("tracekit.recompute", True) in span[-1] for span in expected)


def test_one_request_goes_with_steps_that_can_be_read_and_always_under_the_same_ids(cli, simulation, tmp_path):
    out, chosen = (
        tmp_path / "out.jsonl",
        (simulation.write(tmp_path / "t.jsonl", "changes"), "--id", "req-2", "--expand"),
    )
    assert cli("export", *chosen, "--out", out).code == 0
    expected = token_spans(simulation.write(tmp_path / "full.jsonl", "full"))
    assert token_spans(out) == [span for span in expected if span[0] == "req-2"]
    found = as_read(out)
    assert (found.metrics["statuses"], found.problems) == ({"ok": 1}, [])
    with http_stand_in(lambda _: OK) as backend:
        assert cli("export", *chosen, "--endpoint", backend.url).code == 0
    sent = spans_in(*(request.body for request in backend.requests))
    assert sorted(span.span_id.hex() for span in sent) == sorted(span["spanId"] for span in read_spans(out))


@pytest.mark.thorough
def test_a_request_is_followed_from_one_pool_to_the_other(cli, tmp_path):
    out = tmp_path / "out.jsonl"
    cli("export", ROOT / "sample_traces/kv_transfer.jsonl.gz", "--since", 0.001, "--expand", "--out", out)
    outputs = [attributes_of(one)["gen_ai.usage.output_tokens"] for one in read_spans(out) if one["name"] == "request"]
    assert sum(span[2] == "decode_step" for span in token_spans(out)) == sum(outputs) - len(outputs) > 0


@pytest.mark.parametrize(
    ("trace", "flags", "words"),
    [
        pytest.param("vllm/own-spans", "--out t.jsonl", "needs engine_step spans", marks=pytest.mark.thorough),
        ("chat", "--out t.csv", "for a backend or a .jsonl file"),
        ("chat", "--out t.jsonl --table steps", "--table is for"),
    ],
)
def test_what_cannot_be_expanded_is_refused_and_no_file_is_left(cli, tmp_path, monkeypatch, trace, flags, words):
    monkeypatch.chdir(tmp_path)
    result = cli("export", ROOT / f"sample_traces/{trace}.jsonl.gz", "--expand", *flags.split())
    assert (result.code, list(tmp_path.iterdir())) == (2, [])
    assert words in " ".join(result.err.split())
