"""The official client, against a real server process."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
import requests

import instrumented_engine as ie
from instrumented_engine.server.stop_text import StopFilter
from tests.stack.conftest import AUTHORIZED, KEY, metrics_of, recorded
from tests.support.paper import attributes_of, read_spans
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of /v1/completions.

MODEL = "tiny-random"
HELLO = [{"role": "user", "content": "hello"}]
NOISE = {"model": MODEL, "max_tokens": 200, "temperature": 5, "seed": 3}


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


def post(server, body, route="completions", **options):
    data = body if isinstance(body, bytes) or not isinstance(body, dict) else json.dumps(body)
    return requests.post(f"{server.url}/v1/{route}", data, headers=AUTHORIZED | options.pop("headers", {}), **options)


def test_it_lists_its_model_and_only_health_needs_no_key(client, server):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    statuses = [requests.get(server.url + path).status_code for path in ("/health", "/v1/models", "/metrics")]
    assert statuses == [200, 401, 401]
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").completions.create(model=MODEL, prompt="hi")


def test_the_user_and_the_named_headers_become_labels_from_the_moment_of_arrival(server):
    cases = {
        "by-body": ({"user": "ann"}, {"x-other": "not named"}, "ann"),
        "by-gateway": ({"user": "ann"}, {"x-tenant": "Zoë".encode()}, "Zoë"),
        "by-refused": ({"user": "u" * 999, "max_tokens": 10**6}, {"x-tenant": ""}, "u" * 256),
        "by-nobody": ({"user": ""}, {}, None),
    }
    for name, (body, headers, _) in cases.items():
        post(server, {"prompt": "hi", "max_tokens": 1, **body}, headers={"x-request-id": name, **headers})
    recorded(server, *cases)
    spans = list(map(attributes_of, read_spans(server.trace)))
    for name, (_, _, user) in cases.items():
        assert [seen.get("user.id") for seen in spans if seen.get("gen_ai.response.id") == name] == [user] * 2
    assert "not named" not in server.trace.read_text()


def test_a_completion_is_what_the_engine_gives_in_process(client, tiny_model):
    with ie.Engine(tiny_model, ie.EngineConfig(num_blocks=32)) as engine:
        expected = engine.submit([5, 6, 7], ie.SamplingParams(max_tokens=200, temperature=5, seed=3)).result()
    answer = client.completions.create(prompt=[5, 6, 7], **NOISE)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (3, 200, 203)


def test_a_stream_has_the_same_text_in_whole_characters_and_ends_with_usage(client):
    whole = client.completions.create(prompt="héllo", **NOISE).choices[0].text
    *chunks, last = client.completions.create(
        prompt="héllo", stream=True, stream_options={"include_usage": True}, **NOISE
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole
    assert any(0x7F < ord(character) != 0xFFFD for character in whole), "no character spans two tokens"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 199 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 200)


def test_chat_streamed_and_not(client):
    message = client.chat.completions.create(messages=HELLO, **NOISE).choices[0].message
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    with client.chat.completions.stream(messages=parts, **NOISE) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
    assert (deltas[0].role, "".join(delta.content for delta in deltas)) == ("assistant", message.content)
    again = client.chat.completions.create(model=MODEL, messages=[*HELLO, message, *HELLO], max_completion_tokens=3)
    assert again.usage.completion_tokens == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_cut_off_and_the_span_counts_only_what_was_sent(client, server, stream):
    whole = client.completions.create(prompt="hi", **NOISE).choices[0].text
    stop, request_id = whole[40:43], f"stopped-{stream}"
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = client.completions.create(
        prompt="hi", stop=["never", stop], extra_headers={"x-request-id": request_id}, **options, **NOISE
    )
    chunks = list(answer) if stream else [answer]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == (whole.split(stop)[0], "stop")
    query = "SELECT status, finish_reason, output_tokens, (SELECT count(*) FROM tokens WHERE request_no = r.request_no)"
    (span,) = recorded(server, request_id).sql(f"{query} FROM requests r WHERE request_id = ?", [request_id]).values
    assert list(span) == ["ok", "stop", *[chunks[-1].usage.completion_tokens] * 2]


@pytest.mark.parametrize(
    ("pieces", "sent"),
    [(["a<", "/", "s>b"], ["a", "", ""]), (["<", "<", "/x"], ["", "<", "</x"]), (["x</s>y</s>"], ["x"])],
)
def test_text_is_held_back_only_while_it_could_begin_a_stop_string(pieces, sent):
    assert list(map(StopFilter(["</s>"]).feed, pieces)) == sent


def test_cached_tokens_are_reported_and_a_salt_keeps_them_apart(client):
    def cached(salt):
        answer = client.completions.create(model=MODEL, prompt=[9] * 40, max_tokens=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_the_callers_trace_and_id_are_kept(client, server):
    trace_id, parent_id = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    headers = {"traceparent": f"00-{trace_id}-{parent_id}-00", "x-request-id": "mine"}
    response = client.completions.with_raw_response.create(model=MODEL, prompt="hi", extra_headers=headers)
    assert response.parse().id == response.headers["x-request-id"] == "mine"
    trace = recorded(server, "mine")
    assert list(trace.sql("FROM spans WHERE name = 'request' AND trace_id = ?", [trace_id]).parent_span_id) == [
        parent_id
    ]
    request = trace.requests().set_index("request_id").loc["mine"]
    assert request.unexplained_ns == 0
    assert request.frontend_ns > 0
    assert request.delivery_ns > 0


@pytest.mark.parametrize(
    ("body", "status", "param", "words"),
    [
        (b"{", 400, None, "not valid JSON"),
        (b"[" * 100_000, 400, None, "not valid JSON"),
        (b"[]", 400, None, "JSON object"),
        ({}, 400, "prompt", "required"),
        ({"prompt": ""}, 400, None, "empty"),
        ({"prompt": "\ud800"}, 400, ..., ""),
        ({"prompt": ["a", "b"]}, 400, "prompt", "one prompt"),
        ({"prompt": [1, 256]}, 400, None, "not a token id"),
        ({"prompt": [1, 2.5]}, 400, "prompt.1", "integer"),
        ({"prompt": "a", "n": 2}, 400, "n", "except as null or 1"),
        ({"prompt": "a", "logprobs": 0}, 400, "logprobs", "does not support"),
        ({"prompt": "a", "made_up": 1}, 400, "made_up", "does not support"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens", "greater than"),
        ({"prompt": "a", "temperature": float("nan")}, 400, "temperature", "finite"),
        ({"prompt": "a", "stop": [""]}, 400, "stop.0", "at least 1"),
        ({"prompt": "a", "model": "other"}, 404, "model", MODEL),
        ({"prompt": "a", "max_tokens": 10**30}, 400, None, "context of 8192"),
        ({"prompt": "a" * 500_000}, 400, None, "far longer"),
        ({"prompt": "a" * 2**20}, 413, None, "limit of 1,048,576 bytes"),
        (iter([b" " * 2**19] * 3), 413, None, "limit"),
    ],
    ids=lambda item: ascii(item)[:30] if isinstance(item, (bytes, dict)) else "",
)
def test_what_cannot_be_served_is_refused_in_openais_shape(server, body, status, param, words):
    response = post(server, body)
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]
    assert param is ... or error["param"] == param


def test_openais_harmless_fields_are_taken_and_a_top_p_of_0_is_greedy(client):
    labels = {"metadata": {"team": "a"}, "prompt_cache_key": "k", "safety_identifier": "u", "service_tier": "auto"}
    options = {"model": MODEL, "messages": HELLO, "max_tokens": 9}
    stream = client.chat.completions.create(
        **options,
        **labels,
        top_p=0,
        parallel_tool_calls=False,
        stream=True,
        stream_options={"include_obfuscation": False},
    )
    greedy = client.chat.completions.create(**options, temperature=0).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == greedy


def test_options_that_ask_for_nothing_are_taken_and_other_routes_are_not(server):
    neutral = {"n": 1, "logprobs": None, "repetition_penalty": 1.0, "presence_penalty": 0, "user": "me", "stop": None}
    assert post(server, {"prompt": "a", **neutral}).status_code == 200
    assert post(server, {}, "embeddings").json()["error"]["code"] == "unknown_url"
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]
    assert post(server, {"messages": image}, "chat/completions").status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks_and_gets_its_spans(server, stream):
    body = json.dumps({"prompt": "hi", "max_tokens": 8000, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nX-Request-Id: left-{stream}\r\n"
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: metrics_of(server.url)["tracekit_kv_blocks_used"] > 0)
    request = recorded(server, f"left-{stream}").requests().set_index("request_id").loc[f"left-{stream}"]
    assert request.status == "aborted"
    assert 0 < request.output_tokens < 8000
    assert metrics_of(server.url)["tracekit_kv_blocks_used"] == 0


def test_a_full_queue_gets_429_and_a_span(server):
    def stream(_):
        return post(server, {"prompt": "hi", "max_tokens": 8000, "stream": True}, stream=True)

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        held = [stack.enter_context(response) for response in pool.map(stream, range(48))]
        refused = post(server, {"prompt": "hi"}, headers={"x-request-id": "one-too-many"})
        wait_until(lambda: metrics_of(server.url)["tracekit_requests_waiting"] >= 40)
    assert {response.status_code for response in held} == {200}
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    statuses = recorded(server, "one-too-many").sql("FROM requests WHERE request_id = 'one-too-many'").status
    assert list(statuses) == ["refused"]
    wait_until(lambda: metrics_of(server.url)["tracekit_kv_blocks_used"] == 0)


def test_metrics_count_each_request(client, server):
    before = metrics_of(server.url)
    client.completions.create(model=MODEL, prompt="abc", max_tokens=5)
    after = metrics_of(server.url)
    histograms = ("time_to_first_token", "time_per_output_token", "request_duration")
    names = [*(f"gen_ai_server_{name}_seconds_count" for name in histograms), "tracekit_tokens_total"]
    assert [after[name] - before.get(name, 0) for name in names] == [1, 1, 1, 8]
    assert {"tracekit_preemptions_total", "tracekit_kv_usage", "tracekit_requests_running"} <= after.keys()
