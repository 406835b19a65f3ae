"""What is inferred from a client's spans alone, and what only looks like it."""

import json

import numpy as np
import pytest

import tracekit
from benchmarks.client_accuracy import write_client_spans
from benchmarks.reference import SHARED, generator
from tests.support.paper import MS, Paper
from tests.support.served import Call, arrivals, closed_loop, serve, write_clients
from tests.toolkit.conftest import check_named
from tracekit.ledger.client.sightings import Sightings
from tracekit.ledger.client.slots import find_slot_limit

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference data")
thorough = pytest.mark.thorough
LLAMACPP, VLLM = ("prefill", "decode"), ("queue", "prefill", "decode")


@pytest.fixture
def clients(tmp_path):
    return lambda calls, **options: tracekit.open(write_clients(tmp_path / "t.jsonl", calls, **options))


def causes(trace, **targets):
    return [finding.cause for finding in trace.diagnose(test_advice=False, **targets).findings]


def phases(trace):
    """Those that were booked, in milliseconds. Each request's must sum to its length, and lie end to end."""
    requests = trace.requests()
    assert list(requests.loc[:, "frontend_ns":].sum(axis=1)) == list(requests.e2e_ns)
    return dict(trace.sql("SELECT phase, sum(ns) / 1e6 FROM ledger GROUP BY ALL").to_numpy())


def with_long_prompts():
    return [*arrivals(150, 60), *(Call(at, 12_000, 5, f"long-{at}") for at in (2000, 5000, 7500))]


def buffered(tokens):
    return [tokens[-1]] * len(tokens)


