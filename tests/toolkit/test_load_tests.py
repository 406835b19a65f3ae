"""The results of other people's load generators, as the client's view."""

import json
from itertools import pairwise

import pytest

import tracekit
from tests.support.other_engines import span, write
from tests.support.paper import EPOCH_NS, MS, one_stall
from tests.support.served import closed_loop, serve

BENCH = {
    "date": "20261225-042614",
    "request_rate": 2.0,
    "completed": 2,
    "total_output_tokens": 6,
    "start_times": [500.0, 500.5, 501.0],
    "queue_times": [0.0, 0.01, 0.0],
    "ttfts": [0.1, 0.2, 0.0],
    "itls": [[0.01, 0.03], [0.02, 0.02], []],
    "latencies": [0.14, 0.24, 0.0],
    "input_lens": [10, 20, 30],
    "output_lens": [3, 3, 0],
    "errors": ["", "", "secret traceback"],
    "generated_texts": ["secret", "secret", ""],
}


def aiperf(number, phase="profiling", **metrics):
    about = {"x_request_id": f"id-{number}", "benchmark_phase": phase, "was_cancelled": not metrics}
    about |= {"request_start_ns": EPOCH_NS + number * MS, "request_end_ns": EPOCH_NS + 900 * MS}
    return {"metadata": about, "metrics": {name: {"value": v, "unit": unit} for name, (v, unit) in metrics.items()}}


def guidellm(strategy):
    times = {"targeted_start": 1.79e9, "request_start": 1.79e9 + 1, "first_token_iteration": 1.79e9 + 1.25}
    times |= {"last_token_iteration": 1.79e9 + 1.75, "request_end": 1.79e9 + 2}
    request = {"request_id": "g", "response_id": "cmpl-g", "prompt_tokens": 9, "output_tokens": 11, "output": "secret"}
    requests = {
        "successful": [{**request, "info": {"timings": times}}],
        "incomplete": [{**request, "info": {"timings": {}}}],
    }
    return {"config": {"strategy": {"type_": strategy}}, "requests": requests}


def saved(path, *documents):
    path.write_text("\n".join(map(json.dumps, documents)))
    return path


def test_vllm_bench_alone_and_joined_to_its_spans_by_index(tmp_path):
    trace = tracekit.open(saved(tmp_path / "result.json", BENCH, BENCH))
    figures = trace.diagnose().metrics
    assert (figures["source"], figures["statuses"]) == ("client", {"ok": 2, "failed": 1})
    assert (list(trace.requests().ttft_ns[:2] / MS), figures["itl_ms"]["p50"]) == ([100, 210], 20)
    assert "secret" not in trace.sql("FROM spans").to_json()
    served = {"gen_ai.usage.completion_tokens": 3, "gen_ai.latency.time_to_first_token": 0.09}
    spans = [
        span("llm_request", EPOCH_NS, EPOCH_NS + 130 * MS, {**served, "gen_ai.request.id": f"cmpl-bench-ab-{n}-0"})
        for n in (0, 1)
    ]
    write(tmp_path / "server.jsonl", spans)
    joined = tracekit.open(tmp_path).diagnose()
    assert joined.metrics["itl_ms"]["p50"] == 20
    assert "as the client saw them" in joined.cannot_tell[0]
    assert list(tracekit.open(tmp_path).sql("FROM clients ORDER BY request_id").network_ttft_ns / MS) == [10, 110]


@pytest.mark.parametrize(
    ("lacking", "words"), [("ttfts", "--save-detailed"), ("start_times", "too old"), ("itls", "has no 'itls'")]
)
def test_a_result_that_lacks_single_requests_says_how_to_get_them(tmp_path, lacking, words):
    with pytest.raises(tracekit.TracekitError, match=words):
        tracekit.open(saved(tmp_path / "r.json", {key: item for key, item in BENCH.items() if key != lacking}))


