"""The views and their links, without a browser."""

import base64
import csv
import gzip
import json
import re

import altair as alt
import pytest

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from tests.conftest import ROOT
from tests.support.fleets import Fleet, traffic
from tests.support.paper import Paper, copy_without, one_stall
from tests.support.thorough import only_some
from tests.support.walks import VIEW_NAMES, ask, open_every_view, open_view, pick, screen_of
from tests.test_properties import ledger_case
from tracekit.diagnosis.causes import CAUSES
from tracekit.experiments.traffic import Traffic, merged
from tracekit.model.phases import PHASES
from tracekit.present.terms import CAUSE_TERMS, PHASE_TERMS

SAMPLES = ROOT / "sample_traces"


def unpacked(pack):
    return json.loads(gzip.decompress(base64.b64decode(pack)))


def test_every_chart_is_valid_vega_lite_and_its_sql_runs():
    trace = tracekit.open(SAMPLES / "kv_pressure.jsonl.gz")
    walk = trace.walk(baseline=tracekit.open(SAMPLES / "chat.jsonl.gz"))
    views = open_every_view(walk)
    assert [name for name, view in views.items() if view.specs] == VIEW_NAMES
    alt.Root.validate(screen_of(walk).content["outline"]["frame"])
    assert len(trace.sql(walk.sql("request").split(";")[0])) > 1
    for name, view in views.items():
        for spec in view.specs:
            alt.Root.validate(spec)
        assert sum(len(trace.sql(query)) for query in walk.sql(name).split(";\n\n")) > 0, name


@pytest.mark.parametrize("seed", [0, *only_some(range(1, 6), 5)])
def test_a_waterfall_tiles_its_request_and_agrees_with_the_ledger(tmp_path, seed):
    trace = tracekit.open(ledger_case(seed).write(tmp_path / "t.jsonl"))
    for request in trace.sql("FROM requests WHERE e2e_ns > 0").itertuples():
        pieces = trace.sql("FROM waterfall(?) ORDER BY start_ns", [request.request_no])
        assert [request.start_ns, *pieces.end_ns] == [*pieces.start_ns, request.end_ns]
        booked = trace.sql("FROM ledger WHERE request_no = ?", [request.request_no]).groupby("phase").ns.sum()
        drawn = (pieces.end_ns - pieces.start_ns).groupby(pieces.phase).sum()
        assert drawn.sub(booked, fill_value=0).abs().max() <= len(pieces)  # Rounding, where a pause cuts a step.


def test_marks_are_bounded_and_thinning_keeps_the_worst_spike(tmp_path):
    loads = Traffic(Costs().calibration(), seed=0)
    workload = merged(loads.chats(loads.arrivals(300, 20)), loads.chats([0], (6000, 6000)))
    trace = tracekit.open(Simulation(make_limits(), slow_steps={3210: 5}).run(workload).write(tmp_path / "t.jsonl"))
    worst = trace.sql("FROM steps ORDER BY busy_ns DESC").iloc[0]
    longest_no = trace.sql("FROM requests ORDER BY output_tokens DESC").request_no[0]
    walk = trace.walk()
    pick(walk, request=int(longest_no))
    views = open_every_view(walk)
    assert max(len(view.marks) for view in views.values()) < 1200
    for name, field in (("streams", "gap_ms"), ("streams", "ms")):
        tallest = max((mark for mark in views[name].marks if field in mark), key=lambda mark: mark[field])
        assert tallest["action"] == f"step:{worst.step_no}"


def test_selections_narrow_each_other_and_read_back(stall_file):
    walk = tracekit.open(stall_file).walk()
    assert (len(walk.selected_requests()), len(walk.selected_steps())) == (2, 5)
    pick(walk, window=[1, 20])
    assert walk.selected_requests().request_id.tolist() == ["r0"]
    assert walk.selected_steps().step_id.tolist() == [0, 1]
    pick(walk, window=None, cohort=[64, 1])
    assert walk.selected_requests().request_id.tolist() == ["r1"]
    assert walk.selected_steps().step_id.tolist() == [3]
    assert "waterfall(2)" in walk.sql("request")
    assert "input_tokens BETWEEN 64 AND 255" in walk.sql("streams")
    pick(walk, cohort=None, request=2)
    assert walk.selected_steps().step_id.tolist() == [2, 3, 4]


