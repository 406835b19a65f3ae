"""Our own request traces without the engine's timeline, as a backend's download or sample holds them."""

import pytest

import tracekit
from tests.conftest import ROOT
from tests.support import backends
from tests.support.paper import MS, lone_request, phases_ms
from tests.support.pulled import write_run
from tests.support.thorough import only_some
from tests.support.traces import as_read
from tests.support.walks import open_every_view
from tracekit.lake.excerpt import Excerpt

MEASURED = """
    SELECT span_id, ttft_ns, worst_gap_ns, round(tpot_ns), frontend_ns, queue_ns, preempted_ns, kv_transfer_ns,
        delivery_ns, unexplained_ns, (SELECT sum(ns) FROM ledger WHERE request_no = own.request_no) - e2e_ns
    FROM _requests_with_phases AS own ORDER BY span_id
"""


def without_steps(spans, keeps=lambda key: True):
    keys = {
        one.span["traceId"]: backends.plain(one.span).get("tracekit.request.key")
        for one in spans
        if one.span["name"] == "request"
    }
    return [one for one in spans if one.span["traceId"] in keys and keeps(keys[one.span["traceId"]])]


def test_one_trace_has_its_own_ledger_and_blames_nobody(tmp_path):
    trace = tracekit.open(lone_request().write(tmp_path / "one.jsonl"))
    assert phases_ms(trace, "r7") == {"frontend": 1, "queue": 1, "prefill": 20, "decode": 330, "host": 2, "delivery": 1}
    (request,) = trace.requests().itertuples()
    assert (request.ttft_ns, request.worst_gap_ns) == (22 * MS, 260 * MS)
    assert trace.requests().interference_ns.isna().all() and trace.blame().empty
    diagnosis = trace.diagnose()
    assert [(one.cause, one.cost_ns, one.culprits) for one in diagnosis.findings] == [("unknown", 210 * MS, [])]
    assert "step 13" in str(diagnosis.findings[0].evidence) and "tracekit pull" in diagnosis.findings[0].advice
    assert diagnosis.problems == [] and diagnosis.cannot_tell[0].startswith("Who shared these requests' steps")
    # The long step is not taken for slow decoding, nor is the load replayed as if it were all there.
    assert [one.cause for one in trace.diagnose(slo_tpot_ms=20).findings] == ["unknown"]
    with pytest.raises(tracekit.TracekitError, match="may be a sample"):
        trace.whatif(token_budget=64)


@pytest.mark.thorough
def test_lost_decode_spans_are_unexplained_and_no_gap(tmp_path):
    paper = lone_request()
    paper.spans = [span for span in paper.spans if span.attributes.get("tracekit.step.id") not in (13, 19)]
    trace = tracekit.open(paper.write(tmp_path / "one.jsonl"))
    assert phases_ms(trace, "r7")["unexplained"] == 260 + 11
    assert list(trace.requests().worst_gap_ns) == [12 * MS]


@pytest.mark.parametrize("name", only_some(["kv_pressure", "kv_transfer"]))
def test_a_sample_measures_what_the_whole_trace_does(tmp_path, name):
    whole = ROOT / "sample_traces" / f"{name}.jsonl.gz"
    sample = backends.write(tmp_path / "sample.jsonl", without_steps(backends.read(whole), lambda key: key % 3 != 1))
    trace = tracekit.open(sample)
    found, expected = trace.sql(MEASURED), tracekit.open(whole).sql(MEASURED)
    assert found.equals(expected[expected.span_id.isin(found.span_id)].reset_index(drop=True))
    assert (found.preempted_ns + found.kv_transfer_ns).sum() > 0
    diagnosis = trace.diagnose()
    assert name in {one.cause for one in diagnosis.findings} <= {name, "unknown"}
    assert f"the trace has {len(found)} of the" in " ".join(diagnosis.cannot_tell)


@pytest.mark.thorough
def test_a_sample_that_kept_a_few_steps_is_still_timed_by_its_own_spans(tmp_path):
    spans = write_run("full", tmp_path / "whole.jsonl")
    kept = [
        one for one in spans if one.span["name"] != "engine_step" or backends.plain(one.span)["tracekit.step.id"] % 2
    ]
    found, expected = as_read(backends.write(tmp_path / "sample.jsonl", kept)), as_read(tmp_path / "whole.jsonl")
    assert (found.metrics, found.problems) == (expected.metrics, [])


@pytest.mark.thorough
def test_a_queue_is_put_down_to_slots_only_if_the_traces_fill_them(tmp_path):
    spans = backends.read(ROOT / "sample_traces" / "queueing.jsonl.gz")
    for cause, keeps in {"queueing": lambda key: True, "unknown": lambda key: key % 4 == 0}.items():
        trace = tracekit.open(backends.write(tmp_path / f"{cause}.jsonl", without_steps(spans, keeps)))
        assert [one.cause for one in trace.diagnose().findings] == [cause]
    open_every_view(trace.walk())


@pytest.mark.parametrize("name", only_some(["one", "kv_pressure", "kv_transfer"]))
def test_a_lake_answers_as_the_file_does(tmp_path, name):
    file = lone_request().write(tmp_path / "t.jsonl")
    if name != "one":  # Of two pools, only one loses its steps.
        spans = backends.read(ROOT / "sample_traces" / f"{name}.jsonl.gz")
        loser = min(one.resource["service.instance.id"] for one in spans if one.span["name"] == "engine_step")
        kept = [o for o in spans if (o.span["name"], o.resource["service.instance.id"]) != ("engine_step", loser)]
        backends.write(file, kept)
    tracekit.ingest(file, lake=tmp_path / "lake")
    lake, whole = tracekit.open(tmp_path / "lake"), tracekit.open(file)
    assert lake.requests().equals(whole.requests()) and lake.requests().decode_ns.sum() > 0
    assert len(lake.sql("FROM spans")) == len(backends.read(file))
    if name != "one":
        assert lake.diagnose() == whole.diagnose() and lake.incidents().equals(whole.incidents())


@pytest.mark.thorough
def test_a_lake_that_has_its_steps_gathers_no_token_spans(tmp_path, monkeypatch):
    write_run("full", tmp_path / "t.jsonl")
    tracekit.ingest(tmp_path / "t.jsonl", lake=tmp_path / "lake")
    monkeypatch.setattr(Excerpt, "_load", lambda *_: pytest.fail("it read the spans again"))
    assert tracekit.open(tmp_path / "lake").requests().decode_ns.sum() > 0


@pytest.mark.thorough
def test_the_reference_download(shared_data):
    (request,) = tracekit.open(shared_data / "faults" / "one-request.json").requests().itertuples()
    assert (request.ttft_ns, request.worst_gap_ns, request.unexplained_ns) == (109_750_946, 1_396_250_843, 0)