def test_aiperf_reads_units_and_keeps_warm_up_apart(tmp_path):
    timed = {"time_to_first_token": (0.05, "s"), "request_latency": (80, "ms"), "inter_chunk_latency": ([10, 20], "ms")}
    records = aiperf(0, "warmup", **timed), aiperf(1, **timed, output_sequence_length=(3, "tokens")), aiperf(2)
    figures = tracekit.open(saved(tmp_path / "profile.jsonl", *records), run="aiperf").diagnose().metrics
    assert (figures["statuses"], figures["ttft_ms"]["p50"], figures["itl_ms"]["p50"]) == (
        {"ok": 1, "aborted": 1},
        50,
        15,
    )


@pytest.mark.parametrize(("run", "ttft_ms"), [("guidellm-0", 250), ("guidellm-1", 1250)])
def test_guidellms_mean_gap_is_no_itl_and_only_a_timed_request_can_be_late(tmp_path, run, ttft_ms):
    report = {"metadata": {"guidellm_version": "0.8.1"}, "benchmarks": [guidellm("concurrent"), guidellm("poisson")]}
    saved(tmp_path / "benchmarks.json", report)
    diagnosis = tracekit.open(tmp_path, run=run).diagnose()
    figures = diagnosis.metrics
    assert (figures["requests"], figures["ttft_ms"]["p50"], figures["tpot_ms"]["p50"], figures["itl_ms"]) == (
        1,
        ttft_ms,
        50,
        None,
    )
    assert "mean gap" in " ".join(diagnosis.cannot_tell)


@pytest.mark.parametrize(("queue_times", "ttfts_ms"), [([0, 0.3], [100, 500]), ([0, 0.499], [100, 200])])
def test_with_no_rate_only_a_timed_replay_counts_the_clients_queue(tmp_path, queue_times, ttfts_ms):
    result = BENCH | {"request_rate": "inf", "queue_times": [*queue_times, 0], "start_times": [500.0, 500.5, 0]}
    requests = tracekit.open(saved(tmp_path / "result.json", result)).requests()
    assert list(requests.ttft_ns.dropna() / MS) == ttfts_ms


def test_aiperfs_folder_reads_with_no_flag_and_its_warm_up_counts_nowhere(tmp_path):
    timed = {"time_to_first_token": (120, "ms"), "request_latency": (150, "ms")}
    saved(tmp_path / "profile_export.jsonl", aiperf(0, "warmup", **timed), aiperf(1, **timed))
    summary = saved(tmp_path / "profile_export_aiperf.json", {"aiperf_version": "1", "total_output_tokens": {"avg": 3}})
    assert list(tracekit.open(tmp_path).requests().request_id) == ["id-1"]
    with pytest.raises(tracekit.TracekitError, match="a summary from AIPerf"):
        tracekit.open(summary)
    server = one_stall().write(tmp_path / "server.jsonl")
    server.write_text(server.read_text().replace('"r0"', '"id-0"').replace('"r1"', '"id-1"'))
    joined = tracekit.open(tmp_path)
    assert list(joined.requests().request_id) == ["id-1"]
    assert "1 warm-up request" in joined.diagnose().checks[0].summary


