"""What says whose request it is, and where it ran."""

import json
import socket

import pytest

import instrumented_engine as ie
from benchmarks.simulation import make_limits
from instrumented_engine.server.label_headers import LabelHeaders
from instrumented_engine.telemetry.resource import describe_run
from tests.support.paper import attributes_of, read_spans


@pytest.fixture(scope="module")
def engine(tiny_model):
    with ie.Engine(tiny_model, ie.EngineConfig(num_blocks=8)) as running:
        yield running


def test_a_workloads_labels_are_on_the_request_and_on_its_arrival(cli, tmp_path):
    row = {"input_length": 40, "output_length": 1, "user": 7, "conversation_id": "c"}
    (tmp_path / "load.jsonl").write_text(json.dumps(row))
    flags = ("--model", "tiny-random", "--device", "cpu", "--num-blocks", 8, "--workload", tmp_path / "load.jsonl")
    assert cli("run", *flags, "--out", tmp_path / "t.jsonl").code == 0
    spans = {span["name"]: attributes_of(span) for span in read_spans(tmp_path / "t.jsonl")}
    for name in ("request", "request_arrived"):
        assert (spans[name]["user.id"], spans[name]["gen_ai.conversation.id"]) == ("7", "c")
    assert "tracekit.cache.prefix_hashes" not in spans["request"]  # There is no key.


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ({"tracekit.request.status": "ok"}, "reserves"),
        ({"gen_ai.usage.input_tokens": 1}, "reserves"),
        ({"gen_ai.response.id": "another"}, "reserves"),
        ({"host.name": "elsewhere"}, "reserves"),
        ({"my label": "a"}, "a label's name"),
        ({"team": ["a"]}, "team must be text"),
        ({f"label{n}": "a" for n in range(17)}, "16 labels"),
        (["team"], "must map names"),
    ],
)
def test_a_bad_label_is_refused(engine, labels, words):
    with pytest.raises(ie.EngineError, match=words):
        engine.submit([1], labels=labels)


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        *(
            ([f"{header}=team"], "may hold a credential")
            for header in ("Authorization", "proxy-authorization", "Cookie", "x-api-key", "X-Amz-Security-Token")
        ),
        (["x-tenant"], "HEADER=LABEL"),
        (["x tenant=team"], "HEADER=LABEL"),
        (["x-id=tracekit.request.key"], "reserves"),
        (["a=team", "b=team"], "team twice"),
        ([f"h{n}=label{n}" for n in range(16)], "15 labels besides user.id"),
    ],
)
def test_serve_refuses_a_header_that_it_must_not_record(cli, pairs, words):
    result = cli("serve", "--port", 0, *(word for pair in pairs for word in ("--label-header", pair)))
    assert (result.code, words in result.err) == (2, True), result.err


def test_headers_that_only_name_a_caller_are_allowed_and_repeats_are_joined():
    chosen = LabelHeaders.parse(["x-auth-request-user=user.id", "x-api-key-id=key.id", "x-session-id=session.id"])
    headers = [(b"x-api-key-id", b"a"), (b"x-api-key-id", b"b"), (b"x-session-id", b"\xff")]
    assert dict(chosen.labels(headers, "ann")) == {"user.id": "ann", "key.id": "a, b", "session.id": "\ufffd"}


def test_an_instance_is_named_by_its_host_unless_the_operator_says_more(monkeypatch):
    def names(**facts):
        resource = describe_run(ie.TraceConfig(), make_limits(), facts)
        return [resource.get(name) for name in ("host.name", "k8s.pod.name", "service.version")]

    assert names() == [socket.gethostname(), None, None]
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "host.name=node-b,k8s.pod.name=llm-0,service.version=2")
    assert names() == ["node-b", "llm-0", "2"]
    assert names(**{"tracekit.run.predicted": True})[:2] == [None, None]
