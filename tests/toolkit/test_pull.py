"""`tracekit pull`, against stand-ins. tests/stack/test_real_pull.py has a real Jaeger and ClickHouse."""

import base64
import json
import time

import pytest

import tracekit
from tests.support import backends
from tests.support.backends import Jaeger, Tempo, asked
from tests.support.fleets import Fleet, Sent, traffic
from tests.support.paper import EPOCH_NS, Paper, lone_request, one_stall
from tests.support.pulled import SHAPES, around, assert_same_diagnosis, assert_same_spans, write_run
from tests.support.servers import free_port, http_stand_in
from tests.support.thorough import only_some
from tests.support.traces import as_read
from tracekit.formats import flat_spans
from tracekit.transport.pull.client import Client
from tracekit.transport.pull.searching import Found, Searcher
from tracekit.transport.pull.window import SECOND_NS, Window, window_of

STAND_INS = {
    "Jaeger v1": (Jaeger, 2000),
    "Jaeger v3": (lambda spans, **options: Jaeger(spans, version=3, **options), 2000),
    "Tempo": (Tempo, 0),
    "older Tempo": (lambda spans, **options: Tempo(spans, has_v2=False, **options), 0),
}
SECRET = "s3cret-of-ours"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "pulled" / "spans.jsonl"


@pytest.fixture
def pull(cli, out):
    def run(answer, *flags):
        with http_stand_in(answer) as server:
            result = cli("pull", server.url, "--out", out, "--retry-s", 1, "--json", *flags)
        result.requests = server.requests
        return result

    return run


