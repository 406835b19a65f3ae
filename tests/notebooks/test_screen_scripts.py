"""What the screen's scripts work out from the pack, against what the SQL views say."""

import json
import re

import pytest

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from benchmarks.steady_loads import write_load
from tests.conftest import ROOT
from tests.support.fleets import Fleet, traffic
from tests.test_properties import ledger_case
from tracekit.experiments.traffic import Traffic, merged
from tracekit.present.report import build, holding
from tracekit.present.screen import pack
from tracekit.present.screen.layout import SCRIPTS
from tracekit.present.views.assets import read_assets

SAMPLES = ROOT / "sample_traces"
LIVES = """async ({ outline, pack: packed, clicks }) => {
    const pack = await unpack(packed);
    const held = pack.requests.filter((one) => one.request_id != null);
    const lives = held.map((one) => new Life(outline, pack, one.request_no)).map(({ request, pieces, worstGap }) => ({
        request_no: request.request_no,
        phases_ms: Object.fromEntries(
            [...Map.groupBy(pieces, (one) => one.phase)].map(([name, own]) => [name, sum(own, lengthMs)]),
        ),
        worst_gap_ms: worstGap?.gap_ms,
        in_worst_gap: worstGap?.step && pack.shares(worstGap.step).map((s) => pack.request(s.request_no)?.request_id),
        culprit_ms: culpritsOf(pack, request, pieces)[0]?.[1],
    }));
    const ttft_p90_ms = quantile(pack.requests.filter((one) => one.weight), METRICS.ttft.of, 0.9);
    const opens = { step: (no) => pack.step(no), request: (no) => pack.request(no)?.request_id != null };
    const dead = clicks.filter(([kind, no]) => !opens[kind](+no));
    return { lives, dead, ttft_p90_ms, total: tally(pack.requests), num_step_rows: pack.tables.steps.length };
}"""


@pytest.fixture
def read_report(page, tmp_path):
    page.add_script_tag(content=read_assets(*SCRIPTS))

    def read(trace):
        trace.report(path := tmp_path / "report.html", test_advice=False)
        held = json.loads(re.search(r'id="held">(.*?)</script>', path.read_text())[1])
        clicks = [list(click) for click in re.findall(r'"(step|request):(\d+)', path.read_text())]
        found = page.evaluate(LIVES, {"outline": held["outline"], "pack": held["pack"], "clicks": clicks})
        assert found["dead"] == []
        return found | {"holds": held["outline"]["holds"], "bytes": path.stat().st_size}

    return read


SOURCES = {
    "preemptions": lambda _: SAMPLES / "kv_pressure.jsonl.gz",
    "pauses": lambda _: SAMPLES / "host_stall.jsonl.gz",
    "pools": lambda _: SAMPLES / "pools" / "separate-1.6.jsonl.gz",
    "vllm": lambda _: SAMPLES / "vllm" / "own-spans.jsonl.gz",
    "client": lambda path: write_load(path, "client", 150, seqs=8),
    "drafts": lambda path: Fleet(drafts=(3, 0.6)).run(traffic(20, 3)).write(path),
    "awkward": lambda path: ledger_case(0).write(path),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_request_is_drawn_as_it_is_booked(read_report, tmp_path, source):
    trace = tracekit.open(SOURCES[source](tmp_path / "t.jsonl"))
    requests, found = trace.requests().set_index("request_no"), read_report(trace)
    stalls = trace.sql("SELECT victim_no, sum(ns) / 1e6 AS ms FROM stalls GROUP BY victim_no, culprit_no")
    assert [life["request_no"] for life in found["lives"]] == list(requests.index)
    assert found["ttft_p90_ms"] == pytest.approx(requests.ttft_ns.quantile(0.9) / 1e6, abs=0.002)
    for life in found["lives"]:
        booked = trace.sql(
            "SELECT phase, sum(ns) / 1e6 AS ms FROM ledger WHERE request_no = ? GROUP BY 1", [life["request_no"]]
        )
        booked_ms = dict(zip(booked.phase, booked.ms, strict=True))
        for phase in {*booked_ms, *life["phases_ms"]}:
            # The pack keeps microseconds.
            assert life["phases_ms"].get(phase, 0) == pytest.approx(booked_ms.get(phase, 0), abs=0.1, rel=0.002), phase
        worst_gap_ns = requests.worst_gap_ns.fillna(0)[life["request_no"]]
        assert (life["worst_gap_ms"] or 0) == pytest.approx(worst_gap_ns / 1e6, abs=0.002)
        if source != "client":
            costliest_ms = max(stalls[stalls.victim_no == life["request_no"]].ms, default=0)
            assert (life["culprit_ms"] or 0) == pytest.approx(costliest_ms, abs=0.1, rel=0.002)


def test_a_gap_leads_to_the_step_that_filled_it_not_the_one_that_ended_it(read_report, tmp_path):
    loads = Traffic(Costs().calibration(), seed=0)
    workload = merged(loads.chats([0]), loads.documents([10**8], 30))
    limits = make_limits(policy="prefill_first", chunked_prefill=False)
    found = read_report(tracekit.open(Simulation(limits).run(workload).write(tmp_path / "t.jsonl")))
    assert found["lives"][0]["in_worst_gap"] == ["long-1"]


@pytest.fixture(scope="module")
def long_trace(tmp_path_factory):
    def step_ms(replica, at_s, batch, sound_ms):
        return sound_ms * (9 if 50 < at_s < 50.05 else 1)

    fleet = Fleet(step_ms=step_ms).run(traffic(10, 100))
    return tracekit.open(fleet.write(tmp_path_factory.mktemp("long") / "t.jsonl"))


def test_too_many_steps_are_merged_but_no_long_gap_is(read_report, long_trace, monkeypatch):
    monkeypatch.setattr(pack, "_MOST_STEPS", 100)
    found, requests = read_report(long_trace), long_trace.requests()
    assert found["num_step_rows"] < len(long_trace.sql("FROM steps")) / 2
    drawn_ms = [life["worst_gap_ms"] for life in found["lives"]]
    assert drawn_ms == pytest.approx(list(requests.worst_gap_ns / 1e6), rel=0.2)
    assert max(drawn_ms) == pytest.approx(requests.worst_gap_ns.max() / 1e6, abs=0.002)


def test_past_its_limit_a_report_says_which_it_holds_and_estimates_the_rest(read_report, long_trace, monkeypatch):
    monkeypatch.setattr(holding, "MOST_REQUESTS", 400)
    monkeypatch.setattr(holding, "_MOST_COUNTED", 200)
    found, requests = read_report(long_trace), long_trace.requests()
    assert f"can open 400 of the {len(requests):,} requests: all that arrived from" in found["holds"]
    assert (len(found["lives"]), found["total"]) == (400, f"~{len(requests):,}")
    assert found["ttft_p90_ms"] == pytest.approx(requests.ttft_ns.quantile(0.9) / 1e6, rel=0.1)
    assert requests.worst_gap_ns.max() / 1e6 == pytest.approx(
        max(life["worst_gap_ms"] for life in found["lives"]), abs=0.002
    )


def test_a_report_holds_fewer_rather_than_outgrow_its_size(read_report, long_trace, monkeypatch):
    whole = read_report(long_trace)
    monkeypatch.setattr(build, "_MOST_BYTES", whole["bytes"] - 30_000)
    smaller = read_report(long_trace)
    assert (whole["holds"], smaller["bytes"] <= whole["bytes"] - 30_000) == ("", True)
    assert f"can open {len(smaller['lives']):,} of" in smaller["holds"]
