"""The watcher from spans to events, on simulated replicas. Times are in seconds."""

import gzip
import json
import shlex

import pytest

import tracekit
from benchmarks.arrivals import Arrivals, append, watcher_of
from benchmarks.simulation import Costs, Simulation, make_limits
from benchmarks.steady_loads import write_load
from tests.conftest import ROOT
from tests.support.fleets import Fleet, at_s, traffic
from tests.support.paper import EPOCH_NS, Paper, copy_without, one_stall
from tests.support.thorough import only_some
from tracekit.diagnosis.targets import Targets
from tracekit.formats.workloads.request import Request
from tracekit.transport.watch import examining, judge
from tracekit.transport.watch.roster import Wanted

S = 10**9


def throttled(since_s, until_s, length_s, replicas=2, per_s=3):
    """Steps take about 50 ms, and on the last replica four times as long for a while."""

    def step_ms(replica, now_s, _, sound_ms):
        return 4 * sound_ms * (4 if replica == replicas - 1 and since_s <= now_s < until_s else 1)

    return Fleet(replicas, slots=64, step_ms=step_ms).run(traffic(per_s * replicas, length_s))


def judged_once(trace, state, **brief):
    with watcher_of(trace, state, events := [], **brief) as watcher:
        watcher.catch_up(is_final=True)
        assert watcher.judge.effort.failures == 0
    return events


def story(events):
    return [(event["event"], event["cause"], *event["instance_names"]) for event in events]


@pytest.fixture(scope="module")
def throttle_file(tmp_path_factory):
    return throttled(40, 60, 130).write(tmp_path_factory.mktemp("throttle") / "spans.jsonl")


@pytest.fixture(scope="module")
def followed(throttle_file, tmp_path_factory):
    """One replica lags by 8 s, the other's spans all come twice, and the watcher is restarted after every piece."""
    arrivals, folder, events = Arrivals(throttle_file), tmp_path_factory.mktemp("followed"), []
    (spans := folder / "spans").mkdir()
    for now_s in (47, 61, 66, 140):
        append(spans / "late.jsonl", arrivals.take(EPOCH_NS + (now_s - 8) * S, 0))
        lines = arrivals.take(EPOCH_NS + now_s * S, 1)
        append(spans / "prompt.jsonl", lines)
        append(spans / f"again-{now_s}.jsonl.gz", gzip.compress(lines.replace(b'"spans":', b'"spans": ')))
        with watcher_of(spans, folder / "state", events) as watcher:
            watcher.catch_up()
    return events


def test_a_slowdown_is_told_once_as_it_opens_and_once_as_it_closes(followed):
    assert story(followed) == [("opened", "slow_period", "node-1"), ("closed", "slow_period", "node-1")]
    opened, closed = followed
    assert (opened["id"], opened["instances"], closed["ending"]) == (closed["id"], ["id-1"], "recovered")
    assert (at_s(opened["start_ns"]), at_s(closed["end_ns"])) == pytest.approx((40, 60), abs=2)
    assert at_s(opened["as_of_ns"]) < 60
    assert "4.0 times" in opened["summary"]
    assert "node-1" in opened["advice"]


@pytest.mark.thorough
def test_the_answer_is_the_same_from_a_lake_that_has_it_all_at_once(followed, throttle_file, tmp_path):
    tracekit.ingest(throttle_file, lake=tmp_path / "lake")
    with watcher_of(tmp_path / "lake", tmp_path / "state", events := []) as watcher:
        watcher.catch_up()
    assert events == followed


def test_an_event_that_could_not_be_told_is_told_by_the_next_run(tmp_path):
    class Closed(list):
        def append(self, _):
            raise BrokenPipeError

    path = Fleet(slots=2).run(traffic(9, 8)).write(tmp_path / "spans.jsonl")
    with pytest.raises(BrokenPipeError), watcher_of(path, tmp_path / "state", Closed()) as watcher:
        watcher.catch_up(is_final=True)
    path.write_bytes(b"")
    assert story(judged_once(path, tmp_path / "state")) == [("opened", "queueing", "node-0")]


