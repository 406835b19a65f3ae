"""Scraping real and stand-in servers, and pulling from a real Prometheus."""

import itertools
import json
import time
from urllib.parse import parse_qs, urlsplit

import pytest
import requests

import tracekit
from tests.stack.conftest import AUTHORIZED, KEY
from tests.support.fleets import Fleet, traffic
from tests.support.monitored import monitored
from tests.support.prometheus import needs_prometheus, scraping
from tests.support.servers import free_port, http_stand_in
from tests.support.waiting import wait_until
from tracekit.transport import live_metrics


@pytest.fixture
def busy():
    """Each reading is a second further into an overload of four slots."""
    (engine,) = monitored(Fleet(slots=4).run(traffic(16, 60)))
    seconds = itertools.count(5)
    with http_stand_in(
        lambda _: (200, {"content-type": "text/plain"}, engine.page(min(next(seconds), 60)).encode())
    ) as up:
        yield up


def test_our_own_server_s_metrics_are_read_with_its_settings(server, cli, tmp_path, monkeypatch):
    out = tmp_path / "metrics.prom"
    assert "denied access" in cli("scrape", server.url, "--out", out).err
    assert not out.exists()
    monkeypatch.setenv("TRACEKIT_PULL_TOKEN", KEY)
    assert cli("scrape", f"{server.url}/metrics", "--out", out, "--for-s", 0, "--json").json["samples"]
    body = {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True}
    assert requests.post(f"{server.url}/v1/completions", json=body, headers=AUTHORIZED).ok
    assert cli("scrape", server.url, "--out", out, "--for-s", 0.2, "--every-s", 0.1).code == 0
    trace = tracekit.open(out)
    query = "SELECT sum(requests), sum(output_tokens), max(max_seqs), max(kv_tokens / block_size) FROM series"
    assert trace.sql(query).values.tolist() == [[1, 5, 8, 1024]]
    assert trace.diagnose().metrics["ranges"]["ttft_ms"]
    assert KEY not in out.read_text()


def test_a_load_test_can_bring_the_server_s_metrics_with_it(server, cli, tmp_path):
    (workload := tmp_path / "load.jsonl").write_text('{"timestamp": 0, "input_length": 9, "output_length": 4}\n' * 2)
    flags = ("--url", f"{server.url}/v1", "--api-key", KEY, "--workload", workload, "--out", tmp_path / "client.jsonl")
    assert tracekit.open(cli("load", *flags, "--scrape", "--json").json["metrics"]).diagnose().metrics["requests"] == 2
    checks = {check.name: check for check in tracekit.open(tmp_path / "client.jsonl").diagnose().checks}
    assert "Preemptions: 0" in checks["KV pressure"].summary


def test_a_url_is_scraped_for_a_while_and_diagnosed(busy, cli, monkeypatch):
    monkeypatch.setattr(live_metrics, "SCRAPE_S", 0.5)
    monkeypatch.setattr(live_metrics, "_EVERY_S", 0.05)
    (finding,) = cli("diagnose", f"{busy.url}/metrics", "--json").json["findings"]
    assert (finding["cause"], finding["instances"]) == ("queueing", [busy.url.removeprefix("http://")])


def test_a_wrong_address_fails_at_once_and_says_what_to_do(cli, tmp_path, stall_file):
    assert "cannot reach" in cli("diagnose", f"http://127.0.0.1:{free_port()}").err
    with http_stand_in(lambda _: (200, {}, b"go_goroutines 7\n")) as backend:
        assert f"tracekit pull {backend.url}" in cli("diagnose", backend.url).err
        assert "left as it is" in cli("scrape", backend.url, "--out", stall_file).err
    with http_stand_in(lambda _: (501, {}, b"")) as bare:
        assert "--metrics" in cli("diagnose", bare.url).err


@needs_prometheus
def test_a_window_from_prometheus_has_the_samples_as_they_were_scraped(busy, cli, tmp_path):
    out = tmp_path / "pulled.prom.gz"
    with scraping(busy.url, tmp_path, "vllm") as prometheus:
        wait_until(lambda: len(busy.requests) > 8)
        assert cli("pull", prometheus.url, "--since", "20m", "--service", "vllm", "--out", out, "--json").json[
            "samples"
        ]
        other = cli("pull", prometheus.url, "--since", "5m", "--resource", 'k8s.pod.name=a"}|.*', "--out", out)
        assert "no metric of an LLM engine" in other.err
    trace = tracekit.open(out)
    (finding,) = trace.diagnose().findings
    assert (finding.cause, finding.instances) == ("queueing", [busy.url.removeprefix("http://")])
    assert set(trace.sql("SELECT running FROM series").running) == {4}


def test_a_query_that_is_too_large_is_halved_and_warnings_are_passed_on(cli, tmp_path):
    now_s = int(time.time())

    def answer(request):
        asked = {name: values[0] for name, values in parse_qs(urlsplit(request.path).query).items()}
        length_s, until_s = int(asked["query"].rpartition("[")[2].removesuffix("ms]")) / 1000, float(asked["time"])
        if length_s > 200:
            return 422, {}, b'{"error": "query processing would load too many samples into memory"}'
        values = [[at_s, str(at_s)] for at_s in range(now_s - 600, now_s + 1, 10) if 0 <= until_s - at_s <= length_s]
        result = [{"metric": {"__name__": "vllm:generation_tokens_total", "instance": "a"}, "values": values}]
        return 200, {}, json.dumps({"data": {"result": result}, "warnings": ["a store is down"]}).encode()

    with http_stand_in(answer) as server:
        window = ("--since", now_s - 600, "--until", now_s)
        pulled = cli("pull", server.url, "--backend", "prometheus", *window, "--out", tmp_path / "m.prom", "--json")
    assert (pulled.json["samples"], pulled.json["is_whole"], "a store is down" in pulled.err) == (60, False, True)
    assert tracekit.open(tmp_path / "m.prom").diagnose().metrics["output_tokens_per_s"] == 1