def in_threes(tokens):
    return [tokens[min(-(-number // 3) * 3, len(tokens) - 1)] for number in range(len(tokens))]


def test_a_slot_limit_is_named_and_every_part_agrees(clients):
    calls = serve(closed_loop(60, 12), slots=4)
    trace = clients(calls)
    diagnosis = trace.diagnose()
    (finding,) = diagnosis.findings
    assert finding.cause == "queueing"
    assert "by estimate: no more than 4 streamed at once, of up to 12 open. A KV pool" in diagnosis.verdict
    assert phases(trace)["queue"] == pytest.approx(sum(call.admitted - call.sent for call in calls), rel=0.01)
    assert list(trace.sql("SELECT DISTINCT is_estimate FROM ledger WHERE phase = 'queue'").is_estimate) == [True]
    assert (trace.requests().queue_ns[0], trace.requests().decode_ns.isna().all()) == (0, True)
    outcomes = [check_named(diagnosis, name).outcome for name in ("One request", "Quiet against loaded", "KV pressure")]
    assert outcomes == ["found", "found", "cannot_tell"]
    assert "inferred from token times" in diagnosis.cannot_tell[0]
    assert "It queued for about" in trace.story("r30")
    assert "for a free slot" in trace.story("r30")


def test_a_long_prompt_is_blamed_and_every_part_agrees(clients):
    calls = serve(with_long_prompts())
    trace = clients(calls)
    diagnosis = trace.diagnose()
    (finding,) = diagnosis.findings
    culprits = {"long-2000", "long-5000", "long-7500"}
    assert (finding.cause, set(finding.culprits)) == ("prefill_interference", culprits)
    assert diagnosis.verdict.startswith("By estimate, the prompt of long-")
    blame = trace.blame()
    assert (set(blame.request_id[:3]), blame.is_estimate.all()) == (culprits, True)
    assert list(blame.worst_stall_ns[:3] / MS) == pytest.approx([600] * 3, rel=0.03)
    booked = phases(trace)
    assert blame.interference_ns.sum() / MS == pytest.approx(booked["interference"])
    assert blame.queue_delay_ns.sum() / MS == pytest.approx(booked["queue"])
    assert check_named(diagnosis, "Uneven streams").summary.endswith("See prefill_interference.")
    assert "Try chunking" in check_named(diagnosis, "Separate pools?").summary
    assert "Its prompt stalled" in trace.story("long-5000")
    victim = next(number for number, call in enumerate(calls) if call.tokens[0] < 4990 and call.tokens[-1] > 5100)
    assert "of it was the prompt of long-5000" in trace.story(f"r{victim}")


@pytest.mark.parametrize(
    ("serving", "seeing"),
    [
        ({}, {"has_lengths": False}),
        pytest.param({"budget": 4096}, {}, marks=thorough),
        pytest.param({"budget": 4096}, {"has_lengths": False}, marks=thorough),
        pytest.param({"prompts_first": True}, {}, marks=thorough),
        pytest.param({}, {"seen": in_threes}, marks=thorough),
        pytest.param({}, {"timings": VLLM}, marks=thorough),
    ],
)
def test_interference_is_found_however_it_is_served_and_seen(clients, serving, seeing):
    trace = clients(serve(with_long_prompts(), **serving), **seeing)
    (finding,) = trace.diagnose().findings
    assert finding.cause == "prefill_interference"
    assert set() < set(finding.culprits) <= {"long-2000", "long-5000", "long-7500"} <= set(trace.blame().request_id[:6])


@pytest.mark.parametrize("has_lengths", [True, pytest.param(False, marks=thorough)])
def test_a_pause_is_no_interference_though_first_tokens_end_it(clients, has_lengths):
    calls = arrivals(200, 25)
    pauses = [(calls[number].sent, 600) for number in (40, 120)] + [(at, 600) for at in (400, 2200, 4400)]
    trace = clients(serve(calls, pauses=pauses), has_lengths=has_lengths)
    assert causes(trace) == ["unknown"]
    assert (trace.blame().worst_stall_ns < 300 * MS).all()


def replicas(*settings, number=90, gap_ms=30):
    return [call for seed, one in enumerate(settings) for call in serve(arrivals(number, gap_ms, seed), **one)]


NO_LIMIT = {
    "a closed loop": lambda: (serve(closed_loop(80, 8)), {}),
    "a far server and an even pace": lambda: (
        serve([Call(50 * number) for number in range(80)]),
        {"seen": lambda tokens: [time + 300 for time in tokens]},
    ),
    "a pool that holds a varying number": lambda: (serve(closed_loop(200, 60), pool=5000), {}),
    "a third of the traffic": lambda: (serve(closed_loop(300, 48), slots=24)[::3], {}),
    "one full replica of three": lambda: (replicas({"slots": 8}, {}, {}), {}),
    "one paused replica of four": lambda: (replicas({"pauses": [(1000, 300), (2000, 300)]}, {}, {}, {}), {}),
    "a buffering proxy": lambda: (serve(arrivals(80, 100)), {"seen": buffered}),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[thorough] * (n > 1)) for n, name in enumerate(NO_LIMIT)])
def test_what_only_looks_like_a_limit_or_a_culprit_gets_no_cause(clients, name):
    calls, seeing = NO_LIMIT[name]()
    trace = clients(calls, **seeing)
    assert len(trace.sql("FROM queue_reasons WHERE reason = 'max_seqs'")) == 0
    assert set(causes(trace)) <= {"unknown"}


@pytest.mark.parametrize(
    ("prompt", "output", "serving", "limit"),
    [
        (2000, 50, {}, None),
        (8000, 10, {}, None),
        (2000, 50, {"slots": 16}, None),
        (2000, 600, {"slots": 16}, 16),
        (2000, 600, {"slots": 16, "pauses": [(1000, 5000)]}, 16),
        (2000, 50, {"slots": 1}, 1),
    ],
)
def test_like_prompts_that_queue_for_the_token_budget_are_no_limit_on_slots(prompt, output, serving, limit):
    """They enter and leave at an even pace, so a fixed number stream."""
    calls = serve([Call(0 if n < 32 else None, prompt, output) for n in range(100)], budget=512, **serving)
    rows = [(0, one.sent, one.tokens[0], *one.tokens[:2], one.tokens[-1], prompt, prompt + output) for one in calls]
    step = np.median([np.diff(one.tokens) for one in calls])
    found = find_slot_limit(Sightings(*np.array(rows, float).T), step)
    assert (found and found.slots) == limit


@pytest.mark.parametrize(
    ("sent", "ended", "words"),
    [(300, 500, "The test ended with 1 request still open"), pytest.param(0, 500, "never served", marks=thorough)],
)
def test_what_a_tests_end_cuts_off_is_not_called_unserved(tmp_path, sent, ended, words):
    paper = Paper(run="client", instance="client")
    for at in (0, 100, 200):
        paper.add("client_request", at, at + 290, {"tracekit.client.token_offsets_ns": [90 * MS, 190 * MS, 290 * MS]})
    paper.add("client_request", sent, ended, {"tracekit.request.status": "aborted"})
    diagnosis = tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose()
    assert words in diagnosis.verdict and ("never served" in diagnosis.verdict) != ("still open" in diagnosis.verdict)
    assert check_named(diagnosis, "Inside the engine").summary == "No delay in sending is recorded."


@thorough
def test_long_waits_with_no_fixed_number_point_to_the_servers_metrics(clients):
    (finding,) = clients(serve(closed_loop(200, 60), pool=5000)).diagnose().findings
    assert (finding.cause, "KV pressure does that" in finding.summary) == ("unknown", True)
    assert "/metrics" in finding.advice


@thorough
def test_the_limit_of_replicas_behind_one_url_is_their_sum(clients):
    verdict = clients(replicas({"slots": 3}, {"slots": 3}), seen=in_threes).diagnose().verdict
    assert "no more than 6 streamed" in verdict


@thorough
def test_a_limit_that_holds_however_many_tokens_run_is_no_full_pool(clients):
    calls = closed_loop(40, 8)
    calls[20].prompt = 1000
    (finding,) = clients(serve(calls, slots=2)).diagnose().findings
    assert "KV pool" not in finding.summary
    assert "KV pressure is unlikely" in " ".join(seen.text for seen in finding.evidence)


@thorough
def test_a_burst_that_soon_clears_is_booked_and_is_a_finding_only_past_a_target(clients):
    burst = [Call(20_000 + 20 * number, 20, 100) for number in range(60)]
    trace = clients(serve([*arrivals(60, 300), *burst], slots=30))
    assert phases(trace)["queue"] > 0
    assert (causes(trace), causes(trace, slo_ttft_ms=200)) == ([], ["queueing"])


@thorough
def test_one_that_gave_up_in_the_queue_waited_for_a_slot_too(tmp_path):
    path = write_clients(tmp_path / "t.jsonl", serve(closed_loop(40, 8), slots=2))
    paper = Paper(run="client", instance="client")
    paper.add("client_request", 3000, 3900, {"gen_ai.response.id": "gone", "tracekit.request.status": "aborted"})
    requests = tracekit.open(paper.write(path)).requests().set_index("request_id")
    assert requests.queue_ns["gone"] == 900 * MS


@pytest.mark.parametrize("timings", [LLAMACPP, pytest.param(VLLM, marks=thorough)])
def test_the_servers_own_timings_fill_the_ledger(clients, timings):
    calls = serve(closed_loop(40, 8), slots=2)
    trace = clients(calls, timings=timings)
    booked = phases(trace)
    assert booked["queue"] == pytest.approx(sum(call.admitted - call.sent for call in calls), rel=0.01)
    assert booked["prefill"] == pytest.approx(sum(call.tokens[0] - call.admitted for call in calls))
    assert booked["decode"] == pytest.approx(sum(call.tokens[-1] - call.tokens[0] for call in calls))
    estimated = set(trace.sql("FROM ledger WHERE is_estimate AND ns > 1000").phase)
    assert estimated == (set() if "queue" in timings else {"queue"})
    assert "no more than 2 ran at once" in trace.diagnose().verdict


@thorough
def test_a_queue_that_the_server_reports_is_queueing_with_no_fixed_number(clients):
    (finding,) = clients(serve(closed_loop(200, 60), pool=5000), timings=VLLM).diagnose().findings
    assert (finding.cause, "No fixed number of slots shows" in finding.summary) == ("queueing", True)


def test_the_servers_timings_expose_a_buffer(clients):
    calls = serve(arrivals(30, 100))
    trace = clients(calls, seen=buffered, timings=LLAMACPP)
    diagnosis = trace.diagnose()
    assert [finding.cause for finding in diagnosis.findings] == ["outside_engine"]
    assert "buffering proxy" in diagnosis.verdict
    assert phases(trace)["decode"] == pytest.approx(sum(call.tokens[-1] - call.tokens[0] for call in calls))


@thorough
def test_with_the_servers_timings_a_lone_requests_own_work_can_break_a_target(clients):
    trace = clients(serve([Call(2000 * number, 4000) for number in range(10)]), timings=LLAMACPP)
    assert (causes(trace, slo_ttft_ms=100), causes(trace, slo_tpot_ms=5)) == (["long_prompts"], ["slow_decode"])
    assert causes(trace) == []


@thorough
def test_a_prefill_that_was_shared_is_not_called_a_long_prompt(clients):
    trace = clients(serve([Call(2000 * (number // 10), 400) for number in range(30)]), timings=LLAMACPP)
    assert causes(trace, slo_ttft_ms=100) == ["unknown"]


@thorough
def test_timings_that_cannot_be_true_are_passed_over(tmp_path):
    paper = Paper(run="client", instance="client")
    for number, ns in enumerate((-5, 2**63 - 1, "soon")):
        timings = {f"tracekit.client.server_{stage}_ns": ns for stage in VLLM}
        paper.add("client_request", number, 50, {"tracekit.client.token_offsets_ns": [10 * MS, 20 * MS], **timings})
    assert list(phases(tracekit.open(paper.write(tmp_path / "t.jsonl")))) == ["unexplained"]


@needs_shared
@pytest.mark.parametrize(
    ("name", "found", "words"),
    [
        ("slots32", ["queueing"], "no more than 32 streamed at once, of up to 160"),
        pytest.param("clients192", ["unknown"], "KV pressure does that", marks=thorough),
        pytest.param("cache-off", ["unknown"], "spent token budget", marks=thorough),
        *(
            pytest.param(name, [], "none is ruled out", marks=thorough)
            for name in ("slots256", "clients128", "cache-on")
        ),
    ],
)
def test_load_tests_on_a_gpu(name, found, words):
    diagnosis = tracekit.open(SHARED / "data" / "gpu" / "clients" / f"{name}.otlp.json.gz").diagnose()
    assert ([finding.cause for finding in diagnosis.findings], words in diagnosis.verdict) == (found, True)


@thorough
@needs_shared
@pytest.mark.parametrize(
    ("name", "found"),
    [("quiet", []), ("queue", ["queueing"]), ("interference", ["prefill_interference"]), ("preempt", ["unknown"])],
)
def test_what_a_real_vllms_client_saw(tmp_path, name, found):
    paper, recorded = Paper(run="client"), json.loads((SHARED / "data" / "vllm" / f"{name}.client.json").read_text())
    for one in recorded:
        sent = (one["send_unix_ns"] - recorded[0]["send_unix_ns"]) / MS
        attributes = {
            "gen_ai.usage.input_tokens": one["usage"]["prompt_tokens"],
            "tracekit.client.token_offsets_ns": [round(s * 1e9) for s in one["token_times_s"]],
        }
        paper.add("client_request", sent, sent + 1000 * one["token_times_s"][-1] + 0.1, attributes)
    assert causes(tracekit.open(paper.write(tmp_path / "t.jsonl")))[:1] == found


@thorough
@needs_shared
@pytest.mark.parametrize("case", ["unchunked", "one_slot", "healthy_60"])
def test_generated_loads(tmp_path, case):
    site, _ = generator().simulate(case, 7, bad=True)
    trace = tracekit.open(write_client_spans(site, tmp_path / "t.jsonl", has_lengths=True))
    assert causes(trace) == generator().CASES[case][2]["causes"]
