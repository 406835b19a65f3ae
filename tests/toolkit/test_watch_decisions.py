"""When the watcher diagnoses, and what it makes of successive diagnoses. Times are in seconds."""

import re

import pytest

from tracekit.diagnosis.targets import Targets
from tracekit.transport.watch.agenda import MOST_SUBJECTS, subjects_at
from tracekit.transport.watch.events import event_of
from tracekit.transport.watch.screen import screen
from tracekit.transport.watch.state import Replica, State, Trouble
from tracekit.transport.watch.tracker import Tracker
from tracekit.transport.watch.watermarks import Watermarks
from tracekit.transport.watch.weighing import Toll, weight

S = 10**9
CALM = {"requests": 10, "arrivals": 10, "step_ns": 1e7, "waiting": 0}


def replica(name):
    return Replica(id=name, name=name, places=[name], run="", fleet="", kind="", source="tracekit")


def trouble(cause, start_s, end_s, on="a", weight=1.2, lost_per_s=1, **fields):
    return Trouble(
        **{
            "cause": cause, "replicas": [*on], "instances": [*on], "instance_names": [*on], "start_ns": start_s * S,
            "end_ns": end_s * S, "first_arrival_ns": start_s * S, "cost_ns": lost_per_s * (end_s - start_s) * S,
            "requests": 50, "missed": 0, "unanswered": 0, "weight": weight,
        }
        | fields
    )  # fmt: skip


class Story:
    def __init__(self):
        self.state = State(subject="", replicas={name: replica(name) for name in "abc"})
        self.tracker, self.told = Tracker(self.state), []

    def see(self, at_s, *troubles, on="abc"):
        for key in on:
            self.state.replicas[key].judged_ns = at_s * S
        self.note(at_s, self.tracker.observe(list(troubles), [*on], at_s * S))

    def note(self, at_s, changes):
        self.told += [(at_s, one.ending or "opened", one.incident.worst.cause) for one in changes]


@pytest.fixture
def story():
    return Story()


def test_what_one_diagnosis_sees_and_the_next_does_not_is_no_alert(story):
    story.see(20, trouble("host_stall", 5, 20))
    story.see(25)
    story.see(30, trouble("host_stall", 5, 20, weight=0.9))
    story.see(35, trouble("host_stall", 5, 20, weight=0.9))
    assert story.told == []


def test_one_that_is_grave_and_no_longer_new_needs_no_second_look(story):
    story.see(25, trouble("queueing", 0, 25, weight=2), trouble("host_stall", 15, 25, on="b", weight=2))
    assert story.told == [(25, "opened", "queueing")]


def test_a_refined_cause_and_a_draining_backlog_are_the_same_incident(story):
    story.see(15, trouble("unknown", 0, 15, weight=0.3))
    story.see(20, trouble("unknown", 0, 20))
    story.see(50, trouble("slow_period", 0, 50, lost_per_s=9))
    story.see(200, trouble("slow_period", 110, 200, lost_per_s=9))
    story.see(260, trouble("queueing", 200, 240, lost_per_s=12))
    story.see(350, trouble("queueing", 300, 320, weight=0.4))
    assert story.told == [(20, "opened", "unknown")]
    story.see(360)
    story.see(365, trouble("queueing", 200, 240))
    story.see(370, trouble("queueing", 200, 240))
    assert story.told[1:] == [(360, "recovered", "slow_period")]


def test_a_cause_that_keeps_changing_is_still_told(story):
    for at_s, cause in ((30, "unknown"), (35, "host_stall"), (40, "kv_pressure")):
        story.see(at_s, trouble(cause, 0, at_s))
    assert story.told == [(40, "opened", "kv_pressure")]


def test_crowded_steps_are_given_time_to_turn_out_an_overload(story):
    for at_s in (5, 10, 15):
        story.see(at_s, trouble("prefill_interference", 0, at_s))
    story.see(20, trouble("queueing", 0, 20))
    assert story.told == [(20, "opened", "queueing")]


def test_a_fault_at_the_bar_does_not_flap_and_one_that_returns_is_told_again(story):
    for number, at_s in enumerate(range(30, 900, 30)):
        story.see(
            at_s, *[trouble("host_stall", max(at_s - 90, 0), at_s, weight=(1.1, 0.6)[number % 2])] * (at_s != 600)
        )
    story.see(1400)
    story.see(1500, trouble("host_stall", 1480, 1500))
    story.see(1505, trouble("host_stall", 1480, 1505))
    assert [told[:2] for told in story.told] == [(90, "opened"), (1400, "recovered"), (1505, "opened")]


def test_a_chronic_fault_hides_neither_an_outage_nor_a_fault_elsewhere(story):
    for at_s in (60, 65):
        story.see(at_s, trouble("prefix_cache_miss", 0, at_s, on="ab"))
    for at_s in (920, 925):
        chronic = trouble("prefix_cache_miss", at_s - 90, at_s, on="ab")
        story.see(at_s, trouble("slow_period", 900, at_s, lost_per_s=20), trouble("frontend", 900, at_s, "c"), chronic)
    assert [told[2] for told in story.told] == ["prefix_cache_miss", "slow_period", "frontend"]