def test_guidellms_older_layout(tmp_path):
    times = {"targeted_start_time": 1.79e9, "request_start": 1.79e9 + 1, "request_end": 1.79e9 + 2}
    request = {"request_id": "g", "scheduler_info": times, "prompt_tokens": 9, "output_tokens": 11}
    done = request | {"first_token_time": 1.79e9 + 1.25, "last_token_time": 1.79e9 + 1.75}
    requests = {"successful": [done], "incomplete": [request], "total": None}
    saved(tmp_path / "b.json", {"benchmarks": [{"args": {"strategy": {"type_": "constant"}}, "requests": requests}]})
    trace = tracekit.open(tmp_path)
    figures = trace.diagnose().metrics
    assert (figures["ttft_ms"]["p50"], figures["tpot_ms"]["p50"]) == (1250, 50)
    assert sorted(trace.requests().output_tokens) == [0, 11]


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (BENCH | {"itls": [[0.01], "x", []]}, r"itls\[1\] is of the wrong kind: it should be a list"),
        (BENCH | {"errors": [""]}, "errors and start_times differ in length"),
        (aiperf(0, request_latency=("soon", "ms")), r"metrics\.request_latency\.value .* should be a number"),
        (aiperf(0, request_latency=(1, "days")), r"metrics\.request_latency\.unit is 'days'"),
        ({"benchmarks": [{"requests": {"errored": [{"request_id": "g"}]}}]}, r"requests\.errored\[0\] has neither"),
        ({"benchmarks": [{"requests": 3}]}, r"benchmarks\[0\]\.requests is of the wrong kind"),
    ],
)
def test_an_error_names_the_record_and_the_field(tmp_path, document, words):
    with pytest.raises(tracekit.TracekitError, match=f"line 1: .*{words}"):
        tracekit.open(saved(tmp_path / "r.json", document))


def test_one_bad_request_of_a_report_costs_no_other(tmp_path):
    benchmark = guidellm("poisson")
    benchmark["requests"]["successful"].insert(0, {"request_id": "g", "info": {"timings": {"request_start": "noon"}}})
    diagnosis = tracekit.open(saved(tmp_path / "b.json", {"benchmarks": [benchmark]})).diagnose()
    assert diagnosis.metrics["requests"] == 1
    assert "successful[0].info.timings.request_start is of the wrong kind" in diagnosis.problems[0]


def test_a_request_that_tensorrt_llm_timed_out_is_not_ok(tmp_path):
    spans = [
        span(
            "llm_request", EPOCH_NS, EPOCH_NS + MS, {"gen_ai.request.id": n, "gen_ai.response.finish_reasons": reasons}
        )
        for n, reasons in enumerate(['["length"]', '["timeout"]'])
    ]
    write(tmp_path / "t.jsonl", spans)
    assert sorted(tracekit.open(tmp_path).requests().status) == ["failed", "ok"]


def test_the_real_aiperf_run_keeps_its_own_rate_beside_the_servers_spans(shared_data, tmp_path):
    tools = shared_data / "load-tools"
    tracekit.ingest(tools / "aiperf-0.13.0", tools / "aiperf-0.13.0.server.jsonl.gz", db=tmp_path / "both.duckdb")
    alone, joined = (
        tracekit.open(path).diagnose().metrics for path in (tools / "aiperf-0.13.0", tmp_path / "both.duckdb")
    )
    assert (alone["requests"], alone["output_tokens_per_s"]) == (30, pytest.approx(20.5, rel=0.02))
    # The server counts more tokens than AIPerf finds in their text, so it is the period that must agree.
    assert (joined["requests"], joined["period_s"]) == (31, pytest.approx(alone["period_s"], rel=0.1))
    assert tracekit.open(tools / "guidellm-2025-09.json.gz").diagnose().metrics["statuses"] == {
        "ok": 586,
        "aborted": 23,
    }


def test_the_real_result_agrees_with_its_own_summary_and_joins_every_span(shared_data, tmp_path):
    result, spans = (shared_data / "vllm" / f"bench-serve.{ending}" for ending in ("result.json", "otlp.jsonl"))
    figures, summary = tracekit.open(result).diagnose().metrics, json.loads(result.read_text())
    for name in ("ttft", "itl", "tpot"):
        assert figures[f"{name}_ms"]["p99"] == pytest.approx(summary[f"p99_{name}_ms"], abs=0.5)
    tracekit.ingest(result, spans, db=tmp_path / "both.duckdb")
    lags_ms = tracekit.open(tmp_path / "both.duckdb").sql("FROM clients").network_ttft_ns / MS
    assert len(lags_ms) == 40
    assert lags_ms.min() > 0
    assert lags_ms.max() < 50


