"""Separate prefill and decode workers, as real processes."""

import os
import signal

import psutil
import pytest
import requests

import instrumented_engine as ie
import tracekit
from tests.support.paper import attributes_of, read_spans
from tests.support.servers import serving
from tests.support.waiting import wait_until

PROMPTS = [[(7 * row + at) % 256 for at in range(length)] for row, length in enumerate([5, 16, 17, 70, 33, 48, 9])]
CONFIG = ie.EngineConfig(token_budget=32, num_blocks=64)
ENDLESS = ie.SamplingParams(max_tokens=150)


def workers(process):
    """The prefill worker and the decode worker, which are started in that order."""
    children = psutil.Process(process).children(recursive=True)
    return sorted((c for c in children if "pools.worker_process" in " ".join(c.cmdline())), key=lambda c: c.pid)


def test_output_equals_colocated_under_pushback_and_a_death_fails_only_what_it_must(tiny_model, tmp_path):
    # Each of the first three needs 11 of the decode worker's 12 blocks, so one is preempted however they land.
    cases = [(p, ie.SamplingParams(max_tokens=160 if len(p) in (5, 16, 17) else 20)) for p in (*PROMPTS, PROMPTS[3])]
    cases += [(PROMPTS[0], ie.SamplingParams(max_tokens=1)), (PROMPTS[1], ie.SamplingParams(temperature=1, seed=3))]
    with ie.Engine(tiny_model, CONFIG) as engine:
        expected = [engine.submit(*case).result().token_ids for case in cases]
    pools = ie.Pools(prefill={"num_blocks": 6}, decode={"num_blocks": 12})
    with ie.Engine(tiny_model, CONFIG, trace=ie.TraceConfig(tmp_path / "t.jsonl"), pools=pools) as engine:
        # With the decode worker stopped, those three keep their blocks, and the fourth must wait for them.
        prefill, decode = workers(os.getpid())
        decode.suspend()
        streams = [engine.submit(*case) for case in cases]
        wait_until(lambda: engine._core._remotes["prefill"].load.waiting == len(cases) - 3)
        decode.resume()
        assert [stream.result().token_ids for stream in streams] == expected
        with pytest.raises(ie.RequestRefused, match="on the prefill worker"):
            engine.submit([1] * 100)

        for waited_tokens in (0, 1, 3):
            streams = [engine.submit(prompt, ie.SamplingParams(max_tokens=100)) for prompt in PROMPTS]
            list(zip(range(waited_tokens), streams[2], strict=False))
            for stream in streams:
                stream.abort()
            assert "aborted" in {stream.result().finish_reason for stream in streams}
        # This needs every block of both workers, so none has leaked.
        assert engine.submit([2] * 96, ie.SamplingParams(max_tokens=97)).result().finish_reason == "length"

        streaming = engine.submit([3] * 40, ENDLESS)
        list(zip(range(2), streaming, strict=False))
        prefill.send_signal(signal.SIGSTOP)
        doomed = engine.submit([4] * 40, ENDLESS)
        prefill.kill()
        with pytest.raises(ie.EngineError, match="the prefill worker ended with status -9"):
            doomed.result()
        assert len(streaming.result().token_ids) == 150
    assert not decode.is_running()

    trace = tracekit.open(tmp_path / "t.jsonl")
    rows = trace.requests()
    assert list(rows.loc[:, "frontend_ns":].sum(axis=1)) == list(rows.e2e_ns)
    assert (trace.diagnose().problems, rows[rows.status == "ok"].unexplained_ns.sum()) == ([], 0)
    assert list(rows.kv_transfer_ns[:10] > 0) == [True] * 8 + [False, True]
    burst = trace.select(until_s=(rows.start_ns[10] - rows.start_ns[0]) / 1e9)
    assert len(burst.sql("FROM preemptions")) > 0
    pushed_back = "FROM steps JOIN instances USING (instance) WHERE role = 'prefill' AND prompt_seqs = 0"
    assert set(trace.sql(pushed_back).wait_reason) == {"kv_blocks"}
    moved = trace.sql(
        "SELECT _int(attributes, 'tracekit.transfer.bytes') FROM spans WHERE name = 'kv_transfer' ORDER BY end_ns"
    )
    assert moved.iloc[0, 0] == 16 * tiny_model.kv_bytes_per_token


@pytest.mark.thorough
def test_a_server_whose_decode_worker_dies_says_so_and_leaves_nothing(tmp_path):
    flags = ("--disaggregate", "--decode", "max_seqs=2", "--out", tmp_path / "t.jsonl")
    with serving(tmp_path, *flags, TRACEKIT_PREFIX_KEY="k" * 16) as server:
        url, body = f"{server.url}/v1/completions", {"prompt": "hello" * 4, "max_tokens": 5, "user": "acme"}
        assert requests.post(url, json=body).json()["usage"]["completion_tokens"] == 5
        everyone = psutil.Process(server.process.pid).children(recursive=True)
        with requests.post(url, json=body | {"max_tokens": 8000, "stream": True}, stream=True) as response:
            lines = response.iter_lines()
            list(zip(range(6), lines, strict=False))
            workers(server.process.pid)[1].kill()
            assert b"the decode worker ended" in b"".join(lines)
        assert server.process.wait(60) == 2
    wait_until(lambda: not any(process.is_running() for process in everyone), 20)
    trace = tracekit.open(tmp_path / "t.jsonl")
    assert list(trace.requests().status) == ["ok", "failed"]
    ended = [attributes_of(span) for span in read_spans(tmp_path / "t.jsonl") if span["name"] == "request"]
    assert [(seen["user.id"], seen["tracekit.cache.prefix_lengths"]) for seen in ended] == [("acme", [16])] * 2
    assert trace.sql("SELECT role, max_seqs FROM instances ORDER BY 1").values.tolist() == [
        ["decode", 2],
        ["prefill", 64],
    ]