def test_one_that_spreads_closes_when_every_replica_has_recovered_or_gone(story):
    for at_s in (20, 25):
        story.see(at_s, trouble("queueing", 0, at_s), on="a")
    story.see(30, trouble("queueing", 10, 30, on="bc"), on="bc")
    story.see(100, on="ab")
    assert story.told == [(25, "opened", "queueing")]
    story.note(150, story.tracker.give_up_on("c", 150 * S))
    assert story.told[1:] == [(150, "silent", "queueing")]


def diagnosed_at_s(vitals_at, until_s, names="a", targets=Targets()):  # noqa: B008
    fleet, diagnosed = {name: replica(name) for name in names}, {name: [] for name in names}
    for at_s in range(5, until_s + 1, 5):
        for name, one in fleet.items():
            if vitals := vitals_at(name, at_s):
                screen(one, at_s * S, vitals, targets, fleet.values())
        subjects = subjects_at(at_s * S, {name: one for name, one in fleet.items() if one.judged_ns}, [])
        assert len(subjects) <= MOST_SUBJECTS
        for name in subjects:
            fleet[name].examined_ns = at_s * S
            diagnosed[name].append(at_s)
    return diagnosed


def test_calm_replicas_are_diagnosed_now_and_then_a_group_at_a_time():
    diagnosed = diagnosed_at_s(lambda *_: CALM, 1300, "abcdefghij")
    assert (diagnosed["a"], diagnosed["j"]) == ([65, 665, 1265], [70, 670, 1270])


def test_one_that_looks_off_is_diagnosed_at_once_and_then_less_often_until_something_else_changes():
    def vitals_at(_, at_s):
        return CALM | {"wait_ns": 9e8 * (at_s >= 100), "waiting": 20 * (at_s >= 1000)}

    diagnosed = diagnosed_at_s(vitals_at, 1005, targets=Targets(ttft_ms=500))["a"]
    assert diagnosed[:4] == [65, 100, 105, 110]
    assert len([at_s for at_s in diagnosed if 400 < at_s < 1000]) <= 3
    assert diagnosed[-2:] == [1000, 1005]


def test_a_new_replica_is_set_against_its_peers():
    def vitals_at(name, at_s):
        return CALM if name == "a" else at_s >= 200 and CALM | {"step_ns": 2e7}

    assert diagnosed_at_s(vitals_at, 205, "ab") == {"a": [65], "b": [205]}


def test_the_fleet_waits_for_a_late_replica_but_not_for_ever():
    def limits_s(now_s, **newest_s):
        marks.note({key: at_s * S for key, at_s in newest_s.items()}, now_s)
        return [min(ns // S, 999) for ns in marks.limits_ns(marks.finished()).values()]

    marks = Watermarks(max_lag_s=15)
    assert limits_s(0, a=100, b=90) == [89, 89]
    assert limits_s(1, a=120, b=95) == [119, 94]
    assert limits_s(2, a=140, b=95) == [139, 139]
    assert limits_s(3, a=141, b=139, wrong_clock=500) == [140, 138, 499]
    assert limits_s(20, a=141, b=139, wrong_clock=500) == [999, 999, 999]


def test_text_from_a_trace_stays_text_in_chat(story):
    name = "```\n<!channel> @everyone <@U1> [x](http://127.0.0.1/) www.example.com \u202e*b*"
    seen = trouble("queueing", 0, 20, instance_names=[name], summary=name, advice=name * 100)
    (change,) = story.tracker.observe([seen], ["a"], 20 * S, is_last_look=True)
    event = event_of(change, "tracekit diagnose /spans")
    assert (event["instance_names"], event["summary"]) == ([name], name)
    title, block, after = event["text"].split("```")
    assert re.fullmatch(r"Incident \w+ opened: `queueing` since [\dT:+-]+\n", title)
    assert (after, block.splitlines()[-1]) == ("", "tracekit diagnose /spans")
    assert not re.search(r"[<>@`\u202e]|://|www\.", block)
    assert len(event["text"]) < 2000
    assert "tracekit diagnose" not in event_of(change, "tracekit diagnose --where user.id=a@b")["text"]


@pytest.mark.parametrize(
    ("cause", "length_s", "toll", "is_alert"),
    [
        ("host_stall", 20, Toll(40, 10, 10, 0), True),
        ("host_stall", 20, Toll(400, 25, 25, 0), False),
        ("host_stall", 2, Toll(60, 60, 60, 0), False),
        ("host_stall", 2, Toll(250, 250, 250, 0), True),
        ("host_stall", 20, Toll(4, 4, 4, 0), False),
        ("slow_period", 20, Toll(4, 4, 4, 0), True),
        ("queueing", 20, Toll(30, 25, 0, 0, queued=0), False),
        ("queueing", 20, Toll(30, 25, 0, 0, queued=9), True),
    ],
)
def test_what_is_worth_an_alert(cause, length_s, toll, is_alert):
    assert (weight({"cause": cause, "start_ns": 0, "end_ns": length_s * S}, toll) >= 1) == is_alert
