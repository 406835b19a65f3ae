"""The plug-in inside a real vLLM. `make test-vllm` installs one and runs these."""

import json
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

import tracekit
from benchmarks.real_vllm import PLUGIN, VARIABLES, serving_vllm
from tests.conftest import ROOT
from tests.support.servers import collecting
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="needs vLLM: make test-vllm"),
    pytest.mark.timeout(1800),
]

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time, " * 20, "Once upon a time, " * 21]
SMALL_POOL = ("--num-gpu-blocks-override", "17", "--max-model-len", "256")


def complete(url, prompt, max_tokens=16, **more):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, **more}
    return requests.post(f"{url}/v1/completions", json=body, timeout=300).json()


def greedy_texts(url):
    return [complete(url, prompt)["choices"][0]["text"] for prompt in PROMPTS]


def counter(url, name):
    return float(re.search(rf"^vllm:{name}_total\S* (\S+)", requests.get(f"{url}/metrics").text, re.MULTILINE)[1])


def assert_sums(requests):
    assert list(requests.loc[:, "frontend_ns":].sum(axis=1)) == list(requests.e2e_ns)


@pytest.fixture(scope="module")
def stock_texts(tmp_path_factory):
    with serving_vllm(tmp_path_factory.mktemp("stock")) as url:
        return greedy_texts(url)


def test_installing_changes_nothing_that_vllm_has():
    pip = [os.environ["VLLM_PYTHON"], "-m", "pip"]
    report = subprocess.check_output([*pip, "install", "--quiet", "--dry-run", "--report", "-", ROOT])
    added, present = (
        {re.sub("[-_.]+", "-", package["name"].lower()) for package in packages}
        for packages in (
            [item["metadata"] for item in json.loads(report)["install"]],
            json.loads(subprocess.check_output([*pip, "list", "--format", "json"])),
        )
    )
    assert "tracekit-llm" in added
    assert added & present <= {"tracekit-llm"}