def engine_run(seconds, **options):
    """The engine's own loop, with streams of 20 s: at any moment a third of the last minute's requests are open."""
    workload = [Request(arrival_ns=n * S // 2, input_tokens=50, output_tokens=200) for n in range(2 * seconds)]
    return Simulation(make_limits(**{"max_seqs": 64} | options), Costs(step_ns=50e6)).run(workload)


@pytest.mark.parametrize(
    ("max_seqs", "expected"), [(64, []), pytest.param(4, ["queueing"], marks=pytest.mark.thorough)]
)
def test_open_requests_raise_no_alarm_unless_they_have_already_waited_long(tmp_path, max_seqs, expected):
    whole = engine_run(30, max_seqs=max_seqs).write(tmp_path / "whole.jsonl", "changes")
    arrivals = Arrivals(whole)
    append(path := tmp_path / "spans.jsonl", arrivals.take(arrivals.first_ns + 24 * S))
    events = judged_once(path, tmp_path / "state", targets=Targets(ttft_ms=4000, tpot_ms=200))
    assert [event["cause"] for event in events] == expected


@pytest.mark.thorough
def test_spans_that_went_missing_raise_no_alert(tmp_path):
    whole = throttled(0, 0, 50, replicas=1, per_s=6).write(tmp_path / "whole.jsonl")

    def is_lost(span):
        return span["name"] == "engine_step" and 15 < at_s(int(span["endTimeUnixNano"])) < 40

    assert judged_once(copy_without(whole, tmp_path / "spans.jsonl", is_lost), tmp_path / "state") == []


def test_hours_of_replicas_coming_and_going_leave_little_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(judge.Examiner, "examine", lambda *_: examining.Outcome([], set()))
    (spans := tmp_path / "spans").mkdir()
    with watcher_of(spans, tmp_path / "state", []) as watcher:
        for life in range(6):
            paper = Paper(instance=f"life-{life}")
            for key in range(240):
                paper.request(key, start_ms := life * 1_200_000 + key * 5000, start_ms + 100)
            paper.add("request", 6e12, 6e12, {"tracekit.request.key": 999})
            paper.write(spans / f"{life}.jsonl")
            watcher.catch_up()
        assert [one.id for one in watcher.state.replicas.values()] == ["life-5"]
        assert at_s(max(watcher.watermarks.newest_ns.values())) == pytest.approx(7200, abs=10)
    assert len(list((tmp_path / "state" / "spool").iterdir())) <= 2


def test_the_command_tells_once_and_what_it_suggests_gives_the_same_cause(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    (spans := tmp_path / "my spans").mkdir()
    sent = traffic(9, 8, replica=0, labels={"user.id": "a"}) + traffic(9, 8, replica=1)
    Fleet(2, slots=2, resources={0: {"host.name": "$(reboot) -x"}}).run(sent).write(spans / "spans.jsonl")
    flags = ("--once", "--where", "user.id=a", "--instance", "id-0", "--slo-ttft-ms", 500)
    (event,) = map(json.loads, cli("watch", spans, *flags).out.splitlines())
    assert story([event]) == [("opened", "queueing", "$(reboot) -x")]
    assert "reboot" not in event["command"]
    diagnosis = cli(*shlex.split(event["command"])[1:], "--no-test-advice", "--json").json
    assert diagnosis["findings"][0]["cause"] == "queueing"
    again = cli("watch", spans, *flags)
    assert (again.code, again.out, "Going on from" in again.err) == (0, "", True)
    assert [path.name for path in spans.iterdir()] == ["spans.jsonl"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("missing", "does not exist"),
        ("- ", "a pipe cannot be watched"),
        ("spans", "holds 2 runs; choose one with --run: 'one', 'two'"),
        ("spans --run three", "no run named 'three'; it has 'one', 'two'"),
        ("spans --all-runs --instance nobody", "no instance, pod or host 'nobody'; it has 'engine-0'"),
        ("spans --since noon", "cannot read 'noon' as a time"),
        ("spans --run one --since 2026-10-01", "no LLM requests from --since on"),
        ("spans --state spans", "a folder of its own"),
        ("spans --state .", "holds other files"),
        ("spans --webhook hooks/SECRET", "must be a URL"),
        ("empty", "holds no LLM requests"),
        pytest.param("spans --run one --where user.id=x", "has user.id=x", marks=pytest.mark.thorough),
    ],
)
def test_bad_input(cli, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    for folder in ("spans", "empty"):
        (tmp_path / folder).mkdir()
    for run in ("one", "two"):
        one_stall(run=run).write(tmp_path / "spans" / "spans.jsonl")
    result = cli("watch", "--once", "--state", "state", *flags.split())
    assert (result.code, result.out, words in result.err) == (2, "", True), result.err
    assert "SECRET" not in result.err
    assert not (tmp_path / "state" / "state.json").exists()


def test_a_state_is_for_one_watcher_of_one_thing(tmp_path):
    def error_of(**brief):
        with pytest.raises(tracekit.TracekitError) as error, watcher_of(tmp_path, state, [], **brief):
            pass
        return str(error.value)

    with watcher_of(tmp_path, state := tmp_path / "state", []):
        assert "another watcher is using" in error_of()
    assert "is the state of a watcher of" in error_of(wanted=Wanted(all_runs=True))
    for text, words in (('{"format": 2}', "upgrade it"), ('{"format": 1, "sub', "it is damaged")):
        (state / "state.json").write_text(text)
        assert words in error_of()
        assert (state / "state.json").read_text() == text


@pytest.mark.parametrize("source", only_some(["tracekit", "client", "sglang", "trtllm"], every=4))
def test_each_source_is_diagnosed_though_nobody_named_its_run(tmp_path, source):
    path = tmp_path / "spans.jsonl"
    one_stall(run="").write(path) if source == "tracekit" else write_load(path, source, 30, seqs=8)
    with watcher_of(path, tmp_path / "state", []) as watcher:
        watcher.catch_up(is_final=True)
        assert (watcher.judge.effort.failures, watcher.state.has_selected) == (0, True)


def test_an_overload_in_the_spans_of_vllm_itself(tmp_path):
    path = Fleet(slots=8).run(traffic(5, 55) + traffic(25, 45, since_s=35, seed=1)).write_as_vllm(tmp_path / "v.jsonl")
    (event,) = judged_once(path, tmp_path / "state", since="20")
    assert story([event]) == [("opened", "queueing", "node-0")]
    assert at_s(event["start_ns"]) == pytest.approx(35, abs=3)


@pytest.mark.thorough
@pytest.mark.parametrize("write", [Fleet.write, Fleet.write_as_vllm])
def test_a_slowdown_that_outlasts_the_window_stays_open_until_it_ends(tmp_path, write):
    events = judged_once(write(throttled(100, 340, 480, replicas=1), tmp_path / "spans.jsonl"), tmp_path / "state")
    assert story(events) == [("opened", "slow_period", "node-0"), ("closed", "slow_period", "node-0")]
    assert at_s(events[1]["end_ns"]) == pytest.approx(340, abs=6)


@pytest.mark.thorough
def test_a_replica_that_dies_in_an_incident_holds_nothing_up_and_is_not_said_to_have_recovered(tmp_path):
    arrivals = Arrivals(throttled(40, 999, 220).write(tmp_path / "whole.jsonl"))
    append(path := tmp_path / "spans.jsonl", arrivals.take(EPOCH_NS + 70 * S))
    with watcher_of(path, tmp_path / "state", events := []) as watcher:
        watcher.catch_up()
        append(path, arrivals.take(arrivals.last_ns, 0))
        watcher.catch_up()
    assert [event["ending"] for event in events] == [None, "silent"]


@pytest.mark.thorough
def test_an_engine_that_hangs_is_told_while_it_still_does(tmp_path):
    simulation = Simulation(make_limits(max_seqs=64), Costs(step_ns=50e6), slow_steps={700: 2000})
    simulation.run([Request(arrival_ns=n * S // 4, input_tokens=50, output_tokens=20) for n in range(400)])
    arrivals = Arrivals(simulation.write(tmp_path / "whole.jsonl"))
    append(path := tmp_path / "spans.jsonl", arrivals.take(simulation.steps[700].start_ns + 30 * S))
    (event,) = judged_once(path, tmp_path / "state")
    assert "has finished no step for at least" in event["summary"]
    assert event["start_ns"] == pytest.approx(simulation.steps[700].start_ns, abs=S)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["fleet", "pools/separate-1.6.jsonl.gz", "vllm/own-spans.jsonl.gz", "chat.jsonl.gz"])
def test_what_is_told_of_a_real_recording_is_among_its_incidents(tmp_path, name):
    causes = set(tracekit.open(path := ROOT / "sample_traces" / name).incidents().cause)
    assert {event["cause"] for event in judged_once(path, tmp_path / "state")} <= causes
