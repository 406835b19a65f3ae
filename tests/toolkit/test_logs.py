"""Reading engines' logs, however they were saved."""

import json
import os
import re
from datetime import UTC, datetime

import pytest

import tracekit
from tests.support.monitored import write_pages

START_S = 1_790_000_000


def moment(at_s):
    return datetime.fromtimestamp(START_S + at_s)


def iso(at_s):
    return datetime.fromtimestamp(START_S + at_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.000000000Z")


def vllm_lines(slots=8, since_s=0):
    statistics = (
        f"Engine 000: Avg prompt throughput: 100.0 tokens/s, Avg generation throughput: 50.0 tokens/s, "
        f"Running: {slots} reqs, Waiting: 20 reqs, GPU KV cache usage: 6.9%, Prefix cache hit rate: 50.0%"
    )
    texts = [f"non-default args: {{'max_num_seqs': {slots}}}", *[statistics] * 4]
    times_s = range(since_s, since_s + 50, 10)
    return [
        (s, f"\x1b[0;36m(APIServer pid=7)\x1b[0m INFO {moment(s):%m-%d %H:%M:%S} [x.py:1] {text}")
        for s, text in zip(times_s, texts, strict=True)
    ]


def write_log(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    os.utime(path, (START_S + 3600,) * 2)
    return path


WRAPPERS = {
    "bare": (lambda _, text: text, "server"),
    "kubectl": (lambda s, text: f"[pod/llm-0/vllm] {iso(s)} {text}", "llm-0"),
    "containerd": (lambda s, text: f"{iso(s)} stdout F {text}", "server"),
    "docker": (lambda s, text: json.dumps({"log": f"{text}\n", "stream": "stdout", "time": iso(s)}), "server"),
    "compose": (lambda s, text: f"vllm-1  | {iso(s)} {text}", "vllm-1"),
    "journald": (lambda s, text: f"{moment(s):%b %d %H:%M:%S} gpu3 vllm[77]: {text}", "gpu3"),
    "journald iso": (lambda s, text: f"{iso(s)[:19]}+0000 gpu3 vllm[77]: {text}", "gpu3"),
    "journald json": (
        lambda s, text: json.dumps(
            {"MESSAGE": list(text.encode()), "__REALTIME_TIMESTAMP": f"{START_S + s}000000", "_HOSTNAME": "gpu3"}
        ),
        "gpu3",
    ),
}


@pytest.mark.parametrize(("wrap", "instance"), WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_changes_only_the_name(tmp_path, wrap, instance):
    lines = [wrap(s, line) for s, text in vllm_lines() for line in (text, 'INFO: "POST /v1/completions" 200 OK')]
    diagnosis = tracekit.open(write_log(tmp_path / "server.log", lines)).diagnose()
    (finding,) = diagnosis.findings
    assert (finding.cause, finding.cost_ns, finding.instances) == ("queueing", 800 * 10**9, [instance])
    assert (finding.start_ns, finding.end_ns) == (START_S * 10**9, (START_S + 40) * 10**9)
    assert "--max-num-seqs is 8" in finding.summary
    assert (diagnosis.metrics["output_tokens_per_s"], diagnosis.metrics["ttft_ms"]) == (50, None)


def test_settings_hold_until_the_next_start_and_rotated_files_are_one_log(tmp_path):
    old = write_log(tmp_path / "server.log.1", [text for _, text in vllm_lines(8)])
    write_log(tmp_path / "server.log", [text for _, text in vllm_lines(16, since_s=600)])
    os.utime(old, (START_S + 60,) * 2)
    trace = tracekit.open(tmp_path)
    assert trace.sql("SELECT max_seqs, sum(output_tokens) FROM series GROUP BY 1 ORDER BY 1").values.tolist() == [
        [8, 2000],
        [16, 2000],
    ]
    assert "is 16" in trace.select(since="2m").diagnose().findings[0].summary
    assert len(trace.incidents()) == 2


def test_a_log_lends_its_settings_to_the_pages_beside_it(tmp_path):
    write_log(tmp_path / "server.log", [text for _, text in vllm_lines(8)])
    page = "vllm:num_requests_running 8\nvllm:num_requests_waiting 30\nvllm:kv_cache_usage_perc 0.1\n"
    write_pages(tmp_path / "metrics", {"1": page})
    diagnosis = tracekit.open(tmp_path).diagnose()
    assert (diagnosis.metrics["source"], "--max-num-seqs is 8" in diagnosis.verdict) == ("metrics", True)


def sglang_log(path, usage, running, *more):
    def line(at_s, text):
        return f"[{moment(at_s):%Y-%m-%d %H:%M:%S} TP0] {text}"

    queue = f"token usage: {usage}, #queue-req: 30"
    decode = f"Decode batch, #running-req: {running}, #token: 9, gen throughput (token/s): 400.0, {queue}"
    prefill = f"Prefill batch, #new-seq: 2, #new-token: 300, #cached-token: 100, #running-req: {running - 2}, {queue}"
    lines = [
        line(0, "server_args=ServerArgs(max_running_requests=None, disable_radix_cache=False)"),
        line(1, "max_total_num_tokens=90000, chunked_prefill_size=2048, max_running_requests=48, context_len=4096"),
        *(line(at_s, text) for at_s in range(10, 51) for text in (prefill, decode, *more)),
    ]
    return tracekit.open(write_log(path, lines))


def test_sglang_s_log_tells_slots_from_kv(tmp_path):
    trace = sglang_log(tmp_path / "slots.log", 0.3, 48)
    assert "--max-running-requests is 48" in trace.diagnose().verdict
    totals = trace.sql("SELECT sum(requests), sum(input_tokens), sum(cached_tokens), sum(output_tokens) FROM series")
    assert totals.values.tolist() == [[82, 41 * 400, 41 * 100, 40 * 400]]
    retraction = "KV cache pool is full. Retract requests. #retracted_reqs: 1, #new_tokens_gained: 80"
    (finding,) = sglang_log(tmp_path / "kv.log", 0.98, 20, retraction).diagnose().findings
    assert (finding.cause, "--mem-fraction-static" in finding.advice) == ("kv_pressure", True)
    assert "41 preemptions" in finding.evidence[0].text


def llama_log(path, arrivals, *, slots=2, has_uptime=True, accepted=0):
    """Steps take 50 ms and requests 41 of them. `arrivals` has each one's step. Returns the true total wait too."""
    lines, ids, waiting, running, waited = (
        [f"srv load_model: initializing slots, n_slots = {slots}"],
        iter(range(10**6)),
        [],
        {},
        0,
    )
    for step in range(max(arrivals) + 41 * len(arrivals)):
        ms = 50 * step
        stamp = f"{ms // 60_000}.{ms // 1000 % 60:02}.{ms % 1000:03}.000 I " * has_uptime
        waiting += [(next(ids), step) for _ in range(arrivals.count(step))]
        for task in [task for task, since in running.items() if step - since == 41]:
            lines += [
                f"{stamp}slot print_timing: id  0 | task {task} | ",
                "prompt eval time =      50.00 ms /    10 tokens (    5.00 ms per token,   200.00 tokens per second)",
                f"       eval time =    2000.00 ms /    {41 + accepted} tokens (   48.78 ms per token)",
                *[f"draft acceptance rate = 0.50000 (   {accepted} accepted /    {2 * accepted} generated)"]
                * bool(accepted),
                f"{stamp}slot      release: id  0 | task {task} | stop processing: n_tokens = 50, truncated = 0",
            ]
            del running[task]
        while waiting and len(running) < slots:
            task, since = waiting.pop(0)
            running[task], waited = step, waited + step - since
            lines.append(f"{stamp}slot launch_slot_: id  0 | task {task} | processing task, is_child = 0")
        if running:
            next(ids)
    return tracekit.open(write_log(path, lines)), waited * 0.05


@pytest.mark.parametrize("has_uptime", [True, False])
def test_llama_cpp_s_task_ids_give_a_least_wait(tmp_path, has_uptime):
    trace, true_s = llama_log(tmp_path / "few.log", list(range(0, 400, 10)), has_uptime=has_uptime)
    diagnosis = trace.diagnose()
    (finding,) = diagnosis.findings
    assert "--parallel is 2" in finding.summary
    assert 0.6 * true_s <= finding.cost_ns / 1e9 <= 1.05 * true_s
    assert {evidence.basis for evidence in finding.evidence} == {"estimated"}
    assert diagnosis.metrics["ranges"]["ttft_ms"]["p50"][1] is None
    assert diagnosis.metrics["tpot_ms"]["p50"] == pytest.approx(50)


@pytest.mark.parametrize("accepted", [0, 60])
def test_one_client_that_keeps_one_slot_busy_does_not_wait(tmp_path, accepted):
    trace, true_s = llama_log(tmp_path / "one.log", list(range(0, 41 * 30, 41)), slots=1, accepted=accepted)
    assert (true_s, trace.diagnose().findings) == (0, [])


def test_a_log_without_statistics_says_what_is_missing(tmp_path, cli):
    assert "no statistics" in cli("diagnose", write_log(tmp_path / "idle.log", [vllm_lines()[0][1]])).err
    assert "no line of statistics from vLLM" in cli("diagnose", write_log(tmp_path / "nginx.log", ["GET / 200"])).err


def test_pods_in_one_stream_are_told_apart_and_lines_saved_twice_count_once(tmp_path):
    busy, other = ([text for _, text in vllm_lines(slots)] for slots in (8, 16))
    assert len(tracekit.open(write_log(tmp_path / "pods.log", busy + other)).diagnose().instances) == 2
    (finding,) = tracekit.open(write_log(tmp_path / "twice.log", busy + busy[2:])).diagnose().findings
    assert (finding.instances, finding.cost_ns) == (["twice"], 800 * 10**9)
    mixed = sorted(line for since_s in (0, 2, 4) for line in vllm_lines(since_s=since_s))
    assert (
        "mix several servers"
        in tracekit.open(write_log(tmp_path / "f.log", [t for _, t in mixed])).diagnose().problems[0]
    )


@pytest.mark.parametrize(
    "layout", ["%Y-%m-%d %H:%M:%S,000 INFO {}", '{{"asctime": "%Y-%m-%dT%H:%M:%S", "message": "{}"}}']
)
def test_a_log_may_have_times_in_a_layout_of_its_own(tmp_path, layout):
    lines = [moment(s).strftime(layout).format(text.partition("] ")[2]) for s, text in vllm_lines()]
    (finding,) = tracekit.open(write_log(tmp_path / "server.log", lines)).diagnose().findings
    assert (finding.start_ns, finding.cost_ns) == (START_S * 10**9, 800 * 10**9)


def test_one_free_slot_in_three_is_still_a_limit_and_one_that_was_raised_is_not_advised(tmp_path):
    lines = [text.replace("Running: 3", "Running: 2") for _, text in vllm_lines(3)]
    assert "--max-num-seqs is 3" in tracekit.open(write_log(tmp_path / "a.log", lines)).diagnose().verdict
    lines += [text.replace("Waiting: 20", "Waiting: 0") for _, text in vllm_lines(64, since_s=300)]
    assert (
        "since been raised to 64" in tracekit.open(write_log(tmp_path / "b.log", lines)).diagnose().findings[0].advice
    )


def test_older_llama_cpp_prints_a_request_s_timings_after_it_has_left(tmp_path):
    trace, _ = llama_log(path := tmp_path / "new.log", list(range(0, 400, 10)), has_uptime=False)
    old = re.sub(r"(slot print_timing.*\n.*\n.*\n)(.*\n)", r"\2\1", path.read_text())
    assert old != path.read_text()
    assert tracekit.open(write_log(tmp_path / "old.log", [old])).diagnose().metrics == trace.diagnose().metrics
