"""A client's spans, alone and beside the server's."""

import pytest

import tracekit
from tests.support.paper import MS, Paper, decode, one_stall, prefill
from tests.support.walks import open_every_view
from tests.toolkit.conftest import check_named, exported_slices
from tracekit.diagnosis.checks.one_request import worst_request_query


def add_client(paper, name, start, token_times, *, delay=0, status="ok", prompt=10, tokens=None):
    attributes = {
        "gen_ai.response.id": name,
        "gen_ai.usage.input_tokens": prompt,
        "gen_ai.usage.output_tokens": tokens or len(token_times),
        "tracekit.request.status": status,
        "tracekit.client.send_delay_ns": delay * MS,
        "tracekit.client.token_offsets_ns": [(time - start) * MS for time in token_times],
    }
    paper.add("client_request", start, max([start, *token_times]) + 1, attributes)


def streams(stall_ms=0, prompt=5000, **options):
    """Four streams at 10 ms a token. At 200 ms they stall, until another prompt gets its first token."""
    paper = Paper(run="client", instance="client")
    times = [time + stall_ms * (time > 200) for time in range(30, 430, 10)]
    for number in range(4):
        add_client(paper, f"chat-{number}", 0, times, **options)
    add_client(paper, "long", 195, [210 + stall_ms], prompt=prompt)
    return paper


def test_alone_they_give_metrics_and_cohorts_and_rule_nothing_out(tmp_path):
    paper = streams()
    add_client(paper, "turned-away", 0, [], status="refused")
    trace = tracekit.open(paper.write(tmp_path / "t.jsonl"))
    diagnosis = trace.diagnose()
    figures = diagnosis.metrics
    assert (figures["source"], figures["statuses"]) == ("client", {"ok": 5, "refused": 1})
    assert (figures["ttft_ms"]["p50"], figures["itl_ms"]["p99"], len(trace.cohorts())) == (30, 10, 3)
    assert diagnosis.findings == []
    assert diagnosis.problems == []
    assert "none is ruled out" in diagnosis.verdict
    assert {check.name for check in diagnosis.checks if check.outcome == "clear"} == {"Whole trace"}
    requests = trace.requests()
    assert list(requests.unexplained_ns) == list(requests.e2e_ns)
    assert requests.queue_ns.isna().all()


def test_a_stall_is_not_blamed_on_a_prompt_too_short_for_it(tmp_path):
    (finding,) = tracekit.open(streams(stall_ms=500, prompt=10).write(tmp_path / "t.jsonl")).diagnose().findings
    assert (finding.cause, finding.culprits, finding.cost_ns) == ("unknown", [], 4 * 460 * MS)
    assert "held up 4 streams" in finding.evidence[0].text
    assert finding.evidence[1].basis == "estimated"
    assert "long (10 prompt tokens)" in finding.evidence[1].text


@pytest.mark.parametrize("token_times", [[30, 40, 3000], []], ids=["frozen", "unanswered"])
def test_the_request_that_is_named_is_the_one_that_is_drawn(tmp_path, token_times):
    paper = streams()
    add_client(paper, "slow-start", 0, [45, 55])
    seen = {"gen_ai.response.id": "worst", "tracekit.client.token_offsets_ns": [ms * MS for ms in token_times]}
    paper.add("client_request", 0, 3000, seen | {"tracekit.request.status": "aborted"})
    trace = tracekit.open(paper.write(tmp_path / "t.jsonl"))
    summary = check_named(trace.diagnose(), "One request").summary
    drawn = trace.sql(f"FROM requests WHERE request_no = ({worst_request_query('requests')})").request_id[0]
    assert drawn == "worst"
    assert summary.startswith("The worst served is worst")
    assert "slow-start" not in summary


def test_a_missed_target_is_not_put_down_to_prompts_or_decoding(tmp_path):
    diagnosis = tracekit.open(streams().write(tmp_path / "t.jsonl")).diagnose(slo_ttft_ms=20, slo_itl_ms=5)
    assert ([finding.cause for finding in diagnosis.findings], diagnosis.targets["violated"]) == (["unknown"], 4)
    assert diagnosis.targets["itl"]["violated"] == 4


def test_gaps_between_chunks_are_not_passed_off_as_gaps_between_tokens(tmp_path):
    limits = tracekit.open(streams(tokens=120).write(tmp_path / "t.jsonl")).diagnose().cannot_tell
    assert "3.0 to a chunk" in " ".join(limits)


@pytest.mark.usefixtures("open_once")
def test_every_command_tells_what_the_client_saw(cli, tmp_path):
    path = streams(stall_ms=500).write(tmp_path / "t.jsonl")
    assert "froze 4 streams for about 500 ms" in cli("diagnose", path).words
    assert "chat-0 10 40 30.0 ms 510 ms 921 ms" in cli("requests", path).words
    assert "Its worst gap was 510 ms" in cli("requests", path, "--id", "chat-0").words
    assert cli("requests", path, "--json").json[0]["phases_ns"]["decode"] is None
    assert "5 requests over 195 ms" in cli("capacity", path).words
    assert "TTFT p50 30.0 ms 30.0 ms" in cli("compare", path, path).words
    assert [culprit["request_id"] for culprit in cli("blame", path, "--json").json] == ["long"]
    assert exported_slices(cli, path) == {"token": 4 * 40 + 1, "long": 1, **{f"chat-{n}": 1 for n in range(4)}}
    assert cli("report", path, "--out", tmp_path / "r.html").code == 0
    assert "froze 4 streams" in (tmp_path / "r.html").read_text()


