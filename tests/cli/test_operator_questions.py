"""Who, where and when, asked of one hand-made fleet."""

import shutil

import pytest

import tracekit
from tests.support.paper import EPOCH_NS, Paper, decode, one_stall, prefill
from tracekit.cli.reports import show_groups
from tracekit.prediction.sampling import worst_and_usual
from tracekit.trace import connection

HOSTILE = "o'); DROP TABLE spans;--=1"
SETTINGS = {"token_budget": 99, "max_seqs": 8, "block_size": 4, "num_blocks": 99}


def replica(name, host, version, since_ms, number, step_ms):
    """A request every 100 ms, of two steps. Of every four, two are ann's, one is another's and one has no user."""
    paper = Paper(instance=name, chunked_prefill=True, prefix_caching=False, **SETTINGS)
    paper.resource |= {"host.name": host, "k8s.pod.name": f"pod-{name}", "service.version": version}
    for key in range(number):
        at, user = since_ms + 100 * key, ["ann", "ann", HOSTILE, None][key % 4]
        labels = {"user.id": user} if user else {}
        paper.request(key, at, at + 2 * step_ms, queue=(at, at), out=2, request_id=f"{name}-{key}", **labels)
        paper.step(at, at + step_ms, prefill(key, 10))
        paper.step(at + step_ms, at + 2 * step_ms, decode(key))
    return paper


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Version 1 serves from 14:13:20 UTC. Version 2, twice as slow, takes over after 4 s, on two replicas."""
    file = tmp_path_factory.mktemp("fleet") / "spans.jsonl"
    for one in [("a", "h1", "1", 0, 40, 10), ("b", "h2", "2", 4000, 32, 20), ("c", "h2", "2", 7200, 32, 20)]:
        replica(*one).write(file)
    return file


@pytest.fixture(scope="module")
def fleet(path):
    with tracekit.open(path) as trace:
        yield trace


@pytest.fixture(scope="module")
def ann(fleet):
    return fleet.select(where={"user.id": "ann", "service.version": 1})


def size(trace):
    return int(repr(trace).split()[-2])


@pytest.mark.parametrize(
    ("selection", "requests"),
    [
        ({"instance": "h2"}, 64),
        ({"instance": ["pod-a", "c"]}, 72),
        ({"where": "instance=h1"}, 40),
        ({"where": f"user.id={HOSTILE}"}, 26),
        ({"where": ["user.id=ann", f"user.id={HOSTILE}", "host.name=h1"]}, 30),
        ({"since": "14:13:21 UTC", "until": 2, "where": {"user.id": ["ann"]}}, 4),
        ({"since": "1s"}, 10),
    ],
)
def test_selecting(fleet, selection, requests):
    assert size(fleet.select(**selection)) == requests


def test_selecting_again_replaces_only_what_is_given_again(ann):
    assert size(ann.select(where={"service.version": 2})) == 32


@pytest.mark.parametrize(
    ("selection", "cause"),
    [
        ({"where": "user=ann"}, r"no request has the label 'user'; there are .*user\.id"),
        ({"where": "user.id=bob"}, "its values are ann, o'"),
        ({"where": "user.id"}, "LABEL=VALUE"),
        ({"instance": "h3"}, r"it has a \(pod-a on h1\), b"),
        ({"instance": "a", "since": 5}, r"on a, it has 40 arrivals, from 2026-09-2\d \d\d:\d\d:20\.0 to"),
        ({"since": 2, "until": 1}, "ends no later"),
        ({"since": 1, "since_s": 1}, "not both"),
    ],
)
def test_an_error_says_what_the_trace_holds(fleet, selection, cause):
    with pytest.raises(tracekit.TracekitError, match=cause):
        fleet.select(**selection)


def test_a_label_narrows_the_views_to_the_instances_that_served_it(ann):
    assert set(ann.sql("FROM steps").instance) == set(ann.sql("FROM instances").instance) == {"a"}
    assert ann.sql("FROM labels WHERE attribute = 'user.id'").value.tolist() == ["ann"] * 20
    assert ann.requests(by="instance")[["value", "requests", "ttft_p50_ms"]].values.tolist() == [["a", 20, 10]]


def test_a_replay_keeps_the_others_load_and_a_plan_says_that_it_does_not(ann):
    prediction = ann.whatif()
    assert prediction.metrics["requests"] == 20
    assert "also holds the 18 other requests" in prediction.warnings[0]
    assert "leaves out the 18 other requests" in ann.plan(slo_ttft_ms=100).warnings[0]
    ann.diagnose(test_advice=False)
    worst, _ = worst_and_usual(connection(ann), effort=20)
    assert worst.window.most_others >= (worst.window.until_ns - worst.window.since_ns) / 1e8


def test_a_refreshed_selection_finds_a_new_instance_on_its_host(path, tmp_path):
    growing = shutil.copy(path, tmp_path / "growing.jsonl")
    selected = tracekit.open(growing).select(instance="h1", where="user.id=ann")
    replica("d", "h1", "2", 20_000, 4, 10).write(growing)
    assert (size(selected), size(selected.refresh())) == (20, 22)


def test_a_failure_at_the_gateway_belongs_to_its_own_tenant(tmp_path):
    engine, client = replica("a", "h1", "1", 0, 4, 10), Paper(instance="client")
    file = engine.write(tmp_path / "t.jsonl")
    client.add("client_request", 0, 21, {"gen_ai.response.id": "a-0"})
    for at, user in [(50, "bob"), (900, "ann")]:
        failed = {"gen_ai.response.id": user, "tracekit.request.status": "refused", "user.id": user}
        client.add("client_request", at, at + 1, failed)
    db = connection(tracekit.open(client.write(file)).select(where="user.id=ann"))
    assert db.execute("SELECT count(*) FROM _outside_failures").fetchone() == (1,)


@pytest.mark.usefixtures("open_once")
def test_requests_by_a_label(cli, path, capsys):
    groups = cli("requests", path, "--by", "user.id", "--until", 4, "--json").json
    show_groups(groups, "user.id", {}, top=3)
    assert "(none) 10 0 25% 10.0 ms" in " ".join(capsys.readouterr().out.split())
    assert [(group["value"], group["requests"]) for group in groups] == [("ann", 20), (HOSTILE, 10), (None, 10)]
    assert (groups[0]["ttft_ms"]["p50"], groups[0]["tpot_ms"]["p99"], groups[0]["e2e_ms"]["p90"]) == (10, 10, 20)


@pytest.mark.usefixtures("open_once")
def test_the_table_is_sorted_and_names_instances(cli, path):
    words = cli("requests", path, "--sort", "decode", "--top", 1).words
    assert "b-0 10 2 20.0 ms 20.0 ms 40.0 ms" in words
    assert ":24.0 pod-b decode 20.0 ms" in words
    assert "choose from total, ttft" in cli("requests", path, "--sort", "size").err


def test_a_story_is_found_by_its_trace_and_says_where_when_and_what_it_did(cli, tmp_path):
    paper = one_stall()
    paper.resource["host.name"] = "node-1"
    paper.request(2, 30, 153, queue=(32, 142), **{"user.id": "ann"})
    paper.step(142, 152, prefill(2, 10))
    paper.child(0, "preempted", 142, 143, **{"tracekit.preemption.by": 1})
    for span in paper.spans:
        if span.name == "engine_step":
            span.attributes["tracekit.step.wait_reason"] = "adapters"
    file = paper.write(tmp_path / "t.jsonl")
    (culprit,) = cli("requests", file, "--id", f"00-{paper.roots[1].trace_id:032X}-{'1' * 16}-01", "--json").json
    assert (culprit["instance_name"], culprit["labels"]["host.name"]) == ("node-1", "node-1")
    assert culprit["start_ns"] == EPOCH_NS + 25_000_000
    assert "r1 arrived on node-1 at 2026-09-2" in culprit["story"][0]
    assert culprit["story"][-3:] == [
        "Its prompt stalled 1 stream, by about 90.0 ms in all.",
        "Requests in the queue waited about 90.0 ms in all behind its prompt.",
        "It displaced 1 request from the KV cache, for 1.00 ms in all.",
    ]
    story = tracekit.open(file).story("r2")
    assert "It had user.id=ann." in story
    assert "110 ms for room for its LoRA adapter" in story


@pytest.mark.usefixtures("open_once")
def test_a_deploy_shows_and_fails_the_gate(cli, path):
    result = cli("compare", path, "--at", "14:13:24 UTC", "--fail-if-worse", "--json")
    assert (result.code, result.json["gate"]["outcome"]) == (1, "worse")
    assert "Gate failed" in result.err
    assert result.json["verdict"].startswith("Better: none. Worse: TTFT p50")
    assert [side["instances"] for side in result.json["sides"].values()] == [["a"], ["b", "c"]]
    assert result.json["workload_changes"] == []
    assert "service.version: 1 to 2" in result.json["engine_changes"]


@pytest.mark.usefixtures("open_once")
def test_a_rollback_passes_the_gate(cli, path):
    sides = ["--before-where", "service.version=2", "--after-where", "service.version=1"]
    result = cli("compare", path, *sides, "--fail-if-worse")
    assert result.code == 0
    assert "Before: requests with service.version=2. After: requests with service.version=1." in result.words
    assert "Gate passed" in result.words


@pytest.mark.parametrize(("share", "code"), [(0.38, 0), (0.39, 1)])
@pytest.mark.usefixtures("open_once")
def test_a_share_within_target(cli, path, share, code):
    gate = ["--slo-ttft-ms", 15, "--fail-on-violation", "--within-target", share]
    result = cli("diagnose", path, *gate, "--no-test-advice", "--json")
    assert result.code == code
    assert "40 of 104 requests met the targets" in result.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compare", "give a second trace"),
        ("compare --after-since 3", "both sides"),
        ("compare --at 3 --after-since 4", "--at stands for"),
        ("diagnose --slo-ttft-ms 1 --within-target 0.9", "give that too"),
        ("diagnose --slo-ttft-ms 1 --fail-on-violation --within-target 99", "at most 1"),
        ("requests --id a-0 --by user.id", "either --id"),
        ("export --out t.csv --table spans --since 3", "a whole run at a time"),
    ],
)
@pytest.mark.usefixtures("open_once")
def test_flags_that_do_not_go_together(cli, path, arguments, cause):
    result = cli(*arguments.split(), path)
    assert (result.code, result.out) == (2, "")
    assert cause in result.err
