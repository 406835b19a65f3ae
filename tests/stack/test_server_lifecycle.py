import asyncio
import json
import random
import socket
from collections import Counter
from types import SimpleNamespace

import aiohttp
import psutil
import pytest
import requests

import tracekit
from tests.stack.conftest import metrics_of
from tests.support.servers import collecting, free_port, serving
from tests.support.waiting import is_running, wait_until


async def _one_client(session, url, number):
    rng = random.Random(number)
    if rng.random() < 0.1:
        body = rng.choice([b"{", b'{"prompt": 5}', b"\xff\xfe", b'{"prompt": "a", "n": 3}'])
        async with session.post(url, data=body) as response:
            assert response.status == 400
    leaves_after = rng.choice([0, 1, 10, None, None])
    max_tokens = 30 if leaves_after is None else 6000  # So that none has finished when it leaves.
    body = {"prompt": rng.choices(range(256), k=rng.randint(1, 40)), "max_tokens": max_tokens, "stream": True}
    async with session.post(url, json=body, headers={"x-request-id": f"r{number}"}) as response:
        assert response.status == 200
        if leaves_after is None:
            assert (await response.read()).count(b"data: ") == 31
            return "stayed"
        for _ in range(2 * leaves_after):
            await response.content.readline()
        response.close()
        return "left"


async def _crowd(server):
    """The engine is stopped until hundreds have connected, so that they meet in it however fast it is."""
    frontend = psutil.Process(server.process.pid)
    (engine,) = frontend.children()
    engine.suspend()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        fates = asyncio.gather(*(_one_client(session, f"{server.url}/v1/completions", n) for n in range(500)))
        try:
            await asyncio.to_thread(wait_until, lambda: fates.done() or len(frontend.net_connections("tcp")) > 300)
        finally:
            engine.resume()
        return await fates


@pytest.mark.thorough
def test_500_unruly_streams_leak_nothing_and_a_backend_that_was_down_gets_every_span(tmp_path):
    port, out = free_port(), tmp_path / "server.jsonl"
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    with serving(tmp_path, "--out", out, "--max-seqs", 256, "--num-blocks", 400, **variables) as server:
        fates = asyncio.run(_crowd(server))
        wait_until(lambda: not any(metrics_of(server.url)[f"tracekit_requests_{n}"] for n in ("running", "waiting")))
        figures = metrics_of(server.url)
        wait_until(lambda: "kept for later" in server.log.read_text())
        with collecting(tmp_path, ports=(port, 0)) as collector:
            assert server.stop() == 0
    assert figures["tracekit_kv_blocks_used"] == 0
    assert figures["tracekit_preemptions_total"] > 0
    assert "Traceback" not in server.log.read_text()

    trace = tracekit.open(out)
    statuses = trace.requests().set_index("request_id").status
    assert sorted(statuses.index) == sorted(f"r{number}" for number in range(500))
    assert {statuses[f"r{number}"] for number, fate in enumerate(fates) if fate == "stayed"} == {"ok"}
    assert Counter(statuses).keys() == {"ok", "aborted"}
    assert trace.diagnose().problems == []
    assert len(trace.sql("FROM preemptions")) == figures["tracekit_preemptions_total"]
    stores = [tracekit.ingest(source, db=tmp_path / f"{n}.duckdb") for n, source in enumerate((out, collector.folder))]
    assert stores[0] == stores[1]


def _open_stream(server, request_id, max_tokens):
    body = {"prompt": "hi", "max_tokens": max_tokens, "stream": True}
    response = requests.post(
        f"{server.url}/v1/completions", json=body, headers={"x-request-id": request_id}, stream=True
    )
    lines = filter(None, response.iter_lines())
    next(lines)
    return lines


def test_sigterm_lets_open_streams_finish_and_a_second_ends_the_rest_in_good_order(tmp_path):
    with serving(tmp_path, "--out", tmp_path / "t.jsonl", "--drain-s", 600) as server:
        long, short = _open_stream(server, "long", 8000), _open_stream(server, "short", 200)
        server.process.terminate()
        assert len(list(short)) == 200
        wait_until(lambda: "signal again" in server.log.read_text())
        assert server.stop() == 0
        assert json.loads(list(long)[-1].removeprefix(b"data: "))["error"]["code"] == "shutting_down"
    assert "Traceback" not in server.log.read_text()
    assert list(tracekit.open(tmp_path / "t.jsonl").requests().status) == ["aborted", "ok"]


@pytest.mark.thorough
def test_if_the_engine_dies_its_streams_get_an_error_and_the_server_exits(tmp_path):
    with serving(tmp_path) as server:
        lines = _open_stream(server, "open", 8000)
        (engine,) = psutil.Process(server.process.pid).children()
        engine.kill()
        assert json.loads(list(lines)[-1].removeprefix(b"data: "))["error"]["code"] == "engine_failed"
        assert server.process.wait(60) == 2
    assert "error: the engine's process ended with status -9" in server.log.read_text()


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """A server is killed, and its successor is stopped with a stream open and no time to drain."""
    folder = tmp_path_factory.mktemp("restarted")
    out, pod = folder / "spans" / "server.jsonl", {"OTEL_RESOURCE_ATTRIBUTES": "service.instance.id=pod-0"}
    with serving(folder, "--out", out, **pod) as server:
        stream = _open_stream(server, "cut short", 8000)
        wait_until(lambda: b"engine_step" in out.read_bytes())
        everyone = psutil.Process(server.process.pid).children(recursive=True)
        for process in (*everyone, server.process):
            process.kill()
        del stream  # Only now, or the server would have seen its client leave.
    wait_until(lambda: not any(is_running(process.pid) for process in everyone))
    before = out.read_bytes()
    with serving(folder, "--out", out, "--drain-s", 0, **pod) as server:
        assert len(list(_open_stream(server, "whole", 5))) == 5
        lines = _open_stream(server, "open", 8000)
        assert server.stop() == 0
        return SimpleNamespace(out=out, before=before, log=server.log.read_text(), last_line=list(lines)[-1])


@pytest.mark.thorough
def test_a_stream_that_outlasts_the_drain_gets_an_error(restarted):
    assert b"shutting_down" in restarted.last_line


@pytest.mark.thorough
def test_a_restart_after_a_kill_keeps_the_old_recording_and_both_read_as_one_service(restarted):
    (aside,) = restarted.out.parent.glob("server.previous-*.jsonl")
    assert aside.read_bytes() == restarted.before
    assert str(aside) in restarted.log
    assert list(tracekit.open(restarted.out).requests().request_id) == ["whole", "open"]
    lives = tracekit.open(restarted.out.parent).requests()[["instance", "status"]]
    assert lives.values.tolist() == [["pod-0", "unfinished"], ["pod-0#2", "ok"], ["pod-0#2", "aborted"]]


def test_a_busy_port_is_named_before_any_model_is_loaded(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", "--model", "no/such-model", "--port", taken.getsockname()[1])
    assert result.code == 2
    assert "Address already in use" in result.err