def test_an_instance_and_a_label_narrow_too_and_findings_can_follow(tmp_path):
    tenant = "o'brien; DROP"
    sent = [*traffic(4, 10), *traffic(4, 10, seed=1, replica=1, labels={"user.id": tenant})]
    trace = tracekit.open(Fleet(replicas=2).run(sent).write(tmp_path / "t.jsonl"))
    walk = trace.walk()
    pick(walk, labels=[["user.id", tenant]])
    own = trace.select(where={"user.id": tenant}).requests()
    assert walk.selected_requests().request_no.tolist() == own.request_no.tolist()
    with_own = trace.sql(
        "SELECT DISTINCT step_no FROM members JOIN labels USING (request_no) WHERE value = ?", [tenant]
    )
    assert set(walk.selected_steps().step_no) == set(with_own.step_no)
    assert f"the {len(own)} requests that arrived in it" in ask(walk, "findings", screen_of(walk).picks)
    pick(walk, labels=[["user.id", None]], instance="id-0")
    assert walk.selected_requests().request_no.tolist() == trace.select(instance="id-0").requests().request_no.tolist()
    assert set(walk.selected_steps().instance) == {"id-0"}
    assert "There are no findings for this selection" in ask(walk, "findings", screen_of(walk).picks)


def test_a_target_reruns_the_diagnosis_and_a_bad_one_is_explained(stall_file):
    walk = tracekit.open(stall_file).walk()
    ttft_box, *_, complaint = walk.widget.children[0].children
    ttft_box.value = "0.02s"
    assert walk.diagnosis.targets["violated"] == 1
    assert screen_of(walk).content["outline"]["targets"] == {"ttft": 20}
    ttft_box.value = "soon"
    assert (ttft_box.value, "soon" in complaint.value) == ("20 ms", True)
    assert walk.diagnosis.targets["ttft"]["target_ms"] == 20


def test_two_walks_of_one_trace_keep_their_own_targets(stall_file):
    trace = tracekit.open(stall_file)
    walks = trace.walk(slo_ttft_ms=20), trace.walk()
    packs = (unpacked(ask(walk, "of_request", 2)) for walk in walks)
    assert [sum(pack["requests"]["has_missed"]) for pack in packs] == [1, 0]


def test_removing_a_filter_of_the_header_widens_the_diagnosis(stall_file):
    walk = tracekit.open(stall_file).select(until_s=0.01).walk()
    assert walk.diagnosis.metrics["requests"] == 1
    (name,) = re.findall(r'data-action="unscope:(.*?)"', screen_of(walk).content["html"])
    screen_of(walk)._handle_custom_msg({"unscope": name}, [])
    assert walk.diagnosis.metrics["requests"] == 2
    assert "not judged" not in screen_of(walk).content["html"]


def test_with_a_baseline_the_comparison_comes_first():
    walk = tracekit.open(SAMPLES / "chunked-32.jsonl.gz").walk(
        baseline=tracekit.open(SAMPLES / "prefill_interference.jsonl.gz")
    )
    html = screen_of(walk).content["html"]
    assert html.index("Against the baseline") < html.index("✓ better") < html.index("tk-tiles")


def test_a_picked_request_leaves_the_views_of_many_requests_as_they_are():
    walk = tracekit.open(SAMPLES / "queueing.jsonl.gz").walk()
    before = open_view(walk, "time").marks
    pick(walk, request=1)
    assert sorted(map(str, open_view(walk, "time").marks)) == sorted(map(str, before))
    assert "only the picked request's life" in open_view(walk, "streams").words


