import subprocess
import sys

import pytest

import instrumented_engine as ie
import tracekit
from instrumented_engine.model.executor import ModelExecutor

SMALL = ie.EngineConfig(num_blocks=600)
ENDLESS = ie.SamplingParams(max_tokens=8000)


@pytest.fixture
def engine(tiny_model, tmp_path):
    with ie.Engine(tiny_model, SMALL, trace=ie.TraceConfig(tmp_path / "trace.jsonl")) as running:
        yield running


def statuses(tmp_path):
    return tracekit.open(tmp_path / "trace.jsonl").requests().status.tolist()


def test_tokens_stream_before_the_request_ends_and_abort_ends_it(engine, tmp_path):
    stream = engine.submit("hello", ENDLESS)
    first = next(iter(stream))
    assert not stream.done
    stream.abort()
    completion = stream.result()
    assert completion.finish_reason == "aborted"
    assert completion.token_ids[0] == first.id
    assert stream.done
    engine.close()
    assert statuses(tmp_path) == ["aborted"]


def test_a_stop_token_ends_the_output(engine):
    (free,) = engine.generate(["hello"], ie.SamplingParams(max_tokens=5))
    (stopped,) = engine.generate(["hello"], ie.SamplingParams(stop_token_ids=(free.token_ids[0],)))
    assert (free.finish_reason, len(free.token_ids)) == ("length", 5)
    assert (stopped.finish_reason, stopped.token_ids) == ("stop", free.token_ids[:1])


def test_results_report_cache_hits_and_cut_prompts(engine):
    one = ie.SamplingParams(max_tokens=1)
    results = [engine.submit("x" * 40, one, cache_salt=salt).result() for salt in (None, None, "other")]
    assert [result.cached_tokens for result in results] == [0, 32, 0]
    assert engine.submit("x" * 40, one, keep_last_tokens=7).result().input_tokens == 7


def test_multi_byte_characters_come_out_whole(tiny_model):
    to_text = tiny_model.text.stream_decoder(tiny_model.text.encode("say "))
    assert [to_text(token) for token in tiny_model.text.encode("a€b")] == ["a", "", "", "€", "b"]


@pytest.mark.parametrize(
    ("prompt", "reason"), [("", "empty"), ([1] * 9000, "context"), ([256], "token id"), ([1.5], "token id")]
)
def test_a_request_that_cannot_run_is_refused_and_traced(engine, tmp_path, prompt, reason):
    with pytest.raises(ie.RequestRefused, match=reason):
        engine.submit(prompt)
    engine.close()
    assert statuses(tmp_path) == ["refused"]


def test_closing_aborts_what_is_open(engine, tmp_path):
    stream = engine.submit("hello", ENDLESS)
    engine.close()
    assert stream.result().finish_reason == "aborted"
    with pytest.raises(ie.EngineError, match="closed"):
        engine.submit("hello")


def test_a_failing_step_fails_its_requests_instead_of_hanging(engine, tmp_path, monkeypatch):
    def fail(self, members):
        raise ValueError("no room")

    monkeypatch.setattr(ModelExecutor, "__call__", fail)
    with pytest.raises(ie.EngineError, match="ValueError: no room"):
        engine.submit("hello").result()
    with pytest.raises(ie.EngineError, match="no room"):
        engine.submit("again")
    engine.close()
    assert statuses(tmp_path) == ["failed"]


def test_a_late_caller_is_timed_from_when_it_was_due(engine, tmp_path):
    due_ns = engine.now_ns() - 5 * 10**9
    engine.submit("hello", ie.SamplingParams(max_tokens=1), arrival_ns=due_ns).result()
    engine.close()
    request = tracekit.open(tmp_path / "trace.jsonl").requests().iloc[0]
    assert request.start_ns == due_ns
    assert request.ttft_ns > request.frontend_ns >= 5 * 10**9


@pytest.mark.thorough
def test_an_engine_that_is_never_closed_still_completes_its_trace(tmp_path):
    script = """
import instrumented_engine as ie
engine = ie.Engine("tiny-random", ie.EngineConfig(num_blocks=8), trace=ie.TraceConfig("trace.jsonl"))
engine.submit("hello", ie.SamplingParams(max_tokens=1)).result()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert statuses(tmp_path) == ["ok"]