def sglang_bench(**changes):
    """Twelve clients at a server with four slots."""
    calls = serve(closed_loop(60, 12), slots=4)
    result = {
        "tag": None,
        "backend": "sglang",
        "request_rate": float("inf"),
        "max_concurrency": 12,
        "duration": max(call.tokens[-1] for call in calls) / 1e3,
        "completed": len(calls),
        "total_input_tokens": sum(call.prompt for call in calls),
        **dict.fromkeys(("total_output_tokens", "total_output_tokens_retokenized"), sum(call.output for call in calls)),
        "input_lens": [call.prompt for call in calls],
        "output_lens": [call.output for call in calls],
        "ttfts": [(call.tokens[0] - call.sent) / 1e3 for call in calls],
        "itls": [[(later - time) / 1e3 for time, later in pairwise(call.tokens)] for call in calls],
        "generated_texts": ["secret"] * len(calls),
        "errors": [""] * len(calls),
    }
    return {key: item for key, item in (result | changes).items() if item != "absent"}


def test_sglang_bench_at_a_fixed_concurrency_has_its_sending_rebuilt(tmp_path):
    result = sglang_bench()
    trace = tracekit.open(saved(tmp_path / "result.jsonl", result))
    diagnosis = trace.diagnose()
    assert "no more than 4 streamed at once, of up to 12" in diagnosis.verdict
    assert "worked out from the tool's concurrency" in diagnosis.cannot_tell[0]
    assert sorted(trace.requests().ttft_ns / 1e9) == pytest.approx(sorted(result["ttfts"]))
    assert "secret" not in trace.sql("FROM spans").to_json()


@pytest.mark.parametrize(
    "changes",
    [
        {"request_rate": 8.0},
        pytest.param({"duration": 100}, marks=pytest.mark.thorough),
        pytest.param({"total_input_tokens": 0}, marks=pytest.mark.thorough),
    ],
)
def test_sglang_bench_with_no_way_to_know_the_sending_gives_figures_and_no_cause(tmp_path, changes):
    result = sglang_bench(**changes)
    diagnosis = tracekit.open(saved(tmp_path / "result.jsonl", result)).diagnose()
    assert [finding.cause for finding in diagnosis.findings] == ["unknown"]
    assert "no recorded time of sending" in diagnosis.problems[0]
    throughput = result["total_output_tokens"] / result["duration"]
    assert diagnosis.metrics["output_tokens_per_s"] == pytest.approx(throughput, rel=0.001)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ttfts": "absent"}, "--output-details"),
        ({"itls": [[0.1]]}, "itls and ttfts differ"),
        ({"duration": "absent"}, "has no 'duration'"),
    ],
)
def test_an_sglang_bench_result_that_cannot_be_read_says_why(tmp_path, changes, words):
    with pytest.raises(tracekit.TracekitError, match=words):
        tracekit.open(saved(tmp_path / "result.jsonl", sglang_bench(**changes)))


@pytest.mark.thorough
def test_each_line_of_sglang_bench_is_a_run(tmp_path):
    path = saved(tmp_path / "result.jsonl", sglang_bench(tag="before"), sglang_bench(tag="after"))
    with pytest.raises(tracekit.TracekitError, match=r"2 runs.*sglang-bench-after-"):
        tracekit.open(path)


@pytest.mark.thorough
def test_the_servers_timings_in_a_tools_result_reach_the_ledger(tmp_path):
    timed = BENCH | {"server_queue_times": [0.03, None, None], "server_ttfts": [0.06, None, None]}
    first = tracekit.open(saved(tmp_path / "bench.json", timed)).requests().iloc[0]
    assert (first.queue_ns, first.prefill_ns) == (30 * MS, 60 * MS)
    benchmark = guidellm("concurrent")
    benchmark["requests"]["successful"][0]["response_metrics"] = {"queue_time_ms": 30, "time_to_first_token_ms": 60}
    first = tracekit.open(saved(tmp_path / "guidellm.json", {"benchmarks": [benchmark]})).requests().iloc[0]
    assert (first.queue_ns, first.prefill_ns) == (30 * MS, 60 * MS)
