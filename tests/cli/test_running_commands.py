import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from tracekit.cli import demo

TRACEKIT = [sys.executable, "-m", "tracekit"]
TINY = ["--model", "tiny-random", "--device", "cpu"]


def write_rows(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def without_hub(tmp_path):
    return {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty-cache")}


def test_a_workload_runs_open_loop_with_its_prefixes_and_refusals(cli, tmp_path):
    rows = [
        {"timestamp": 0, "input_length": 600, "output_length": 30, "hash_ids": [1, 2]},
        {"timestamp": 1, "input_length": 700, "output_length": 2, "hash_ids": [1, 3]},
        {"timestamp": 2.5, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 3, "request_id": "chat"},
        {"timestamp": 3, "input_length": 9000, "output_length": 1},
        {"timestamp": 4, "prompt": "left out by --first"},
    ]
    out = tmp_path / "new" / "out.jsonl.gz"
    flags = ["--first", 4, "--time-scale", 2, "--num-blocks", 200, "--run-name", "mine", "--json"]
    result = cli("run", *TINY, "--workload", write_rows(tmp_path / "w.jsonl", rows), "--out", out, *flags)
    assert result.json["statuses"] == {"ok": 3, "refused": 1}
    assert "exceed the model's context" in result.err
    requests = tracekit.open(out, run="mine").requests()
    assert (requests.start_ns - requests.start_ns[0]).tolist() == [0, 2_000_000, 5_000_000, 6_000_000]
    assert requests.request_id.tolist() == ["req-0", "req-1", "chat", "req-3"]
    assert requests.cached_tokens.tolist() == [0, 512, 0, 0]
    assert requests.output_tokens.tolist() == [30, 2, 3, 0]


def test_a_saved_scenario_replays_the_same_load(cli, tmp_path):
    first, again, saved = tmp_path / "first.jsonl", tmp_path / "again.jsonl", tmp_path / "saved.jsonl"
    small = ["--num-blocks", 500]
    cli("run", *TINY, *small, "--scenario", "prefix_cache_miss", "--first", 3, "--save-workload", saved, "--out", first)
    cli("run", *TINY, *small, "--workload", saved, "--out", again)
    loads = [
        tracekit.open(path).sql(
            "SELECT start_ns - min(start_ns) OVER (), input_tokens, miss_reason FROM requests ORDER BY 1"
        )
        for path in (first, again)
    ]
    assert loads[0].equals(loads[1])
    assert loads[0].miss_reason.tolist() == ["cold", "diverged", "diverged"]


@pytest.mark.thorough
def test_the_host_stall_scenario_makes_real_collections(cli, tmp_path):
    cli("run", *TINY, "--num-blocks", 500, "--scenario", "host_stall", "--out", tmp_path / "t.jsonl")
    assert set(tracekit.open(tmp_path / "t.jsonl").sql("FROM pauses").reason) == {"gc"}


@pytest.mark.parametrize(
    ("stop", "code", "status"),
    [
        (signal.SIGTERM, 130, "aborted"),
        pytest.param(signal.SIGINT, 130, "aborted", marks=pytest.mark.thorough),
        (signal.SIGKILL, -9, "unfinished"),
    ],
)
def test_a_stopped_run_leaves_a_readable_trace(tmp_path, stop, code, status):
    workload = write_rows(tmp_path / "w.jsonl", [{"input_length": 5, "output_length": 8000}] * 2)
    out = tmp_path / "out.jsonl"
    command = [*TRACEKIT, "run", *TINY, "--max-seqs", "1", "--workload", workload, "--out", out]
    # A test run in the background inherits an ignored SIGINT.
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while process.poll() is None and not (out.exists() and out.read_bytes().count(b"\n") >= 3):
            time.sleep(0.1)
        process.send_signal(stop)
    assert process.returncode == code
    requests = tracekit.open(out).requests()
    assert requests.status.tolist() == [status] * 2
    assert requests.decode_ns[0] > 0
    assert requests.queue_ns[1] > 0


def test_the_demo_falls_back_to_a_tiny_model_and_says_so(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty-cache"))
    # Fitted to a model this small, the prompts would be thousands of tokens long.
    monkeypatch.setattr(demo, "calibrate_aloud", lambda _: Costs(step_ns=2e6, tokens_per_step=20).calibration())
    result = cli("demo")
    assert result.code == 0, result.err
    assert "random weights" in result.err
    assert "real rerun" in result.out
    assert "What to open next" in result.out
    before, after = (tracekit.open(tmp_path / "tracekit-demo" / name) for name in ("unchunked.jsonl", "chunked.jsonl"))
    assert list(before.requests().output_tokens) == list(after.requests().output_tokens)
    assert [trace.sql("FROM instances").chunked_prefill[0] for trace in (before, after)] == [False, True]


def test_the_demo_reruns_one_engine_even_if_more_replicas_are_advised():
    advised = SimpleNamespace(settings={"replicas": 3})
    finding = SimpleNamespace(cause="prefill_interference", recommendation=advised, settings=None)
    fix = demo._fix(SimpleNamespace(findings=[finding]), demo.Traffic(Costs().calibration(), seed=0))
    assert set(fix) == {"chunked_prefill", "token_budget"}


def test_the_demo_names_the_stall_and_its_fix_shrinks_the_steps(tmp_path, monkeypatch, capsys):
    """On a virtual clock, where the verdict owes nothing to this machine."""

    def record(_, settings, workload, path):
        return tracekit.open(Simulation(make_limits(**settings)).run(workload).write(path))

    monkeypatch.setattr(demo, "calibrate_aloud", lambda _: Costs().calibration())
    monkeypatch.setattr(demo, "_record", record)
    demo.tell_story(SimpleNamespace(name="a simulation"), tmp_path, report_path=None)
    story = " ".join(capsys.readouterr().out.split())
    for words in ("Verdict: prefill_interference", "long-", "Better: the worst freeze"):
        assert words in story
    largest_steps = [
        tracekit.open(tmp_path / name).sql("FROM steps").prompt_tokens.max()
        for name in ("unchunked.jsonl", "chunked.jsonl")
    ]
    assert largest_steps[0] > 2 * largest_steps[1]


def test_an_unknown_model_is_one_line(tmp_path):
    command = [*TRACEKIT, "run", "--model", "nobody/nothing", "--scenario", "chat", "--out", "t.jsonl"]
    result = subprocess.run(command, cwd=tmp_path, env=without_hub(tmp_path), capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert "nobody/nothing" in result.stderr


@pytest.mark.thorough
def test_a_slice_of_the_azure_trace_runs_on_the_real_model(shared_data, default_model, cli, tmp_path):
    workload = shared_data / "workloads" / "AzureLLMInferenceTrace_conv.csv"
    flags = ["--first", 6, "--length-scale", 0.05, "--time-scale", 0.05, "--num-blocks", 300]
    assert cli("run", "--workload", workload, *flags, "--out", tmp_path / "t.jsonl").code == 0
    diagnosis = cli("diagnose", tmp_path / "t.jsonl", "--json").json
    assert (diagnosis["metrics"]["statuses"], diagnosis["problems"]) == ({"ok": 6}, [])


@pytest.mark.thorough
def test_a_real_sweep_runs_the_traces_own_load_and_a_slow_link_holds_its_rate(cli, tmp_path):
    first, folder = tmp_path / "first.jsonl", tmp_path / "runs"
    workload = write_rows(tmp_path / "w.jsonl", [{"input_length": 200, "output_length": 3}] * 4)
    pools = ("--disaggregate", "--link-gbit-per-s", 0.1, "--num-blocks", 500)
    assert cli("run", *TINY, *pools, "--workload", workload, "--out", first).code == 0
    rates = "SELECT 8 * transfer_bytes / (end_ns - start_ns) FROM _waits WHERE state = 'kv_transfer'"
    assert list(tracekit.open(first).sql(rates).iloc[:, 0] <= 0.1) == [True] * 4
    flags = [
        "--set",
        "disaggregate=false",
        "--vary",
        "token_budget=32,64",
        "--real",
        folder,
        "--device",
        "cpu",
        "--json",
    ]
    sweep = cli("sweep", first, *flags).json
    reruns = [tracekit.open(path) for path in sorted(folder.iterdir())]
    assert sweep["predicted"] is False
    assert [run.sql("FROM steps").prompt_tokens.max() for run in reruns] == [32, 64]
    assert list(reruns[0].requests().input_tokens) == list(tracekit.open(first).requests().input_tokens)
