import json
import shutil
import threading
import time

import pytest
import requests

import tracekit
from tests.stack.conftest import KEY, PREFIX_KEY, recorded
from tests.support.paper import attributes_of, read_spans
from tests.support.servers import free_port, http_stand_in
from tests.toolkit.conftest import check_named


def workload(folder, name, number, gap_s=0.0, output_tokens=60):
    rows = (
        {
            "request_id": f"{name}-{row}",
            "timestamp": 1000 * row * gap_s,
            "input_length": 20,
            "output_length": output_tokens,
        }
        for row in range(number)
    )
    (folder / "workload.txt").write_text("\n".join(map(json.dumps, rows)))
    return folder / "workload.txt"


@pytest.fixture
def load_and_join(cli, server, tmp_path):
    """Returns the trace of both sides, narrowed to this load's requests."""

    def run(url, name, *flags, number=8, gap_s=0.4):
        both = tmp_path / "both"
        file = workload(tmp_path, name, number, gap_s)
        result = cli("load", "--url", url, "--api-key", KEY, "--workload", file, "--out", both / "client.jsonl", *flags)
        assert result.code == 0, result.err
        recorded(server, *(f"{name}-{row}" for row in range(number)))
        shutil.copy(server.trace, both)
        trace = tracekit.open(both)
        query = "SELECT (min(start_ns) FILTER (request_id LIKE ?) - min(start_ns)) / 1e9 - 1e-6 FROM requests"
        return trace.select(since_s=trace.sql(query, [f"{name}-%"]).iloc[0, 0])

    return run


def buffering_proxy(upstream):
    def forward(request):
        headers = {name: text for name, text in request.headers.items() if name.lower() != "host"}
        response = requests.request(request.method, upstream + request.path, headers=headers, data=request.body)
        return response.status_code, {"content-type": response.headers["content-type"]}, response.content

    return http_stand_in(forward)


@pytest.mark.parametrize("flags", [(), ("--chat",)])
def test_client_spans_join_the_servers_with_a_time_for_every_token(load_and_join, server, tmp_path, flags):
    trace = load_and_join(server.url, f"direct{len(flags)}", *flags, number=4, gap_s=0.1)
    clients = trace.sql("FROM clients")
    assert len(clients) == 4
    assert clients.network_ttft_ns.min(skipna=False) > 0
    assert "Between client and engine" in check_named(trace.diagnose(), "Inside the engine").summary
    spans = read_spans(tmp_path / "both" / "client.jsonl")
    assert [len(attributes_of(span)["tracekit.client.token_offsets_ns"]) for span in spans] == [60] * 4
    assert {span["spanId"] for span in spans} <= set(trace.sql("FROM spans WHERE name = 'request'").parent_span_id)


def test_tenants_and_conversations_reach_both_sides_and_turns_share_their_prefix(cli, server, tmp_path):
    flags = ("--workload", workload(tmp_path, "talk", 2, output_tokens=2), "--out", tmp_path / "client.jsonl")
    flags += ("--tenants", 2, "--turns", 2, "--turn-gap-s", 0, "--concurrency", 1)
    assert cli("load", "--url", server.url, "--api-key", KEY, *flags).code == 0
    sent = {seen["gen_ai.response.id"]: seen for seen in map(attributes_of, read_spans(tmp_path / "client.jsonl"))}
    recorded(server, *sent)
    ended = (attributes_of(span) for span in read_spans(server.trace) if span["name"] == "request")
    served = {seen["gen_ai.response.id"]: seen for seen in ended}
    for label in ("user.id", "gen_ai.conversation.id"):
        assert [served[name][label] for name in sent] == [seen[label] for seen in sent.values()]
        assert len({seen[label] for seen in sent.values()}) == 2
    first, second, other = (served[name] for name in ("talk-0", "talk-0-turn-2", "talk-1"))
    assert (second["gen_ai.usage.cache_read.input_tokens"], second["tracekit.cache.prefix_lengths"]) == (16, [16, 32])
    hashes = [seen["tracekit.cache.prefix_hashes"][0] for seen in (first, second, other)]
    assert hashes[0] == hashes[1] != hashes[2]
    assert PREFIX_KEY not in server.trace.read_text() + server.log.read_text()


