"""Every view on every kind of source: nothing false, and nothing blank without a reason."""

import html
import re
from functools import cache

import pytest
from markupsafe import Markup

import tracekit
from benchmarks.simulation import Costs, Simulation, make_limits
from tests.conftest import ROOT
from tests.support.fleets import Fleet, traffic
from tests.support.other_engines import sglang, write
from tests.toolkit.test_client_spans import streams
from tracekit.diagnosis.checks.one_request import worst_request_query
from tracekit.diagnosis.targets import Targets
from tracekit.experiments.traffic import Traffic, merged
from tracekit.present.views.catalog import VIEWS
from tracekit.present.views.selection import Selection
from tracekit.present.views.series import series_page

SAMPLES = ROOT / "sample_traces"


def a_stalled_run():
    chats = Traffic(Costs().calibration(), seed=0)
    workload = merged(chats.chats(chats.arrivals(12, 6)), chats.documents([3 * 10**8], 30))
    return Simulation(make_limits(chunked_prefill=False)).run(workload)


SPANS = {
    "steps": lambda path: SAMPLES / "kv_pressure.jsonl.gz",
    "pools": lambda path: SAMPLES / "pools" / "separate-1.6.jsonl.gz",
    "replicas": lambda path: Fleet(replicas=2).run(traffic(36, 12)).write(path),
    "vllm": lambda path: SAMPLES / "vllm" / "own-spans.jsonl.gz",
    "sglang": lambda path: write(path, sglang(a_stalled_run(), ranks=1)),
    "sglang-stages": lambda path: write(path, sglang(a_stalled_run(), level=1, ranks=1)),
    "client": lambda path: streams(stall_ms=500).write(path),
}
WITHOUT_STEPS = ["vllm", "sglang-stages", "client"]
HOW = re.compile(r"Start vLLM|SGLANG_TRACE_LEVEL|/metrics|plug-in|tracekit (run|serve|load|scrape)|Widen it|baseline")


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return cache(lambda source: tracekit.open(SPANS[source](tmp_path_factory.mktemp(source) / "t.jsonl")))


@pytest.fixture(scope="module")
def diagnosed(opened):
    return cache(lambda source: opened(source)._diagnosed(Targets(), None, test_advice=False))


@pytest.fixture(scope="module")
def shown(diagnosed):
    return cache(lambda source, view: diagnosed(source).view_page(view, Selection()))


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", " ".join(page.parts))).split())


def reasons(page):
    return " ".join(html.unescape(part) for part in page.parts if "tk-empty" in part)


def marks(page):
    return [mark for spec in page.specs for rows in spec["datasets"].values() for mark in rows]


def blank_fields(node, datasets, rows=None):
    """What a chart puts on an axis, and has no value of."""
    if isinstance(node, list):
        return [field for child in node for field in blank_fields(child, datasets, rows)]
    if not isinstance(node, dict):
        return []
    rows = datasets[node["data"]["name"]] if "data" in node else rows
    fields = [axis["field"] for name in "xy" if "field" in (axis := node.get("encoding", {}).get(name, {}))]
    blank = [field for field in fields if rows is not None and all(row.get(field) is None for row in rows)]
    return blank + blank_fields([node.get(name) for name in ("layer", "vconcat", "hconcat")], datasets, rows)


def assert_no_chart_is_empty(page):
    for spec in page.specs:
        assert spec["datasets"]
        assert all(spec["datasets"].values())
        assert blank_fields(spec, spec["datasets"]) == []


@pytest.mark.parametrize("view", [name for name in VIEWS if name != "request"])
@pytest.mark.parametrize("source", SPANS)
def test_a_view_has_something_to_show_or_says_why_not_and_how_to_get_it(shown, source, view):
    page = shown(source, view)
    assert_no_chart_is_empty(page)
    assert "the engine was idle" not in words(page)
    if not page.specs and "tk-table" not in "".join(page.parts):
        assert HOW.search(reasons(page)) or (source, view) == ("pools", "pools")