def test_every_view_draws_what_the_client_saw_or_says_why_not(tmp_path):
    trace = tracekit.open(streams(stall_ms=500).write(tmp_path / "t.jsonl"))
    views = open_every_view(trace.walk(baseline=trace))
    undrawn = [name for name, view in views.items() if not view.marks]
    assert undrawn == ["kv", "pools", "roofline"]
    assert [name for name in undrawn if "tk-empty" not in views[name].html] == []
    assert "the worst 510 ms" in views["streams"].words
    assert "cannot tell" in views["kv"].words
    assert "No clear change" in views["compare"].words


def test_beside_the_servers_they_give_the_networks_share_and_show_what_never_arrived(tmp_path):
    client = Paper(run="client", instance="client")
    add_client(client, "r0", 9000, [9020], delay=3)
    add_client(client, "blocked", 9000, [], status="failed")
    trace = tracekit.open(client.write(one_stall().write(tmp_path / "t.jsonl")))
    diagnosis = trace.diagnose()
    assert list(trace.sql("FROM clients").network_ttft_ns) == [5 * MS]
    assert "5.00 ms (25%)" in check_named(diagnosis, "Inside the engine").summary
    assert diagnosis.problems == ["1 client request with no span from the server, so in no latency here."]


def test_a_client_with_no_request_in_the_store_is_a_run_of_its_own(tmp_path):
    path = streams().write(one_stall().write(tmp_path / "t.jsonl"))
    with pytest.raises(tracekit.TracekitError, match=r"2 runs.*'client', 'paper'"):
        tracekit.open(path)
    assert tracekit.open(path, run="client").diagnose().metrics["requests"] == 5


def joined(path, *clients):
    client = Paper(run="client", instance="client")
    for name, token_times, status in clients:
        add_client(client, name, 0, token_times, status=status)
    return tracekit.open(client.write(one_stall().write(path)))


def test_failures_that_only_the_client_saw_lead_the_verdict_and_miss_every_target(tmp_path):
    trace = joined(tmp_path / "t.jsonl", ("r0", [13], "failed"), ("r1", [108], "ok"), ("blocked", [], "failed"))
    diagnosis = trace.diagnose(slo_ttft_ms=500)
    assert diagnosis.verdict.startswith("2 requests failed between client and engine: 1 never reached it and 1 broke")
    assert [diagnosis.targets[name] for name in ("met", "violated", "unserved", "attainment")] == [1, 2, 2, 1 / 3]
    assert "an end (failed)" in trace.story("r0")


def test_time_outside_the_engine_shows_in_a_missed_target_and_in_a_comparison(tmp_path):
    def through(delay_ms):
        return joined(tmp_path / f"{delay_ms}.jsonl", ("r0", [12 + delay_ms], "ok"), ("r1", [107 + delay_ms], "ok"))

    slow = through(1000)
    phases = slow.diagnose(slo_ttft_ms=500).targets["ttft"]["violators_phases_ns"]
    assert next(iter(phases.items())) == ("outside_engine", 2000 * MS)
    changes = {change.metric: change.after - change.before for change in slow.compare(through(0)).metrics}
    assert (changes["ttft_p50_ms"], changes["client_ttft_p50_ms"]) == (0, -1000)


@pytest.mark.parametrize(("offsets_ms", "words"), [([], "got no token in up to 3.00 s"), ([30, 40], "worst 2.96 s")])
def test_a_wait_that_the_client_gave_up_on_is_a_finding(tmp_path, offsets_ms, words):
    paper = streams()
    seen = {"tracekit.request.status": "aborted", "tracekit.client.token_offsets_ns": [ms * MS for ms in offsets_ms]}
    paper.add("client_request", 0, 3000, seen)
    diagnosis = tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose()
    assert [finding.cause for finding in diagnosis.findings] == ["unknown"]
    assert "1 aborted" in diagnosis.verdict
    assert words in " ".join(check.summary for check in diagnosis.checks)


def test_a_load_that_was_killed_is_not_called_whole(tmp_path):
    paper = streams()
    paper.resource["tracekit.client.planned_requests"] = 9
    assert (
        "4 planned requests with no client span"
        in tracekit.open(paper.write(tmp_path / "t.jsonl")).diagnose().problems[0]
    )


@pytest.mark.parametrize(("fault", "words"), [("buffering", "buffering proxy"), ("backlog", "sent its requests late")])
def test_a_buffering_proxy_and_a_backlog_are_outside_the_engine_with_or_without_its_spans(tmp_path, fault, words):
    server, client = Paper(), Paper(run="client", instance="client")
    for key, start in enumerate(range(0, 4000, 500)):
        times = range(start + 10, start + 410, 10)
        server.request(key, start, times[-1], queue=(start, start), out=len(times))
        for time in times:
            server.step(time - 10, time, decode(key) if time > times[0] else prefill(key, 10))
        if fault == "buffering":
            add_client(client, f"r{key}", start, [times[-1] + 1] * len(times))
        else:
            add_client(client, f"r{key}", 0, [time + 1 for time in times], delay=start)
    alone = check_named(tracekit.open(client.write(tmp_path / "t.jsonl")).diagnose(), "Inside the engine")
    first, *_ = tracekit.open(server.write(tmp_path / "t.jsonl")).diagnose().findings
    assert first.cause == "outside_engine"
    assert words in first.summary
    assert alone.outcome == "found"