def test_behind_a_buffering_proxy_no_token_arrives_before_the_engine_has_made_the_last(load_and_join, server):
    """What `diagnose` makes of that, and of a backlog, is tested on exact times in test_client_spans.py."""
    with buffering_proxy(server.url) as proxy:
        trace = load_and_join(proxy.url, "buffered", number=3, gap_s=0.1)
    query = "SELECT c.ttft_ns > r.last_token_ns - r.start_ns FROM clients AS c JOIN _requests AS r USING (request_no)"
    assert list(trace.sql(query).iloc[:, 0]) == [True] * 3


def test_the_clients_own_backlog_is_recorded_as_its_delay_in_sending(load_and_join, server):
    trace = load_and_join(server.url, "late", "--max-in-flight", 1, number=4, gap_s=0)
    query = """
        SELECT clients.send_delay_ns
            >= sum(last_token_ns - start_ns) OVER (ORDER BY start_ns) - (last_token_ns - start_ns)
        FROM clients JOIN _requests USING (request_no)
    """
    assert list(trace.sql(query).iloc[:, 0]) == [True] * 4


def test_at_a_fixed_concurrency_that_many_are_open_and_each_is_due_when_there_is_room(cli, tmp_path):
    three_are_open = threading.Barrier(3)

    def answer(request):
        if request.method != "POST":
            return 404, {}, b""
        three_are_open.wait(60)
        return 200, {}, events(delta(content="a"), "[DONE]")

    options = ("--workload", workload(tmp_path, "r", 9, gap_s=1000), "--out", tmp_path / "client.jsonl")
    with http_stand_in(answer) as gateway:
        assert cli("load", "--url", gateway.url, "--model", "m", "--chat", "--concurrency", 3, *options).code == 0
    spans = read_spans(tmp_path / "client.jsonl")
    extents = [(int(span["startTimeUnixNano"]), int(span["endTimeUnixNano"])) for span in spans]
    assert max(sum(start <= moment < end for start, end in extents) for moment, _ in extents) == 3


def test_a_scenario_is_fitted_to_the_server(cli, server, tmp_path):
    flags = ("--scenario", "code", "--first", 3, "--out", tmp_path / "client.jsonl", "--json")
    result = cli("load", "--url", f"{server.url}/v1", "--api-key", KEY, *flags)
    assert result.json["statuses"] == {"ok": 3}
    assert "a decode step takes" in result.err


HANG = threading.Event()  # Never set.


def events(*items):
    for item in items:
        if isinstance(item, float):
            time.sleep(item)
        elif item is HANG:
            HANG.wait()
        else:
            yield f"data: {item if isinstance(item, str) else json.dumps(item)}\r\n\r\n".encode()


def delta(**content):
    return {"id": "theirs", "choices": [{"delta": content}]}


@pytest.fixture
def load_from(cli, tmp_path):
    def run(status, pieces, *flags):
        with http_stand_in(lambda r: (status, {}, pieces) if r.method == "POST" else (404, {}, b"")) as gateway:
            options = ("--workload", workload(tmp_path, "r", 1), "--out", tmp_path / "client.jsonl", *flags)
            result = cli("load", "--url", gateway.url, "--model", "m", "--chat", *options)
        (span,) = read_spans(tmp_path / "client.jsonl")
        return result, span, gateway.requests[-1]

    return run


def test_the_first_token_is_the_first_content(load_from):
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 4}}
    stream = events(delta(role="assistant", content=""), 0.2, delta(content="a"), delta(content="b"), usage, "[DONE]")
    _, span, sent = load_from(200, stream, "--header", "X-Team=a=b", "--no-ignore-eos")
    seen = attributes_of(span)
    offsets_ns = seen["tracekit.client.token_offsets_ns"]
    assert len(offsets_ns) == 2
    assert offsets_ns[0] > 0.2e9
    assert seen["gen_ai.response.id"] == "theirs"
    assert (sent.headers["traceparent"], sent.headers["x-team"]) == (f"00-{span['traceId']}-{span['spanId']}-01", "a=b")
    assert set(json.loads(sent.body)) == {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}


