"""Other engines' own spans: made from simulated runs whose truth is known, and recorded from a real vLLM."""

import json
import random
import re
from functools import cache

import pytest

import tracekit
from benchmarks.simulation import Simulation, make_limits
from tests.support import other_engines
from tests.support.other_engines import span, thread, write
from tests.support.paper import EPOCH_NS, MS
from tests.support.thorough import only_some
from tests.support.walks import open_every_view
from tests.toolkit.conftest import MACHINES, check_named, exported_slices
from tracekit.experiments.scenarios import SCENARIOS
from tracekit.experiments.traffic import Traffic

ENGINES = {
    "vllm-v1": ("fast", "decode_first", "--max-num-batched-tokens", "--max-num-seqs"),
    "vllm-v0": ("slow", "prefill_first", "--max-num-batched-tokens", "--max-num-seqs"),
    "trtllm": ("slow", "decode_first", "--max_num_tokens", "--max_batch_size"),
    "sglang-1": ("slow", "prefill_first", "--chunked-prefill-size", "--max-running-requests"),
    "sglang-3": ("fast", "prefill_first", "--chunked-prefill-size", "--max-running-requests"),
}


@cache
def simulated(engine, scenario):
    machine, policy, *_ = ENGINES[engine]
    plan = SCENARIOS[scenario](Traffic(MACHINES[machine].calibration(), seed=1))
    return Simulation(make_limits(**plan.settings, policy=policy), MACHINES[machine]).run(plan.workload)


def spans_of(engine, simulation):
    if engine.startswith("sglang"):
        return list(other_engines.sglang(simulation, level=int(engine[-1])))
    return list(other_engines.flat(simulation, engine))


@pytest.fixture
def traced(tmp_path):
    return lambda engine, scenario: write(tmp_path / "t.jsonl", spans_of(engine, simulated(engine, scenario)))


def assert_sums(trace):
    phases = (requests := trace.requests()).loc[:, "frontend_ns":].fillna(0)
    assert list(phases.sum(axis=1)) == list(requests.e2e_ns)
    assert phases.min(axis=None) >= 0


@pytest.mark.parametrize("engine", only_some(ENGINES))
def test_a_healthy_run_has_no_finding(engine, traced):
    diagnosis = tracekit.open(traced(engine, "chat")).diagnose()
    assert (diagnosis.findings, diagnosis.problems) == ([], [])


@pytest.mark.parametrize("engine", ENGINES)
def test_interference_is_inferred_with_its_culprit_and_near_its_true_size(engine, tmp_path):
    simulation = simulated(engine, "prefill_interference")
    trace = tracekit.open(write(tmp_path / "t.jsonl", spans_of(engine, simulation)))
    truth = tracekit.open(simulation.write(tmp_path / "truth.jsonl"))
    (finding,) = trace.diagnose().findings
    assert (finding.cause, finding.culprits[0]) == ("prefill_interference", truth.blame().request_id[0])
    assert ENGINES[engine][2] in finding.advice
    seen, true = trace.requests(), truth.requests()
    assert list(seen.ttft_ns) == pytest.approx(list(true.ttft_ns), abs=2)
    assert seen.interference_ns.sum() == pytest.approx(true.interference_ns.sum(), rel=0.15)
    assert seen.queue_ns.sum() == pytest.approx(true.queue_ns.sum(), rel=0.15)
    assert_sums(trace)


@pytest.mark.parametrize("engine", only_some(ENGINES))
def test_a_queue_for_slots(engine, traced):
    trace = tracekit.open(traced(engine, "queueing"))
    finding = trace.diagnose().findings[0]
    assert finding.cause == "queueing"
    assert finding.advice.startswith(f"Use {ENGINES[engine][3]} ")
    assert finding.settings["max_seqs"] > 4
    untested = trace.diagnose(test_advice=False).findings[0]
    assert f"If {ENGINES[engine][3]} is 4" in untested.advice


@pytest.mark.usefixtures("open_once")
def test_flat_spans_leave_unknown_what_they_cannot_see(traced, cli):
    path = traced("vllm-v1", "kv_pressure")
    diagnosis = tracekit.open(path).diagnose(slo_itl_ms=10_000)
    assert check_named(diagnosis, "KV pressure").outcome == "cannot_tell"
    assert (diagnosis.metrics["itl_ms"], diagnosis.targets["met"], diagnosis.targets["undecided"]) == (None, 0, 10)
    assert diagnosis.targets["attainment"] is None
    assert "Within target: unknown" in cli("diagnose", path, "--slo-itl-ms", 9999).out
    assert "--scheduler-cls" in diagnosis.cannot_tell[0]
    row = cli("requests", path, "--json").json[0]
    assert (row["phases_ns"]["preempted"], row["cached_tokens"], row["worst_gap_ns"]) == (None, None, None)
    assert "decode" in row["estimated_phases"]
    assert "preempted" in row["phases_may_hide"]["decode"]