@pytest.mark.parametrize("source", SPANS)
def test_the_check_names_the_request_that_is_drawn(opened, diagnosed, source):
    opened(source).diagnose(test_advice=False)  # For the tables that the query reads.
    drawn = opened(source).sql(f"FROM requests WHERE request_no = ({worst_request_query('requests')})").request_id[0]
    (check,) = (check for check in diagnosed(source).diagnosis.checks if check.name == "One request")
    assert check.summary.startswith(f"The worst served is {drawn}. ")


@pytest.mark.parametrize(("source", "how"), [("vllm", "--scheduler-cls"), ("sglang-stages", "SGLANG_TRACE_LEVEL=3")])
def test_no_heat_map_is_drawn_of_gaps_that_were_not_recorded(diagnosed, monkeypatch, source, how):
    monkeypatch.setattr(diagnosed(source), "cohort_metric", "worst gap")
    page = diagnosed(source).view_page("cohorts", Selection())
    assert page.specs == []
    assert how in reasons(page)


@pytest.mark.parametrize("source", WITHOUT_STEPS)
def test_without_steps_the_inferred_culprit_is_still_drawn(opened, shown, source):
    culprit = opened(source).blame().request_id[0]
    assert "do not record engine steps" in reasons(shown(source, "streams"))
    assert marks(shown(source, "streams"))[0]["label"] == f"1. {culprit}"


def test_sglang_is_not_told_that_a_trace_level_records_kv_use_or_the_costs_of_steps(shown):
    assert "sglang:token_usage" in reasons(shown("sglang", "kv"))
    assert [view for view in ("kv", "pools", "capacity") if "TRACE_LEVEL" in reasons(shown("sglang", view))] == []


@pytest.mark.parametrize("source", ["steps", "sglang", "vllm"])
def test_the_capacity_board_counts_every_token_and_says_when_their_times_are_estimated(opened, shown, source):
    page = shown(source, "capacity")
    drawn = sum(
        (mark.get("output_per_s") or 0) * (mark["end_s"] - mark["start_s"]) for mark in marks(page) if "end_s" in mark
    )
    assert drawn == pytest.approx(opened(source).requests().output_tokens.sum())
    assert ("a second, estimated" in str(page.specs)) == (source == "vllm")


def test_prompts_that_take_little_time_are_drawn_pale(opened, shown):
    true_share = opened("replicas").sql("SELECT sum(prompt_ns) / sum(busy_ns) AS share FROM steps").share[0]
    bars = [mark for mark in marks(shown("replicas", "streams")) if "share" in mark]
    ink_s = {"prefill": 0, "decode": 0}
    for bar in bars:
        ink_s[bar["phase"]] += bar["share"] * (bar["end_s"] - bar["start_s"])
    assert 0.03 < true_share < 0.05
    assert ink_s["prefill"] / ink_s["decode"] == pytest.approx(true_share, abs=0.01)


def test_pools_are_not_proposed_to_pools_or_to_one_of_their_workers(opened, shown):
    worker = opened("pools").sql("FROM instances WHERE role = 'prefill'").instance[0]
    alone = opened("pools").select(instance=worker)._diagnosed(Targets(), None, test_advice=False)
    for page in (shown("pools", "pools"), alone.view_page("pools", Selection())):
        assert page.specs == []
        assert "It has separate pools already" in words(page)
        assert "already run on different workers" in reasons(page)


@pytest.mark.parametrize("name", ["vllm-metrics.prom.gz", "llama-server.log.gz"])
def test_metrics_and_logs_show_their_readings_and_say_what_the_other_views_need(name):
    trace = tracekit.open(SAMPLES / "monitoring" / name)
    page = series_page(Markup(), trace._as_series(), trace.diagnose())
    assert page.specs
    assert_no_chart_is_empty(page)
    assert "the engine was idle" not in words(page)
    with pytest.raises(tracekit.TracekitError, match="spans"):
        trace._diagnosed(Targets(), None)