@pytest.fixture
def stall(stall_file):
    return backends.read(stall_file)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Two replicas for a minute. One request outlives the lead-in, and a burst at 35 s fills the slots of replica 0."""
    sent = [*traffic(1.5, 60), Sent(5000, output=2600, replica=1), *(Sent(35_000 + n, replica=0) for n in range(24))]
    path = Fleet(replicas=2, slots=4).run(sent).write(tmp_path_factory.mktemp("fleet") / "paper.jsonl")
    spans = backends.read(path)
    for one in spans:
        if one.span["name"] == "engine_step":  # As engines do, many to a trace.
            step_id = backends.plain(one.span)["tracekit.step.id"]
            one.span["traceId"] = f"{one.resource['service.instance.id'][-1]}f{step_id // 100:030x}"
    return backends.write(path.with_name("fleet.jsonl"), spans), spans


def seconds(since_s, until_s):
    return {"since": str(EPOCH_NS + since_s * SECOND_NS), "until": str(EPOCH_NS + until_s * SECOND_NS)}


def flags_of(window):
    return "--since", window["since"], "--until", window["until"]


@pytest.mark.parametrize("case", only_some([(name, shape) for name in STAND_INS for shape in SHAPES], 4), ids=", ".join)
def test_what_is_pulled_is_what_was_sent(pull, out, tmp_path, case):
    name, shape = case
    spans, (stand_in, within_ns) = write_run(shape, tmp_path / "run.jsonl"), STAND_INS[name]
    result = pull(stand_in(spans), *around(spans))
    assert (result.code, result.err, result.json["spans"], result.json["is_whole"]) == (0, "", len(spans), True)
    assert_same_spans(out, spans, within_ns)


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_of_text_get_their_types_back(out, tmp_path, shape):
    spans = write_run(shape, tmp_path / "run.jsonl")
    rows = json.loads(json.dumps([backends.clickhouse_row(one) for one in spans]))
    out.parent.mkdir()
    out.write_text(json.dumps(flat_spans.request_of(map(flat_spans.from_clickhouse, rows))))
    assert_same_spans(out, spans, within_ns=0)


def test_spans_that_ended_together_still_do_in_microseconds(pull, out):
    """SGLang's last chunk would otherwise be a step of its own."""
    paper = Paper()
    paper.request(0, 0.0009, 9.0001)
    paper.child(0, "queue", 1.0000, 9.0001)
    spans = backends.read(paper.write(out.parent.with_name("run.jsonl")))
    for version in (1, 3):
        assert pull(Jaeger(spans, version), *around(spans)).code == 0
        assert {one.end_ns for one in backends.read(out)} == {(EPOCH_NS + 9_000_100) // 1000 * 1000}


@pytest.mark.parametrize("name", only_some(["Jaeger v1", "Jaeger v3", "Tempo"], 3))
def test_a_window_is_diagnosed_as_that_part_of_the_file_is(pull, out, fleet, name):
    (path, spans), window = fleet, seconds(30, 36)
    result = pull(STAND_INS[name][0](spans, cap=30), *flags_of(window))
    assert result.json["is_whole"] and result.json["spans"] < 0.7 * len(spans)
    expected = tracekit.open(path).select(**window).diagnose()
    assert [finding.cause for finding in expected.findings][:1] == ["uneven_routing"]
    found = assert_same_diagnosis(out, expected, cost_share=0.01)
    assert any("what was not pulled" in line for line in found.cannot_tell)
    outputs = (backends.plain(one.span).get("gen_ai.usage.output_tokens") for one in backends.read(out))
    assert 2600 in outputs


@pytest.mark.thorough
def test_two_pulls_are_read_together_and_other_spans_undo_their_windows(pull, out, fleet):
    path, spans = fleet
    for number, window in enumerate([seconds(14, 18), seconds(52, 56)]):
        assert pull(Tempo(spans), *flags_of(window)).code == 0
        out.rename(out.with_name(f"{number}.jsonl"))
    arrivals_s = [(one.start_ns - EPOCH_NS) / 1e9 for one in spans if one.span["name"] == "request"]
    both = as_read(out.parent)
    assert (both.metrics["requests"], both.problems) == (sum(14 <= s < 18 or 52 <= s < 56 for s in arrivals_s), [])
    out.write_bytes(path.read_bytes())
    assert as_read(out.parent).metrics["requests"] == len(arrivals_s)


@pytest.mark.parametrize("name", only_some(STAND_INS, 4))
def test_a_trace_id_brings_its_request_and_who_shared_its_steps(pull, out, stall_file, name):
    spans = backends.read(one_stall(instance="another").write(stall_file))
    victim = spans[0].span["traceId"]
    result = pull(STAND_INS[name][0](spans), "--trace-id", victim.lstrip("0").upper())
    assert (result.code, result.json["spans"]) == (0, len(spans) // 2)
    trace = tracekit.open(out)
    assert list(trace.requests().request_id) == ["r0"]
    assert trace.sql("SELECT round(ns / 1e6) AS ms, culprit_no FROM stalls").values.tolist() == [[90, 2]]
    unknown = pull(STAND_INS[name][0](spans), "--trace-id", "f" * 32)
    assert unknown.code == 2 and "no such trace" in unknown.err


def test_a_sampled_backend_gives_a_trace_without_steps_its_own_ledger(pull, out):
    spans = backends.read(lone_request().write(out.parent.with_name("run.jsonl")))
    assert pull(Jaeger(spans), "--trace-id", spans[0].span["traceId"]).code == 0
    assert as_read(out).metrics["ttft_ms"]["p50"] == pytest.approx(22, abs=0.01)


@pytest.mark.parametrize("name", ["Jaeger v1", "Jaeger v3", "Tempo"])
def test_the_backend_filters_and_a_users_text_stays_text(pull, out, tmp_path, name):
    odd = 'a" || name != "\\ }&x=\'é'
    for number, (service, pod) in enumerate([(odd, odd), (odd, "other"), ("llm", odd)]):
        paper = one_stall(instance=f"engine-{number}")
        paper.resource |= {"service.name": service, "k8s.pod.name": pod}
        spans = backends.read(paper.write(tmp_path / "run.jsonl"))
    stand_in, answers = STAND_INS[name][0](spans), []

    def answer(request):
        answers.append((reply := stand_in(request))[2])
        return reply

    assert pull(answer, *around(spans), "--service", odd, "--resource", f"k8s.pod.name={odd}").code == 0
    assert {one.resource["service.instance.id"] for one in backends.read(out)} == {"engine-0"}
    assert not any(b"engine-1" in one or b"engine-2" in one for one in answers)


def test_other_services_traces_are_left_where_they_are(pull, out, stall):
    web = Paper()
    web.resource = {"service.name": "web"}
    web.add("request", 0, 5, {"http.route": "/"})
    spans = backends.read(web.write(out.parent.with_name("web.jsonl")))
    assert pull(Jaeger(stall + spans), *around(stall)).json["spans"] == len(stall)
    assert "has no LLM request in the service web" in pull(Jaeger(spans), *around(spans), "--service", "web").err
    assert "no service 'llm'; it has web" in pull(Jaeger(spans), *around(spans), "--service", "llm").err


@pytest.mark.parametrize("cap", [None, 5, 37])
@pytest.mark.parametrize("order", [min, max, hash])
def test_a_search_is_split_until_it_is_whole_whatever_it_keeps(cap, order):
    starts_ns = {f"t{n}": 10**15 + n * n * 1000 for n in range(500)}
    keys = {min: starts_ns.get, max: lambda name: -starts_ns[name], hash: lambda name: starts_ns[name] * 7919 % 1009}
    sizes = []

    def search(window, limit):
        inside = sorted((name for name, ns in starts_ns.items() if window[0] <= ns < window[1]), key=keys[order])
        sizes.append(len(kept := inside[: min(limit, cap or limit)]))
        return Found(dict.fromkeys(kept), [starts_ns[name] for name in kept])

    searcher = Searcher(limit=100, resolution_ns=1000)
    assert dict(searcher.all_in(Window(0, 2 * 10**15), search)).keys() == starts_ns.keys()
    assert searcher.cut == []
    assert sum(sizes) < 5 * len(starts_ns)


@pytest.fixture
def crowd(tmp_path):
    """More requests at one instant than any search is asked for."""
    paper = Paper()
    for key in range(110):
        paper.request(key, 0 if key < 105 else 3000 + key, 5000, out=0, status="aborted")
    return backends.read(paper.write(tmp_path / "crowd.jsonl"))


@pytest.mark.thorough
def test_a_crowd_at_one_instant_is_asked_for_with_a_higher_limit(pull, crowd):
    assert pull(Jaeger(crowd), *around(crowd)).json["spans"] == 110
    assert pull(Tempo(crowd, most=200), *around(crowd)).json["spans"] == 110


@pytest.mark.parametrize("make", only_some([lambda s: Jaeger(s, cap=20), lambda s: Tempo(s, most=20)]))
def test_what_cannot_be_made_whole_is_said_then_and_in_every_diagnosis(pull, out, crowd, make):
    result = pull(make(crowd), *around(crowd))
    assert (result.code, result.json["is_whole"]) == (0, False)
    assert "is not whole. The backend capped" in result.err
    assert "cut short by the backend's limit" in " ".join(as_read(out).problems)


def test_a_trace_over_tempos_size_limit_is_said_to_be_partial(pull, stall):
    large = stall[0].span["traceId"]
    result = pull(Tempo(stall, too_large=[large]), *around(stall))
    assert result.json["shortfalls"] == [f"The backend gave only part or none of 1 trace, such as {large}."]


@pytest.mark.parametrize(
    ("variables", "header", "sent"),
    [
        ({"TOKEN": SECRET}, "authorization", f"Bearer {SECRET}"),
        (
            {"USER": "me", "PASSWORD": SECRET},
            "authorization",
            "Basic " + base64.b64encode(b"me:" + SECRET.encode()).decode(),
        ),
        ({"HEADERS": f"X-Scope-OrgID=1,X-Key={SECRET}%2C"}, "x-key", f"{SECRET},"),
    ],
)
def test_credentials_reach_the_backend_and_nothing_else(pull, out, stall, monkeypatch, variables, header, sent):
    for name, text in variables.items():
        monkeypatch.setenv(f"TRACEKIT_PULL_{name}", text)
    (netrc := out.parent.with_name("netrc")).write_text("machine 127.0.0.1 login other password other")
    monkeypatch.setenv("NETRC", str(netrc))
    results = [pull(Jaeger(stall), *around(stall))]
    assert {request.headers[header] for request in results[0].requests} == {sent}
    for status in (200, 400, 401, 503):
        echo = (status, {"retry-after": "5"}, f"bad credentials: {sent}".encode())
        results.append(pull(lambda _, echo=echo: echo, *around(stall), "--backend", "tempo"))
        assert results[-1].code == 2 and "bad credentials" in results[-1].err
    with http_stand_in(Jaeger(stall)) as other:
        results.append(pull(lambda _: (302, {"location": f"{other.url}/login?key={SECRET}"}, b""), *around(stall)))
    assert other.requests == [] and f"redirects to {other.url}/login," in results[-1].err
    said = out.read_text() + "".join(result.out + result.err for result in results)
    assert SECRET not in said and sent.split()[-1] not in said


@pytest.mark.parametrize(
    ("header", "repeated"),
    [
        (f"Authorization=ApiKey%20{SECRET}", SECRET),
        (f"Cookie=theme=dark;session={SECRET}", SECRET),
        ("Authorization=Basic%20" + base64.b64encode(f"me:{SECRET}".encode()).decode(), SECRET),
        (f"X-Key={SECRET}/+", f"{SECRET}%2F%2B"),
    ],
)
def test_a_part_of_a_credential_is_blanked_too(pull, monkeypatch, header, repeated):
    monkeypatch.setenv("TRACEKIT_PULL_HEADERS", header)
    result = pull(lambda _: (401, {}, f"bad key {repeated}".encode()), "--since", "5m", "--backend", "tempo")
    assert "bad key ***)" in result.err


def test_a_password_with_a_slash_is_not_taken_for_a_port_and_a_path():
    with pytest.raises(tracekit.TracekitError, match="no user, password or query"):
        Client(f"http://localhost:12/{SECRET}@127.0.0.1")


def test_errors_beside_jaegers_results_are_not_searched_around(pull, stall):
    def with_error(**error):
        def answer(request):
            status, headers, body = Jaeger(stall)(request)
            errors = [{"msg": "shard failed", **error}] * ("operation" in asked(request)[1])
            return status, headers, json.dumps(json.loads(body) | {"errors": errors}).encode()

        return pull(answer, *around(stall))

    failed, partial = with_error(), with_error(traceID="1")
    assert failed.code == 2 and "shard failed" in failed.err
    assert partial.json["shortfalls"] == [f"The backend gave only part or none of 1 trace, such as {1:032}."]


def test_traces_that_are_found_but_not_given_are_not_said_to_be_absent(pull, stall):
    result = pull(
        lambda request: (404, {}, b"") if "/traces/" in request.path else Tempo(stall)(request), *around(stall)
    )
    assert result.code == 2 and "but may have some. The backend gave only part or none of" in result.err


def test_a_filter_that_leaves_out_a_traces_own_steps_is_refused(pull, out, stall):
    trace_id = next(one.span["traceId"] for one in stall if one.span["name"] == "request")
    result = pull(Jaeger(stall), "--trace-id", trace_id, "--resource", "k8s.pod.name=other")
    assert result.code == 2 and "has no request with k8s.pod.name=other" in result.err and not out.exists()


def test_a_failure_is_retried_and_then_leaves_the_earlier_file(pull, out, stall):
    jaeger, failures = Jaeger(stall), [(503, {}, b"busy"), (429, {"retry-after": "0"}, b"slow down")]
    assert pull(lambda request: failures.pop() if failures else jaeger(request), *around(stall)).code == 0
    earlier = out.read_bytes()
    for failure, words in [
        ((500, {}, b"storage is down"), "HTTP 500: storage is down"),
        ((200, {}, b'{"data": [{"traceID"'), "did not answer with a JSON object"),
        ((200, {}, b'{"data": [{"spans": [{}], "processes": {}}]}'), "cannot read an answer"),
    ]:

        def answer(request, failure=failure):
            return failure if asked(request)[1].get("operation") == "engine_step" else jaeger(request)

        result = pull(answer, *around(stall))
        assert result.code == 2 and words in result.err
        assert [file.read_bytes() for file in out.parent.iterdir()] == [earlier]


def test_clickhouses_error_after_its_first_rows_fails_the_pull(pull, out):
    rows = b'{"name":"Timestamp","type":"DateTime64(9)"}\nCode: 241. DB::Exception: Memory limit exceeded\n'
    result = pull(lambda _: (200, {}, rows), "--since", "1h", "--backend", "clickhouse", "--table", "otel.spans")
    assert result.code == 2 and "Memory limit exceeded" in result.err and not out.exists()


def test_only_an_earlier_pull_is_overwritten(cli, stall, stall_file, tmp_path):
    with http_stand_in(Tempo(stall)) as server:
        for _ in range(2):
            result = cli("pull", server.url, *around(stall), "--out", tmp_path / "pulled.jsonl.gz")
            assert "Wrote 9 spans from Tempo" in result.words and "tracekit diagnose" in result.out
        assert "would be overwritten" in cli("pull", server.url, *around(stall), "--out", stall_file).err
    assert len(backends.read(stall_file)) == len(backends.read(tmp_path / "pulled.jsonl.gz")) == 9


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["URL"], "give --since"),
        (["URL", "--since", "90"], "has no unit"),
        (["URL", "--since", "yesterday"], "cannot read --since"),
        (["URL", "--since", "5m", "--until", "10m"], "the window is empty"),
        (["URL", "--trace-id", "req-17"], "hex digits"),
        (["URL", "--since", "5m", "--resource", "pod"], "NAME=VALUE"),
        (["URL", "--since", "5m", "--backend", "zipkin"], "must be one of jaeger"),
        (["URL", "--since", "5m", "--backend", "clickhouse", "--table", "a; SELECT 1"], "DATABASE.TABLE"),
        (["URL", "--since", "5m"], "is none of Jaeger"),
        (["CLOSED", "--since", "5m"], "Connection refused"),
        (["WITH_PASSWORD", "--since", "5m"], "Credentials go in"),
        (["WITH_QUERY", "--since", "5m"], "Credentials go in"),
        (["spans.jsonl", "--since", "5m"], "looks like http://"),
    ],
)
def test_bad_input_is_named(cli, out, arguments, words):
    with http_stand_in(lambda _: (200, {}, b"<html>Welcome</html>")) as server:
        urls = {
            "URL": server.url,
            "CLOSED": f"http://127.0.0.1:{free_port()}",
            "WITH_PASSWORD": server.url.replace("//", f"//me:{SECRET}@"),
            "WITH_QUERY": f"{server.url}/?password={SECRET}",
        }
        result = cli("pull", *(urls.get(one, one) for one in arguments), "--out", out)
    assert result.code == 2 and words in result.err and SECRET not in result.err
    assert not out.exists()


def test_times_count_back_from_the_present(monkeypatch):
    now_ns = 1_790_000_000 * SECOND_NS  # 14:13:20 UTC.
    monkeypatch.setattr(time, "time_ns", lambda: now_ns)
    assert window_of("15m", None) == (now_ns - 900 * SECOND_NS, now_ns)
    assert window_of("14:14 UTC", "14:13 UTC") == (now_ns - 86_360 * SECOND_NS, now_ns - 20 * SECOND_NS)