@pytest.mark.usefixtures("open_once")
def test_an_output_length_that_is_missing_stays_unknown(traced, cli, tmp_path):
    path = traced("vllm-v0", "chat")
    path.write_text(path.read_text().replace("completion_tokens", "other"))
    figures = cli("diagnose", path, "--slo-itl-ms", 100, "--json").json
    assert (figures["metrics"]["output_tokens_per_s"], figures["targets"]["met"]) == (None, 0)
    assert cli("capacity", path, "--json").json["output_tokens"] is None
    assert "chat-0 21 ? 166 ms" in cli("requests", path).words
    story = cli("requests", path, "--id", "chat-0").words
    assert "Its first token came at 166 ms" in story
    assert "tokens out" not in story
    assert cli("report", path, "--out", tmp_path / "r.html", "--baseline", path).code == 0
    assert "No clear change" in (tmp_path / "r.html").read_text()


def test_a_stream_that_was_not_slowed_blames_nobody(tmp_path):
    """As when several engines are behind one frontend, and a prompt overlaps streams that are on another."""

    def request(name, start, prefill, tokens):
        times_s = {"time_in_queue": 0.0, "time_in_model_prefill": prefill / 1e3, "time_in_model_decode": tokens / 100}
        times_s["time_to_first_token"] = (prefill + 1) / 1e3
        attributes = {f"gen_ai.latency.{key}": seconds for key, seconds in times_s.items()}
        attributes |= {"gen_ai.request.id": name, "gen_ai.usage.completion_tokens": tokens + 1}
        end = start + 1 + prefill + 10 * tokens
        return span("llm_request", EPOCH_NS + start * MS, EPOCH_NS + end * MS, attributes)

    spans = [request(f"chat-{n}", 3000 * n, 20, 200) for n in range(6)] + [request("long", 3100, 1500, 1)]
    requests = tracekit.open(write(tmp_path / "t.jsonl", spans)).requests()
    assert requests.interference_ns.max() <= 0.2 * 2000 * MS


def test_sglang_gives_batches_token_times_and_retractions_once_for_all_ranks(tmp_path):
    simulation = simulated("sglang-3", "kv_pressure")
    trace = tracekit.open(write(tmp_path / "t.jsonl", spans_of("sglang-3", simulation)))
    truth = tracekit.open(simulation.write(tmp_path / "truth.jsonl"))
    for query in (
        "SELECT start_ns, end_ns, decode_seqs, prompt_seqs FROM steps ORDER BY 1",
        "SELECT request_no, time_ns, gap_ns FROM tokens ORDER BY 1, 2",
        "SELECT request_id, start_ns, end_ns FROM preemptions ORDER BY 1, 2",
    ):
        assert trace.sql(query).equals(truth.sql(query))
    findings = trace.diagnose().findings
    assert "kv_pressure" in [finding.cause for finding in findings]
    assert "--mem-fraction" in findings[0].advice
    assert_sums(trace)


def test_sglang_with_spans_missing_says_so_and_makes_up_no_gap(tmp_path):
    spans = spans_of("sglang-3", simulated("sglang-3", "chat"))
    whole = tracekit.open(write(tmp_path / "whole.jsonl", spans))
    kept = [one for number, one in enumerate(spans) if one["name"] != "decode_loop" or number % 3]
    damaged = tracekit.open(write(tmp_path / "t.jsonl", kept))
    assert "decode_loop spans missing" in damaged.diagnose().problems[0]
    assert damaged.requests().worst_gap_ns.max() <= whole.requests().worst_gap_ns.max()
    roots = tracekit.open(write(tmp_path / "roots.jsonl", [one for one in spans if "Req" in one["name"]])).diagnose()
    assert "no scheduler stages" in roots.problems[0]
    assert "none is ruled out" in roots.verdict


def test_sglangs_two_pools_make_one_request(tmp_path):
    def at(*times_ms):
        return (EPOCH_NS + ms * MS for ms in times_ms)

    common = {"rid": "r", "module": "sglang::request", "bootstrap_room": "0x1f"}
    first, second = span("prefill Req r", *at(0, 90), common), span("decode Req r", *at(0, 200), common)
    source, sink = thread(first, "Prefill Scheduler", 5), thread(second, "Decode Scheduler", 5, host="ffff")
    stages = [span("prefill_waiting", *at(2, 10), parent=source), span("prefill_forward", *at(10, 50), parent=source)]
    stages += [span("decode_transferred", *at(3, 90), parent=sink), span("decode_forward", *at(95, 199), parent=sink)]
    (row,) = tracekit.open(write(tmp_path / "t.jsonl", [first, second, source, sink, *stages])).requests().itertuples()
    assert [ns / MS for ns in (row.ttft_ns, row.queue_ns, row.kv_transfer_ns, row.decode_ns)] == [50, 13, 40, 104]