def test_each_mode_of_the_real_scheduler_is_recorded_as_it_counts(tmp_path):
    """`VLLM_SOURCE` may name a folder that holds another version's package, such as an unpacked wheel."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("VLLM_SOURCE")])])
    command = [os.environ["VLLM_PYTHON"], ROOT / "tests" / "support" / "drive_vllm_scheduler.py", tmp_path]
    subprocess.run(command, env=os.environ | VARIABLES | {"PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu"}, check=True)
    assert_modes_agree(tmp_path)


def assert_modes_agree(folder):
    reasons = {
        "speculation": "kv_blocks",
        "asynchronous": "kv_blocks",
        "adapters": "adapters",
        "connector": "remote_kv",
    }
    for mode in (*reasons, "pipeline"):
        trace = tracekit.open(folder / mode)
        counted = trace.sql("""
            SELECT
                sum(cached_tokens) AS cached_tokens, coalesce(sum(remote_tokens), 0) AS remote_tokens,
                (SELECT count(*) FROM tokens) AS output_tokens, (SELECT count(*) FROM preemptions) AS preemptions
            FROM requests
        """)
        assert counted.iloc[0].to_dict() == json.loads((folder / f"{mode}.truth").read_text())
        assert set(trace.sql("FROM queue_reasons").reason) - {"host", "running_step", "token_budget"} <= {
            reasons.get(mode)
        }
        assert mode not in reasons or reasons[mode] in set(trace.sql("FROM steps").wait_reason)
        assert list(trace.sql("FROM cost_models").pipeline_stages) == [1 + (mode == "pipeline")]
        assert set(trace.sql("FROM labels WHERE attribute = 'user.id'").value) == {"acme"}
        assert trace.requests().unexplained_ns.sum() == 0
        assert_sums(trace.requests())


def test_speculation_a_grammar_and_labels(tmp_path):
    drafting = json.dumps({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3})
    fields = {f"f{n}": {"type": "string", "pattern": f"^[a-z]{{2,{n + 3}}}[0-9]+$"} for n in range(12)}
    with serving_vllm(tmp_path, *PLUGIN, "--speculative-config", drafting, TRACEKIT_DETAIL="changes") as url:
        complete(url, PROMPTS[2], 40, vllm_xargs={"user": "acme"}, session_id="chat-1")
        complete(url, "JSON:", ignore_eos=False, structured_outputs={"json": {"type": "object", "properties": fields}})
        time.sleep(2)
        drafts = counter(url, "spec_decode_num_draft_tokens")
    trace = tracekit.open(tmp_path / "spans")
    assert trace.sql("SELECT sum(decode_tokens - decode_seqs) FROM steps").iloc[0, 0] == drafts > 0
    assert "grammar" in set(trace.sql("FROM queue_reasons").reason)
    assert {"acme", "chat-1"} <= set(trace.sql("FROM labels").value)


def test_interference_cache_hits_and_token_times(stock_texts, cli, tmp_path):
    with collecting(tmp_path) as collector:
        own_spans = ("--otlp-traces-endpoint", collector.endpoints["grpc"].replace("http://", "grpc://"))
        with serving_vllm(
            tmp_path, *PLUGIN, *own_spans, "--max-num-batched-tokens", "8192", TRACEKIT_RUN_NAME="full"
        ) as url:
            assert greedy_texts(url) == stock_texts
            assert complete(url, "1, 2, 3,", 50, stop=" 6")["choices"][0]["finish_reason"] == "stop"
            out = tmp_path / "spans" / "client.jsonl"
            assert cli("load", "--url", url, "--scenario", "prefill_interference", "--out", out).code == 0
            cached_tokens = counter(url, "prefix_cache_hits")
            time.sleep(2)
    whole = tracekit.open(tmp_path / "spans")
    assert_sums(whole.requests())
    assert whole.diagnose().problems == []
    assert whole.requests().cached_tokens.sum() == cached_tokens > 0
    assert set(whole.requests().status) == {"ok"}

    since_s = whole.sql(
        "SELECT (min(start_ns) FILTER (request_id = 'cmpl-chat-0') - min(start_ns)) / 1e9 FROM requests"
    )
    trace, flat = (
        one.select(since_s=since_s.iloc[0, 0] - 0.01) for one in (whole, tracekit.open(collector.folder, run="vllm"))
    )
    finding, inferred = trace.diagnose().findings[0], flat.diagnose().findings[0]
    assert (finding.cause, inferred.cause) == ("prefill_interference",) * 2
    assert (finding.culprits[0][:10], f"{finding.culprits[0]}-0") == ("cmpl-long-", inferred.culprits[0])
    assert "--max-num-batched-tokens" in finding.advice
    assert inferred.cost_ns == pytest.approx(finding.cost_ns, rel=0.25)

    lags_ms = trace.sql("""
        SELECT (span.start_ns + _ints(attributes, 'tracekit.client.token_offsets_ns')[token_no] - time_ns) / 1e6 AS ms
        FROM tokens JOIN clients USING (request_no) JOIN store.spans AS span USING (span_id)
    """).ms.dropna()
    step_ms = trace.sql("FROM instances").typical_step_ns[0] / 1e6
    assert len(lags_ms) > 400
    assert lags_ms.min() > -1
    assert lags_ms.median() < step_ms / 2


@pytest.mark.parametrize("is_async", [False, True], ids=["synchronous", "asynchronous"])
def test_kv_pressure_and_preemptions(is_async, stock_texts, tmp_path):
    path = os.pathsep.join(map(str, [ROOT, *[ROOT / "tests" / "support" / "async_vllm"] * is_async]))
    with serving_vllm(tmp_path, *PLUGIN, *SMALL_POOL, PYTHONPATH=path) as url, ThreadPoolExecutor(8) as pool:
        assert greedy_texts(url) == stock_texts
        list(pool.map(lambda n: complete(url, list(range(100 * n, 100 * n + 40)), 100), range(1, 9)))
        body = {"prompt": "Count:", "max_tokens": 200, "ignore_eos": True, "stream": True}
        with requests.post(f"{url}/v1/completions", json=body, stream=True) as abandoned:
            next(abandoned.iter_lines())
        wait_until(lambda: "aborted" in set(tracekit.open(tmp_path / "spans").requests().status), 60)
        preemptions = counter(url, "num_preemptions")
    trace = tracekit.open(tmp_path / "spans")
    diagnosis = trace.diagnose()
    assert len(trace.sql("FROM preemptions")) == preemptions
    assert preemptions > 0
    assert diagnosis.findings[0].cause == "kv_pressure"
    assert diagnosis.problems == []
    assert_sums(trace.requests())
    assert "--gpu-memory-utilization" in diagnosis.findings[0].advice
    overlaps = (
        "SELECT start_ns < lag(end_ns) OVER (ORDER BY start_ns) AS is_early FROM spans WHERE name = 'engine_step'"
    )
    assert trace.sql(f"SELECT bool_or(is_early) FROM ({overlaps})").iloc[0, 0] == is_async
    assert "tracing is off" not in (tmp_path / "vllm.log").read_text()
