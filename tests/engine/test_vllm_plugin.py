"""The plug-in around a stand-in for vLLM's scheduler. tests/stack/test_real_vllm.py runs it in the real one."""

import gzip
import logging
import os
import sys
import time
from types import SimpleNamespace as Bag

import pytest

import tracekit
from instrumented_engine.telemetry.otlp_settings import OtlpSettings
from instrumented_engine.vllm_plugin import TracedScheduler
from instrumented_engine.vllm_plugin.observer import callers_id
from instrumented_engine.vllm_plugin.request_labels import RequestLabels
from tests.support.paper import attributes_of, read_spans
from tests.support.servers import collecting


class StandIn:
    """Runs every request in every step."""

    max_num_scheduled_tokens, max_num_running_reqs, block_size = 100, 8, 4

    def __init__(self, vllm_config):
        self.vllm_config, self.scheduler_config, self.running = vllm_config, vllm_config.scheduler_config, []
        self.kv_cache_config = Bag(
            num_blocks=11, kv_cache_groups=[Bag(kv_cache_spec=Bag(page_size_bytes=64), layer_names="ab")]
        )
        self.kv_cache_manager = Bag(usage=0.5, allocate_slots=lambda request: [])

    def add_request(self, request):
        self.running.append(request)

    def schedule(self):
        tokens = {r.request_id: max(r.num_prompt_tokens - r.num_computed_tokens, 1) for r in self.running}
        for request in self.running:
            request.num_computed_tokens += tokens[request.request_id]
        return Bag(num_scheduled_tokens=tokens)

    def update_from_output(self, output):
        for request in [r for r in self.running if r.request_id in output.num_scheduled_tokens]:
            request.output_token_ids.append(7)
            request.num_output_tokens += 1
            if request.num_output_tokens == 3:
                self._free_request(request)
        return "outputs"

    def _free_request(self, request):
        self.running.remove(request)

    def get_request_counts(self):
        return len(self.running), 0

    def shutdown(self):
        pass


class AsyncStandIn(StandIn):
    pass


@pytest.fixture
def start(monkeypatch, tmp_path):
    def scheduler(is_async=False, version="0.32.0", policy="fcfs", **parts):
        monkeypatch.setitem(sys.modules, "vllm", Bag(__version__=version))
        monkeypatch.setitem(sys.modules, "vllm.v1.core.sched.scheduler", Bag(Scheduler=StandIn))
        monkeypatch.setitem(sys.modules, "vllm.v1.core.sched.async_scheduler", Bag(AsyncScheduler=AsyncStandIn))
        settings = Bag(async_scheduling=is_async, policy=policy, enable_chunked_prefill=True)
        model = Bag(model="m", dtype="torch.float32", max_model_len=64)
        cache = Bag(enable_prefix_caching=True)
        config = Bag(scheduler_config=settings, model_config=model, cache_config=cache, **parts)
        return TracedScheduler(vllm_config=config)

    monkeypatch.setenv("TRACEKIT_SPANS_DIR", str(tmp_path))
    return scheduler


def request(name, **others):
    counts = {"num_prompt_tokens": 5, "num_computed_tokens": 0, "num_output_tokens": 0}
    unused = dict.fromkeys(["mm_features", "lora_request", "cache_salt", "trace_headers"])
    plain = Bag(
        request_id=f"cmpl-{name}-0-1a2b3c4d",
        arrival_time=time.time(),
        prompt_token_ids=[1] * 5,
        output_token_ids=[],
        get_finished_reason=lambda: "length",
        **counts,
        **unused,
    )
    return Bag(**vars(plain) | others)


def test_overlapping_steps_give_a_ledger_that_sums(start, tmp_path, caplog):
    scheduler = start(is_async=True)
    scheduler.add_request(request("first"))
    in_flight = scheduler.schedule()
    scheduler.add_request(request("second"))
    while in_flight.num_scheduled_tokens:
        earlier, in_flight = in_flight, scheduler.schedule()
        scheduler.update_from_output(earlier)
    scheduler.shutdown()
    trace = tracekit.open(tmp_path)
    rows = trace.requests()
    assert isinstance(scheduler, AsyncStandIn)
    assert caplog.messages == []
    assert trace.diagnose().problems == []
    assert (list(rows.request_id), len(trace.sql("FROM tokens"))) == (["cmpl-first", "cmpl-second"], 6)
    assert (list(rows.loc[:, "frontend_ns":].sum(axis=1)), rows.unexplained_ns.sum()) == (list(rows.e2e_ns), 0)