def test_tensorrt_llms_transfer_and_missing_latency(tmp_path):
    def request(number, **seconds):
        attributes = {"gen_ai.request.id": number, **{f"gen_ai.latency.{key}": s for key, s in seconds.items()}}
        return span("llm_request", EPOCH_NS, EPOCH_NS + 1000 * MS, attributes)

    spans = [request(1, time_to_first_token=0.5, e2e=1.0, time_in_queue=0.1, kv_cache_transfer_time=0.3)]
    trace = tracekit.open(write(tmp_path / "t.jsonl", [*spans, request(2, time_to_first_token=-1.0, e2e=-1.0)]))
    rows = trace.requests()
    assert (trace.run, rows.kv_transfer_ns[0], rows.unexplained_ns[1]) == ("trtllm", 300 * MS, 1000 * MS)
    assert list(rows.ttft_ns.isna()) == [False, True]
    assert trace.diagnose().problems == ["1 request with no time to first token."]


@pytest.mark.parametrize("engine", only_some(["sglang-3", "vllm-v1"]))
@pytest.mark.usefixtures("open_once")
def test_every_command_tells_what_the_simulation_did(engine, traced, cli, tmp_path):
    path, simulation = traced(engine, "prefill_interference"), simulated(engine, "prefill_interference")
    lives = other_engines.lives(simulation)
    prompts = {arrival.request_id: len(arrival.prompt) for arrival, *_ in lives}
    outputs = {arrival.request_id: len(departure.output) for arrival, *_, departure in lives}

    story = cli("requests", path, "--id", "chat-0").words
    for words in (f"{prompts['chat-0']} prompt tokens", f"{outputs['chat-0']} tokens out", "behind others' prompts"):
        assert words in story
    # Five chats stream through the first long prompt, and four through the second.
    culprits = cli("blame", path, "--json").json[:2]
    assert [(one["request_id"], one["victims"]) for one in culprits] == [("long-5", 5), ("long-10", 4)]
    offered, period_s = cli("capacity", path, "--json").json, (lives[-1][0].arrival_ns - lives[0][0].arrival_ns) / 1e9
    assert offered["input_tokens_per_s"] == pytest.approx(sum(prompts.values()) / period_s)
    assert offered["output_tokens_per_s"] == pytest.approx(sum(outputs.values()) / period_s)

    slices = exported_slices(cli, path)
    assert [slices[request_id] for request_id in prompts] == [1] * len(prompts)
    assert slices["prefill"] + slices["decode"] == (len(simulation.steps) if engine == "sglang-3" else 0)
    flags = ("--baseline", path, "--slo-ttft-ms", 3, "--slo-itl-ms", 1)
    assert cli("report", path, "--out", tmp_path / "r.html", *flags).code == 0
    report = (tmp_path / "r.html").read_text()
    for words in ("long-5", ENGINES[engine][2], "No clear change"):
        assert words in report


@pytest.mark.parametrize(
    ("engine", "undrawn", "of_streams"),
    [
        ("vllm-v1", ["kv", "pools", "roofline"], "Single gaps are not recorded"),
        ("sglang-3", ["kv", "pools", "roofline"], "the worst 60.9 ms"),
    ],
)
def test_every_view_draws_what_the_spans_hold_or_says_why_not(engine, undrawn, of_streams, traced):
    trace = tracekit.open(traced(engine, "prefill_interference"))
    drawn = trace.sql("SELECT phase, sum(end_ns - start_ns) AS ns FROM waterfall(1) GROUP BY 1")
    booked = trace.sql("SELECT phase, sum(ns) AS ns FROM ledger WHERE request_no = 1 GROUP BY 1")
    assert dict(drawn.values) == pytest.approx(dict(booked.values), abs=1000)
    views = open_every_view(trace.walk(baseline=trace))
    assert [name for name, view in views.items() if not view.marks] == undrawn
    assert [name for name in undrawn if "tk-empty" not in views[name].html] == []
    assert of_streams in views["streams"].words
    assert "4,096-16,383" in str(views["cohorts"].marks)
    assert "cannot tell" in views["kv"].words
    assert "No clear change" in views["compare"].words