@pytest.mark.parametrize(
    ("status", "pieces", "outcome", "words"),
    [
        (429, b'{"error": {"message": "too many: secret"}}', "refused", "HTTP 429: too many"),
        (502, b"<html>secret</html>", "failed", "HTTP 502"),
        (200, b'{"choices": []}', "failed", "no server-sent events"),
        (200, [delta(content="a")], "failed", "ended early"),
        (200, [delta(content="a"), {"error": {"message": "secret"}}], "failed", "secret"),
        (200, ["[DONE]"], "failed", "no token"),
        (200, ["[1]"], "failed", "not in OpenAI's form"),
        (200, [delta(content="a"), HANG], "aborted", "gave up"),
    ],
)
def test_a_request_that_fails_gets_its_span_without_the_servers_words(load_from, status, pieces, outcome, words):
    flags = ("--timeout-s", 0.5) if outcome == "aborted" else ()
    result, span, _ = load_from(status, pieces if isinstance(pieces, bytes) else events(*pieces), *flags)
    assert (result.code, attributes_of(span)["tracekit.request.status"]) == (2, outcome)
    assert words in result.err
    assert "secret" not in json.dumps(span)


def test_a_server_that_cannot_be_used_is_named_and_no_file_is_replaced(cli, server, tmp_path):
    (out := tmp_path / "client.jsonl").write_text("kept")
    cases = {f"http://127.0.0.1:{free_port()}": "cannot reach", server.url: "--api-key", "127.0.0.1:1": "looks like"}
    for url, words in cases.items():
        result = cli("load", "--url", url, "--out", out)
        assert result.code == 2
        assert words in result.err
        assert out.read_text() == "kept"
    assert (
        "has no model 'typo'" in cli("load", "--url", server.url, "--api-key", KEY, "--model", "typo", "--out", out).err
    )
    clash = cli(
        "load", "--url", server.url, "--api-key", KEY, "--workload", workload(tmp_path, "r", 1), "--out", server.trace
    )
    assert out.read_text() == "kept"
    assert "another recording is writing to it" in clash.err


@pytest.mark.parametrize(
    ("owner", "report", "kept_ms"),
    [
        ("llamacpp", {"timings": {"prompt_ms": 1.5, "predicted_ms": 2, "cache_n": 0}}, {"prefill": 1.5, "decode": 2}),
        (
            "vllm",
            {"metrics": {"queue_time_ms": 3.0, "time_to_first_token_ms": 1.5, "generation_time_ms": None}},
            {"queue": 3, "prefill": 1.5},
        ),
        ("other", {"metrics": [1], "timings": {"prompt_ms": "soon", "predicted_ms": float("nan")}}, {}),
    ],
)
def test_the_servers_own_timings_are_kept(cli, tmp_path, owner, report, kept_ms):
    def answer(request):
        if request.method != "POST":
            return 200, {}, json.dumps({"data": [{"id": "m", "owned_by": owner}]}).encode()
        events = [{"choices": [{"text": "a", "finish_reason": "length"}]}, {"choices": [], **report}]
        return 200, {}, "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

    with http_stand_in(answer) as stand_in:
        flags = ("--workload", workload(tmp_path, "timed", 1), "--out", tmp_path / "client.jsonl")
        assert cli("load", "--url", stand_in.url, *flags).code == 0
    (seen,) = map(attributes_of, read_spans(tmp_path / "client.jsonl"))
    kept = {name: ns for name, ns in seen.items() if name.startswith("tracekit.client.server_")}
    assert kept == {f"tracekit.client.server_{stage}_ns": ms * 1e6 for stage, ms in kept_ms.items()}
    assert (stand_in.requests[-1].headers.get("connection") == "close") == (owner == "llamacpp")