def test_it_writes_changes_into_rotating_files_of_its_own_run(start, tmp_path, monkeypatch):
    for name, text in {"DETAIL": "changes", "COMPRESS": "1", "KEEP_HOURS": "1", "RUN_NAME": "a/b"}.items():
        monkeypatch.setenv(f"TRACEKIT_{name}", text)
    own, other = (tmp_path / f"{name}-20260101T000000Z-abcdef.jsonl" for name in ("vllm-a%2Fb", "vllm"))
    for path in (own, other):
        path.touch()
        os.utime(path, (0, 0))
    scheduler = start()
    scheduler.add_request(request("r"))
    for _ in range(3):
        scheduler.update_from_output(scheduler.schedule())
    scheduler.shutdown()
    (written,) = tmp_path.glob("vllm-a%2Fb-*.jsonl.gz")
    assert set(tmp_path.iterdir()) == {other, written}
    assert b"tracekit.step.members" in gzip.decompress(written.read_bytes())
    assert len(tracekit.open(tmp_path).sql("FROM tokens")) == 3


@pytest.mark.parametrize("fault", ["at the start", "in a step"])
def test_a_fault_is_one_warning_and_serving_goes_on(fault, start, monkeypatch, caplog):
    if fault == "at the start":
        monkeypatch.setenv("TRACEKIT_DETAIL", "nonsense")
    scheduler = start()
    del scheduler.kv_cache_manager.usage
    scheduler.add_request(served := request("r"))
    assert [scheduler.update_from_output(scheduler.schedule()) for _ in range(3)] == ["outputs"] * 3
    scheduler.shutdown()
    assert served.num_output_tokens == 3
    assert not isinstance(scheduler, AsyncStandIn)
    assert ["tracing is off" in message for message in caplog.messages] == [True]


def test_prefixes_are_hashed_per_adapter_and_never_for_an_image(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACEKIT_PREFIX_KEY", "k" * 16)
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.version=canary")
    scheduler = start(policy="priority")
    kinds = [{}, {}, {"lora_request": Bag(lora_name="sql")}, {"mm_features": ["an image"]}]
    for index, kind in enumerate(kinds):
        scheduler.add_request(request(index, prompt_token_ids=[1] * 20, num_prompt_tokens=20, priority=index, **kind))
    for _ in range(3):
        scheduler.update_from_output(scheduler.schedule())
    scheduler.shutdown()
    (path,) = tmp_path.glob("*.jsonl")
    ended = [attributes_of(span) for span in read_spans(path) if span["name"] == "request"]
    plain, same, adapted, image = (seen.get("tracekit.cache.prefix_hashes") for seen in ended)
    assert (plain == same, plain == adapted, len(adapted), image) == (True, False, 1, None)
    assert [seen.get("tracekit.request.adapter") for seen in ended] == [None, None, "sql", None]
    assert [seen["tracekit.request.priority"] for seen in ended] == ["0", "1", "2", "3"]
    assert '"service.version","value":{"stringValue":"canary"}' in path.read_text()


def serve_one(scheduler):
    scheduler.add_request(request("r"))
    for _ in range(3):
        scheduler.update_from_output(scheduler.schedule())
    scheduler.shutdown()


def names_in(folder):
    return [span["name"] for path in folder.glob("*.jsonl*") for span in read_spans(path)]


@pytest.mark.parametrize(
    ("flag", "variables", "url", "protocol"),
    [
        ("grpc://127.0.0.1:9", {}, "http://127.0.0.1:9", "grpc"),
        ("127.0.0.1:9", {}, "http://127.0.0.1:9", "grpc"),
        ("localhost:9", {"PROTOCOL": "http/protobuf"}, "http://localhost:9", "grpc"),
        ("http://127.0.0.1:9", {}, "http://127.0.0.1:9", "grpc"),
        ("https://127.0.0.1:9", {}, "https://127.0.0.1:9", "grpc"),
        ("grpcs://[::1]:9", {}, "https://[::1]:9", "grpc"),
        ("dns:///localhost:9", {}, "dns:///localhost:9", "grpc"),
        ("unix:collector.sock", {}, "unix:collector.sock", "grpc"),
        ("http://127.0.0.1:9/x", {"TRACES_PROTOCOL": "http/protobuf"}, "http://127.0.0.1:9/x", "http/protobuf"),
        (None, {"TRACES_ENDPOINT": "127.0.0.1:9"}, "http://127.0.0.1:9", "grpc"),
        (None, {"TRACES_ENDPOINT": "http://127.0.0.1:9/v1/traces"}, "http://127.0.0.1:9/v1/traces", "http/protobuf"),
        (None, {"ENDPOINT": "http://127.0.0.1:9"}, "http://127.0.0.1:9/v1/traces", "http/protobuf"),
        (None, {"ENDPOINT": "grpc://127.0.0.1:9"}, "http://127.0.0.1:9", "grpc"),
    ],
)
def test_an_endpoint_is_taken_as_vllm_takes_it(flag, variables, url, protocol, monkeypatch):
    for name, text in {"HEADERS": "key=secret", **variables}.items():
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{name}", text)
    settings = OtlpSettings.inside_vllm(flag)
    assert (settings.name, settings.protocol, settings.headers) == (url, protocol, {"key": "secret"})
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    assert OtlpSettings.inside_vllm(flag) is None


@pytest.mark.thorough
def test_the_endpoint_of_vllms_guide_reaches_a_collector_and_the_file(start, tmp_path):
    with collecting(tmp_path) as collector:
        flag = collector.endpoints["grpc"].replace("http://", "grpc://")
        serve_one(start(observability_config=Bag(otlp_traces_endpoint=flag)))
        collector.stop()
    assert names_in(collector.folder).count("engine_step") == names_in(tmp_path).count("engine_step") == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:port"),
        ("EXPORTER_OTLP_CLIENT_KEY", "missing.pem"),  # Only the writer's process finds this out.
        pytest.param("EXPORTER_OTLP_TRACES_PROTOCOL", "http/json", marks=pytest.mark.thorough),
        pytest.param("EXPORTER_OTLP_HEADERS", "secret", marks=pytest.mark.thorough),
        pytest.param("EXPORTER_OTLP_CERTIFICATE", "missing.pem", marks=pytest.mark.thorough),
    ],
)
def test_a_bad_exporter_setting_never_stops_the_file(name, text, start, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "grpcs://127.0.0.1:9")
    monkeypatch.setenv(f"OTEL_{name}", text)
    serve_one(start())
    assert names_in(tmp_path).count("request") == 1
    assert len(caplog.messages) == 1
    assert "tracing is off" not in caplog.text
    assert "secret" not in caplog.text