WILD = [
    {"intValue": -1},
    {"intValue": 2**63 - 1},
    {"doubleValue": "NaN"},
    {"doubleValue": 1e300},
    {"stringValue": "x"},
]


def spoil(one, rng):
    # Without its module, a span is not SGLang's at all.
    attributes = [attribute for attribute in one["attributes"] if attribute["key"] != "module"]
    if attributes and rng.random() < 0.7:
        rng.choice(attributes)["value"] = rng.choice(WILD)
    else:
        one[rng.choice(["startTimeUnixNano", "endTimeUnixNano"])] += rng.choice([-(10**18), -(10**9), 10**9, 10**15])


@pytest.mark.parametrize("engine", ["vllm-v1", "trtllm", "sglang-3"])
def test_wild_values_leave_every_ledger_sound_and_the_other_requests_latencies_as_they_were(engine, tmp_path):
    rng, simulation = random.Random(engine), simulated(engine, "prefill_interference")
    spans = spans_of(engine, simulation)
    trace_ids = list(dict.fromkeys(one["traceId"] for one in spans))
    spared = trace_ids[::3]
    for one in spans:
        if one["traceId"] not in spared and (not one["parentSpanId"] or rng.random() < 0.7):
            spoil(one, rng)
    trace = tracekit.open(write(tmp_path / "t.jsonl", spans))
    assert_sums(trace)
    requests = trace.sql("FROM requests").set_index("trace_id")
    roots = [one for one in spans if not one["parentSpanId"]]
    readable = [one["traceId"] for one in roots if one["startTimeUnixNano"] <= one["endTimeUnixNano"]]
    assert sorted(requests.index) == readable
    for trace_id, (arrival, steps, _, departure) in zip(spared, other_engines.lives(simulation)[::3], strict=True):
        first_ns = next(step.end_ns for step, _, samples in steps if samples)
        assert requests.ttft_ns[trace_id] == pytest.approx(first_ns - arrival.arrival_ns, abs=2)
        assert requests.e2e_ns[trace_id] == departure.end_ns - arrival.arrival_ns
    diagnosis = json.loads(json.dumps(trace.diagnose(slo_ttft_ms=1, slo_itl_ms=1).to_dict(), allow_nan=False))
    assert diagnosis["metrics"]["requests"] == len(readable)
    assert re.match(f"{len(roots) - len(readable)} request spans? left out", diagnosis["problems"][0])


@pytest.mark.parametrize("engine", ["vllm-v1", "trtllm", "sglang-3"])
def test_a_file_whose_only_line_is_broken_is_refused_by_name(engine, traced):
    path = traced(engine, "prefill_interference")
    path.write_text(path.read_text().replace('"attributes":', '"attributes"', 1))
    with pytest.raises(tracekit.TracekitError, match=r"t\.jsonl, line 1: not valid JSON"):
        tracekit.open(path).requests()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("quiet", None), ("queue", "queueing"), ("interference", "prefill_interference"), ("preempt", "queueing")],
)
def test_real_recordings(name, cause, shared_data):
    trace = tracekit.open(shared_data / "vllm" / f"{name}.otlp.jsonl")
    diagnosis, requests = trace.diagnose(), trace.requests().set_index("request_id")
    assert next((finding.cause for finding in diagnosis.findings), None) == cause
    assert check_named(diagnosis, "KV pressure").outcome == "cannot_tell"
    assert ("KV pressure" in diagnosis.verdict) == (name == "preempt")
    client = json.loads((shared_data / "vllm" / f"{name}.client.json").read_text())
    lags_ms = sorted(r["token_times_s"][0] * 1e3 - requests.ttft_ns[f"{r['response_id']}-0"] / MS for r in client)
    assert 0 < lags_ms[0] <= lags_ms[len(lags_ms) // 2] < 10
    if name == "interference":
        assert requests.input_tokens[diagnosis.findings[0].culprits].min() > 1500
        victim = requests.loc["cmpl-c_interference-024-0"]
        assert victim.frontend_ns < 10 * MS
        assert victim.queue_ns > 2170 * MS


def test_real_recordings_compare_and_read_alike_in_both_encodings(shared_data):
    before, after, text, binary = (
        tracekit.open(shared_data / "vllm" / name)
        for name in (
            "interference.otlp.jsonl",
            "interference-chunked.otlp.jsonl",
            "queue.otlp.jsonl",
            "queue.otlp.binpb",
        )
    )
    outcomes = {change.metric: change.outcome for change in before.compare(after).metrics}
    assert (outcomes["step_wait_p99_ms"], outcomes["ttft_p99_ms"]) == ("better", "worse")
    assert text.diagnose().findings == binary.diagnose().findings
