import pytest

from tests.support.paper import one_stall, prefill


@pytest.fixture(scope="module")
def stall_file(tmp_path_factory):
    return one_stall().write(tmp_path_factory.mktemp("stall") / "stall.jsonl")


def test_the_json_of_each_command_has_the_promised_fields(cli, stall_file, tmp_path):
    store = tmp_path / "store.duckdb"
    assert cli("ingest", stall_file, "--db", store, "--json").json == {"spans": 9}
    request = cli("requests", store, "--json").json[0]
    assert request.keys() >= {"request_id", "instance", "span_id", "status", "input_tokens", "output_tokens", "ttft_ns"}
    assert sum(request["phases_ns"].values()) == request["e2e_ns"]
    assert len(request["phases_ns"]) == 12
    assert cli("blame", store, "--json").json[0].keys() >= {
        "request_id",
        "interference_ns",
        "queue_delay_ns",
        "victims",
    }
    diagnosis = cli("diagnose", store, "--json").json
    assert diagnosis.keys() >= {"findings", "metrics", "problems", "cannot_tell"}
    assert diagnosis["findings"][0].keys() >= {"cause", "summary", "cost_ns", "evidence", "culprits", "advice"}
    assert (diagnosis["metrics"]["source"], diagnosis["metrics"]["statuses"]) == ("engine", {"ok": 2})
    assert cli("capacity", store, "--json").json["input_tokens_per_s"] == pytest.approx(100 / 0.025)
    assert cli("compare", store, stall_file, "--json").json["workload_changes"] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["diagnose"], "Request r1 (90 prompt tokens) froze 1 stream for 90.0 ms"),
        (["diagnose", "--slo-itl-ms", 50], "Within target: 50% (1 met, 1 missed)"),
        (["requests"], "interference ~90.0 ms"),
        (["requests", "--id", "r0"], "about 90.0 ms of it was the prompt of r1"),
        (["requests", "--id", "r1"], "It queued for 6.00 ms: 6.00 ms for the step already running"),
        (["blame"], "r1 90 1 ~90.0 ms"),
        (["capacity"], "Concurrent decodes"),
    ],
)
@pytest.mark.usefixtures("open_once")
def test_the_text_tells_the_story(cli, stall_file, arguments, words):
    assert words in cli(arguments[0], stall_file, *arguments[1:]).words


@pytest.mark.usefixtures("open_once")
def test_compare_always_shows_every_metric(cli, stall_file):
    shown = cli("compare", stall_file, stall_file).words
    for label in ("TTFT p99", "ITL p99", "end-to-end p99", "throughput"):
        assert label in shown


@pytest.mark.usefixtures("open_once")
def test_the_gate(cli, stall_file):
    assert cli("diagnose", stall_file, "--slo-ttft-ms", 100).code == 0
    assert cli("diagnose", stall_file, "--slo-ttft-ms", 100, "--fail-on-violation").code == 1
    assert cli("diagnose", stall_file, "--slo-ttft-ms", 110, "--fail-on-violation").code == 0


def test_ids_stay_text(cli, tmp_path):
    hostile = "[red]'); DROP TABLE spans;--\x1b[2J"
    paper = one_stall()
    paper.request(2, 0, 1, out=0, status="refused", request_id=hostile)
    shown = cli("requests", paper.write(tmp_path / "t.jsonl"), "--id", hostile).out
    assert r"[red]'); DROP TABLE spans;--\x1b[2J" in shown
    assert "\x1b" not in shown


def test_runs_in_one_store_can_be_compared(cli, tmp_path):
    later = one_stall(run="b", instance="b")
    later.request(2, 200, 210, queue=(200, 200))
    later.step(200, 210, prefill(2, 10))
    path = later.write(one_stall(run="a").write(tmp_path / "t.jsonl"))
    assert "--before-run: 'a', 'b'" in cli("compare", path, path).err
    changes = cli("compare", path, path, "--before-run", "a", "--after-run", "b", "--json").json["metrics"]
    ttft = next(change for change in changes if change["metric"] == "ttft_p50_ms")
    assert (ttft["before"], ttft["after"]) == ((12 + 107) / 2, 12)
    assert cli("diagnose", path, "--run", "b", "--baseline-run", "a", "--json").json["metrics"]["requests"] == 3


@pytest.mark.parametrize("command", ["diagnose", "requests", "blame"])
def test_an_id_cannot_change_the_direction_of_the_terminals_text(cli, tmp_path, command):
    characters = "\u202e\u2067\u200f\u061c"
    path = one_stall().write(tmp_path / "t.jsonl")
    path.write_text(path.read_text().replace('"r1"', f'"r{characters}1"'))
    out = cli(command, path).out
    for character in characters:
        assert character not in out
        assert ascii(character)[1:-1] in out