def test_with_a_bad_endpoint_and_no_folder_the_usual_folder_is_used(start, monkeypatch, tmp_path):
    monkeypatch.delenv("TRACEKIT_SPANS_DIR")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.instance.id=pod")
    parts = {"observability_config": Bag(otlp_traces_endpoint="://"), "parallel_config": Bag(data_parallel_index=2)}
    serve_one(start(**parts))
    (path,) = tmp_path.glob("tracekit-spans/*.jsonl")
    assert '"stringValue":"pod-dp2"' in path.read_text()


def test_labels_come_from_what_reaches_the_scheduler_and_the_operator_names(monkeypatch):
    monkeypatch.setenv("TRACEKIT_LABELS", "tenant=user.id, team,tier,tags")
    extra = {"user": "body", "team": "x" * 300, "tags": ["a"], "password": "hidden"}
    given = request(
        "r",
        sampling_params=Bag(extra_args=extra),
        trace_headers={"tracestate": "tenant=acme,vendor=hidden", "baggage": "tier=gold%20plus"},
        session_id="chat-1",
        cache_salt="hidden",
        structured_output_request=object(),
        kv_transfer_params={"do_remote_prefill": True, "remote_host": "hidden"},
    )
    labels = RequestLabels("fcfs", logging.getLogger())
    assert dict(labels.of(given)) == {
        "user.id": "acme",
        "team": "x" * 256,
        "tier": "gold plus",
        "gen_ai.conversation.id": "chat-1",
        "tracekit.request.salted": "true",
        "tracekit.request.structured": "true",
        "tracekit.request.kv_transfer": "receives",
    }
    assert labels.of(request("r", trace_headers={"tracestate": "=,,\0", "baggage": ";"})) == ()


@pytest.mark.parametrize("text", ["a=service.name", "a=b c", ",".join("abcdefghij")])
def test_a_bad_choice_of_labels_is_a_warning_and_the_usual_ones_stay(text, monkeypatch, caplog):
    monkeypatch.setenv("TRACEKIT_LABELS", text)
    given = request("r", sampling_params=Bag(extra_args={"user": 7, "a": "no"}))
    assert RequestLabels("fcfs", logging.getLogger()).of(given) == (("user.id", "7"),)
    assert "TRACEKIT_LABELS is ignored" in caplog.text


def test_an_untested_version_is_warned_of(start, caplog):
    start(version="9.1.0").shutdown()
    assert "not 9.1.0" in caplog.text


@pytest.mark.parametrize(
    ("inner", "outer"), [("1_cmpl-a-7-0-0123abcd", "cmpl-a-7"), ("chatcmpl-a-7-0123abcd", "chatcmpl-a-7"), ("5", "5")]
)
def test_ids_are_those_that_the_caller_sees(inner, outer):
    assert callers_id(inner) == outer