def test_a_report_diagnoses_a_main_incident_that_no_finding_is_of_alone(tmp_path):
    bursts = [traffic(120, at_s + 2, at_s, seed=at_s) for at_s in (20, 70)]
    fleet = Fleet().run([*traffic(3, 100), *bursts[0], *bursts[1]])
    tracekit.open(fleet.write(tmp_path / "t.jsonl")).report(tmp_path / "report.html", test_advice=False)
    assert (tmp_path / "report.html").read_text().count("These findings are of the selection alone") == 2


def test_a_view_alone_has_no_others_but_the_request_that_a_click_opens(stall_file):
    walk = tracekit.open(stall_file).walk(view="time")
    assert re.findall(r'data-view="(\w+)"', screen_of(walk).content["html"]) == ["time", "request"]
    with pytest.raises(tracekit.TracekitError, match="there are request, cohorts"):
        tracekit.open(stall_file).walk(view="pie")


def test_empty_views_say_why(stall_file, tmp_path):
    refused = Paper()
    refused.request(0, 0, 0, out=0, status="refused")
    stepless = copy_without(stall_file, tmp_path / "stepless.jsonl", lambda span: span["name"] == "engine_step")
    sources = (refused.write(tmp_path / "refused.jsonl"), stepless, stall_file)
    walks = [tracekit.open(source).walk() for source in sources]
    pick(walks[-1], window=[5000, 6000])
    for views in map(open_every_view, walks):
        assert views["streams"].specs == []
        assert [name for name, view in views.items() if not view.specs and "tk-empty" not in view.html] == []


def test_an_id_is_not_a_formula_in_a_csv(tmp_path):
    paper = one_stall()
    paper.request(2, 200, 201, out=0, status="refused", request_id='=HYPERLINK("x"),1')
    tracekit.open(paper.write(tmp_path / "t.jsonl")).walk().to_csv(tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert [row["request_id"] for row in csv.DictReader(file)] == ["r0", "r1", '\'=HYPERLINK("x"),1']


def test_the_kv_calculator_follows_its_sliders():
    sliders, panel = tracekit.kv_calculator().children
    assert "128 KiB a token, 512 MiB a sequence: 80 sequences in 40 GiB" in panel.content["html"]
    sliders.children[1].value = 10
    assert "20 sequences in 10 GiB" in panel.content["html"]


def test_each_worker_is_drawn_apart_and_pools_are_not_proposed_to_pools():
    walk = tracekit.open(SAMPLES / "pools" / "separate-1.6.jsonl.gz").walk()
    streams, kv, pools = (open_view(walk, name) for name in ("streams", "kv", "pools"))
    assert re.findall(r"The steps of the (\w+) worker", streams.words) == ["prefill", "decode"]
    assert f"{kv.words} {kv.specs}".count("which has") == 2
    assert (pools.specs, "already run on different workers" in pools.words) == ([], True)
    assert "problem" not in streams.words  # No prompt runs where streams do.
    requests = unpacked(screen_of(walk).content["pack"])["requests"]
    assert f"<td>{sum(requests['is_hurt'])}</td>" in screen_of(walk).content["html"]
    culprit = next(mark["label"] for mark in streams.marks if mark.get("label", "").startswith("1. "))
    assert culprit.split()[1] in walk.diagnosis.findings[0].culprits


def test_a_report_says_what_was_left_out_and_metrics_get_one_too(stall_file, tmp_path, cli):
    out = tmp_path / "report.html"
    assert cli("report", stall_file, "--until", 0.01, "--no-test-advice", "--out", out).code == 0
    assert "The rest of the trace is not judged." in out.read_text()
    cli("report", SAMPLES / "monitoring" / "vllm-metrics.prom.gz", "--slo-ttft-ms", 2000, "--out", out)
    assert all(words in out.read_text() for words in ("KV cache full", "✗ 10.0 s to 20.0 s", '"kv_share"'))
    assert "not judged" not in out.read_text()


def test_a_check_points_to_a_cause_in_words(stall_file):
    assert "See Held up by prompts" in open_view(tracekit.open(stall_file).walk(), "streams").words


def test_every_phase_and_cause_has_its_words():
    assert (set(PHASE_TERMS), set(CAUSE_TERMS)) == (set(PHASES), {cause.name for cause in CAUSES})
