import base64
import gc
import json
from collections import Counter

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import instrumented_engine as ie
from benchmarks.simulation import Simulation, make_limits
from instrumented_engine.telemetry.resource import describe_run
from tests.support.paper import attributes_of, read_spans
from tracekit.formats.workloads.request import Request

CALLER_TRACE, CALLER_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def recording(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("telemetry") / "trace.jsonl"
    config = ie.EngineConfig(token_budget=8, block_size=4, num_blocks=40)
    params = ie.SamplingParams(max_tokens=110)
    with ie.Engine(tiny_model, config, trace=ie.TraceConfig(path)) as engine:
        first = engine.submit("a private prompt", params, traceparent=f"00-{CALLER_TRACE}-{CALLER_SPAN}-00")
        second = engine.submit("something different", params, request_id="second", traceparent="nonsense")
        gc.collect()
        first.result(), second.result()
    return path


def test_every_span_of_the_schema_is_emitted(recording):
    names = Counter(span["name"] for span in read_spans(recording))
    assert {name: names[name] for name in ("request", "request_arrived", "tokenize", "queue")} == dict.fromkeys(
        ("request", "request_arrived", "tokenize", "queue"), 2
    )
    assert min(names[name] for name in ("prefill_chunk", "decode_step", "preempted", "host_pause")) > 0


def test_the_file_is_valid_otlp(recording):
    def ids_as_base64(item):
        hex_keys = item.keys() & {"traceId", "spanId", "parentSpanId"}
        return item | {key: base64.b64encode(bytes.fromhex(item[key])).decode() for key in hex_keys}

    for line in recording.read_text().splitlines():
        request = ParseDict(json.loads(line, object_hook=ids_as_base64), ExportTraceServiceRequest())
        spans = request.resource_spans[0].scope_spans[0].spans
        assert {(len(span.trace_id), len(span.span_id)) for span in spans} == {(16, 8)}


def test_a_request_joins_its_callers_trace_even_if_unsampled(recording):
    requests = {attributes_of(s)["tracekit.request.key"]: s for s in read_spans(recording) if s["name"] == "request"}
    assert (requests[0]["traceId"], requests[0]["parentSpanId"]) == (CALLER_TRACE, CALLER_SPAN)
    assert "parentSpanId" not in requests[1]


def test_member_spans_repeat_the_steps_that_they_link_to(recording):
    spans = read_spans(recording)
    by_id = {span["spanId"]: span for span in spans}
    members = [span for span in spans if span["name"] in ("prefill_chunk", "decode_step")]
    steps = [span for span in spans if span["name"] == "engine_step"]
    assert len(members) == sum(len(attributes_of(step)["tracekit.step.requests"]) for step in steps)
    for span in members:
        step, own = attributes_of(by_id[span["links"][0]["spanId"]]), attributes_of(span)
        index = step["tracekit.step.requests"].index(attributes_of(by_id[span["parentSpanId"]])["tracekit.request.key"])
        assert own["tracekit.new_tokens"] == step["tracekit.step.new_tokens"][index]
        assert own.get("tracekit.recompute", False) == (step["tracekit.step.kinds"][index] == "recompute")
    assert [attributes_of(step)["tracekit.step.id"] for step in steps] == list(range(len(steps)))
    assert max(Counter(step["traceId"] for step in steps).values()) == 100


def test_no_prompt_text_is_recorded(recording):
    assert "private" not in recording.read_text()


def test_a_real_eviction_is_reported_with_its_lost_tokens(tmp_path):
    prompts = [list(range(33)), list(range(100, 148)), list(range(33))]
    workload = [Request(arrival_ns=n * 10**9, prompt=prompt, output_tokens=1) for n, prompt in enumerate(prompts)]
    path = Simulation(make_limits(num_blocks=4)).run(workload).write(tmp_path / "trace.jsonl.gz")
    last = attributes_of([span for span in read_spans(path) if span["name"] == "request"][-1])
    assert last["gen_ai.usage.cache_read.input_tokens"] == 16
    assert (last["tracekit.cache.miss_reason"], last["tracekit.cache.lost_tokens"]) == ("evicted", 16)
    assert (last["tracekit.cache.shares_with"], last["tracekit.cache.shared_tokens"]) == (0, 33)


def test_the_environment_names_the_service_but_cannot_change_a_setting(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat-prod")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "team=search,tracekit.engine.max_seqs=1")
    resource = describe_run(ie.TraceConfig("out/night.otlp.jsonl.gz"), make_limits(max_seqs=9), {})
    wanted = ("service.name", "team", "tracekit.engine.max_seqs", "tracekit.run.name")
    assert [resource[name] for name in wanted] == ["chat-prod", "search", 9, "night"]
