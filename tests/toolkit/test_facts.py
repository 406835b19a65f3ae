"""Causes claim time and state facts; words and progress are someone else's job."""

import pytest

import tracekit
from tests.support.waiting import wait_until
from tracekit.diagnosis.cause import Cause, Claim
from tracekit.diagnosis.causes import CAUSES
from tracekit.diagnosis.charges import charge
from tracekit.diagnosis.facts import Fact
from tracekit.diagnosis.targets import Targets
from tracekit.ledger.build import require_delays
from tracekit.ledger.delays import Delay
from tracekit.present.sentences import word
from tracekit.store import progress
from tracekit.trace import connection


@pytest.mark.parametrize(
    ("fact", "words"),
    [
        (Fact("{n:stream}: {lost_ns}, {share}", n=3, lost_ns=1.5e9, share=0.2), "3 streams: 1.50 s, 20%"),
        (Fact("{n:request}: {ids}", n=1, ids=["a", "b", "c"]), "1 request: a, b and c"),
        (Fact("See: {inner}", inner=Fact("{id}", id="{0.__class__} {x_ns}")), "See: {0.__class__} {x_ns}"),
    ],
)
def test_a_fact_is_worded_by_the_names_of_its_values_and_text_stays_text(fact, words):
    assert word(fact) == words


def test_a_narrow_claim_takes_its_time_from_a_broad_one_and_none_is_charged_twice(simulate):
    db = require_delays(connection(tracekit.open(simulate("queueing")[0])))

    def costs(causes):
        charge(db, causes, Targets())
        return dict(db.sql("SELECT cause, sum(ns) FROM _charges GROUP BY ALL").fetchall())

    narrow = Cause(name="odd", claims=(Claim(Delay.QUEUE, where="key % 2 = 1"),), explain=None)
    before, after = costs(CAUSES), costs([*CAUSES[:-1], narrow, CAUSES[-1]])
    assert 0 < after["odd"] < before["queueing"]
    assert after["queueing"] + after["odd"] == before["queueing"]
    assert sum(after.values()) == sum(before.values())


def test_only_long_work_says_what_it_is_doing_and_on_standard_error(monkeypatch, capsys):
    monkeypatch.delenv(progress.PROGRESS_VARIABLE)
    monkeypatch.setattr(progress, "_QUIET_S", 3600)
    with progress.working("Short"):
        pass
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "_QUIET_S", 0.01)
    with progress.working("Outer"), progress.working("Inner"):
        wait_until(lambda: "s] Inner\n" in capsys.readouterr().err)
    assert capsys.readouterr().out == ""
